"""The C interface to a set of kernels: as source, or compiled with the cubins inside."""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from softfuse import compiler
from softfuse.kernel import Kernel
from softfuse.problem import ARCHITECTURES
from softfuse.render import render_file
from softfuse.ship import folder


def check_operations(operations: Iterable[str]) -> None:
    if "softmax_backward" in operations:
        raise ValueError("the C interface has no softmax_backward. Leave it out of the list")


def sources(name: str, kernels: dict[str, Kernel]) -> dict[str, bytes]:
    """The headers and the launcher. It takes each kernel's code from `<key>.cubin` on the assembler's path."""
    check_operations(kernel.spec.op for kernel in kernels.values())
    programs = list(dict.fromkeys(kernel.spec.score_mod for kernel in kernels.values() if kernel.spec.score_mod))
    # PTX runs on any GPU, so it comes after the cubins.
    ordered = dict(sorted(kernels.items(), key=lambda item: ARCHITECTURES[item[1].architecture].as_ptx))
    context = {"name": name, "kernels": ordered, "programs": programs, "devices": ARCHITECTURES}
    fixed = compiler.own_headers().parent / "c"
    return {
        "include/softfuse.h": (fixed / "softfuse.h").read_bytes(),
        f"include/{name}.h": render_file("c/library.h.jinja", **context).encode(),
        "src/launcher.hpp": (fixed / "launcher.hpp").read_bytes(),
        "src/values.hpp": (fixed / "values.hpp").read_bytes(),
        f"src/{name}.cpp": render_file("c/library.cpp.jinja", **context).encode(),
    }


def binary(name: str, kernels: list[Kernel]) -> dict[str, bytes]:
    """A shared library, its headers and its CMake package."""
    named = {f"kernel{index}": kernel for index, kernel in enumerate(kernels)}
    files = sources(name, named)
    with tempfile.TemporaryDirectory() as scratch:
        folder.write(Path(scratch), files | {f"{key}.cubin": kernel.cubin for key, kernel in named.items()})
        # An empty stand-in records the need for the driver, which this machine may not have.
        _compile(scratch, "-x", "c++", os.devnull, "-Wl,-soname,libcuda.so.1", "-o", "driver.so")
        includes = (f"-I{directory}" for directory in ("include", *compiler.toolkit_headers()))
        linking = f"-Wl,-soname,lib{name}.so,--as-needed,--push-state,--no-as-needed,driver.so,--pop-state"
        _compile(scratch, f"src/{name}.cpp", *includes, *_LIBRARY_FLAGS, linking, "-o", "library.so")
        library = Path(scratch, "library.so").read_bytes()
    package = render_file("c/config.cmake.jinja", name=name).encode()
    headers = {path: content for path, content in files.items() if path.startswith("include/")}
    return headers | {f"lib/lib{name}.so": library, f"lib/cmake/{name}/{name}Config.cmake": package}


_LIBRARY_FLAGS = ("-std=c++17", "-O2", "-s", "-fvisibility=hidden", "-fno-exceptions", "-fno-threadsafe-statics")


def compiler_command() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(command[0]):
        raise compiler.CompileError(
            f"--library needs a C++ compiler, and {command[0]} is not there. Install g++, or set CXX"
        )
    return command


def _compile(directory: str, *arguments: str) -> None:
    run = subprocess.run(
        [*compiler_command(), "-shared", "-fPIC", *arguments], cwd=directory, capture_output=True, text=True
    )
    if run.returncode:
        raise compiler.CompileError(f"the C++ compiler failed:\n{run.stderr}")
