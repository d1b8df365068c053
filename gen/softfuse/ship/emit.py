"""`softfuse emit`: writes a call's kernels as a CMake project with a C interface."""

import re
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

from softfuse import compiler
from softfuse.render import render, render_file
from softfuse.ship import c_library, folder, kernel_list
from softfuse.ship.select import select


def emit(
    op: str, output: str | PathLike[str], *, name: str = "", score_mod: Callable[..., Any] | None = None, **keys: Any
) -> list[Path]:
    """Writes the project into `output`, and returns its files. `keys` are those of a kernel list's table."""
    if score_mod is not None:
        from softfuse.pytorch.trace import trace

        keys["score_mod"] = trace(score_mod).form.program
    entries = kernel_list.expand({"op": op, "architectures": "sm_90a"} | keys)
    name = kernel_list.checked_name(name or f"softfuse_{op}")
    kernels, files = {}, {}
    for index, (config, kernel) in enumerate(select(entries)):
        kernels[key := f"{kernel.strategy}{index}"] = kernel
        files[f"kernels/{key}.cu"] = render(config).encode()
    files |= _included(list(files.values())) | c_library.sources(name, kernels)
    files["CMakeLists.txt"] = render_file("c/CMakeLists.txt.jinja", name=name, kernels=kernels).encode()
    folder.write(Path(output), files)
    return [Path(output, file) for file in sorted(files)]


def _included(sources: list[bytes]) -> dict[str, bytes]:
    """Our headers that the sources include, directly or not."""
    headers: dict[str, bytes] = {}
    while sources:
        for header in re.findall(r'#include (?:<softfuse/|")(\w+\.cuh)', sources.pop().decode()):
            if (path := f"kernels/softfuse/{header}") not in headers:
                headers[path] = (compiler.own_headers() / "softfuse" / header).read_bytes()
                sources.append(headers[path])
    return headers
