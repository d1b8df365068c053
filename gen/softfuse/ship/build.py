"""`softfuse build`: compiles a kernel list into a bundle, a wheel or a C library."""

import base64
import hashlib
import io
import logging
import multiprocessing
import os
import signal
import zipfile
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from softfuse import __version__, cache
from softfuse.operations import Config
from softfuse.ship import bundle, c_library, folder, kernel_list
from softfuse.ship.select import select


def build(path: Path, output: Path, wheel: bool = False, library: bool = False, jobs: int | None = None) -> list[str]:
    """Returns the names of the files. Finished kernels stay in the cache, so an interrupted build resumes."""
    name, entries = kernel_list.read(path)
    folder.check(output, {bundle.MANIFEST: None})
    if library:
        c_library.compiler_command()
        c_library.check_operations(entry.call.op for entry in entries)
    chosen = select(entries)
    work = list(dict.fromkeys((config, kernel.architecture) for config, kernel in chosen))
    processes = min(len(work), jobs or len(os.sched_getaffinity(0)))
    with multiprocessing.get_context("spawn").Pool(processes, _be_quiet) as pool:
        cubins = dict(tqdm(pool.imap_unordered(_compile, work), "compiling", len(work), unit="kernel"))
    kernels = [replace(kernel, cubin=cubins[config, kernel.architecture]) for config, kernel in chosen]

    files = bundle.files(name, kernels)
    extras = _wheel(name, files) if wheel else {}
    extras |= c_library.binary(name, kernels) if library else {}
    folder.write(output, extras | files)
    return list(extras | files)


def _be_quiet() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.getLogger("softfuse").addFilter(lambda record: "compiling" not in record.msg)


def _compile(job: tuple[Config, str]) -> tuple[tuple[Config, str], bytes]:
    return job, cache.cubin(*job)


def _wheel(name: str, files: dict[str, bytes]) -> dict[str, bytes]:
    """Data only. Its version changes with its content, so that pip replaces an older build."""
    package = f"softfuse_bundle_{name}"
    version = f"{__version__}+b{hashlib.sha256(files[bundle.MANIFEST]).hexdigest()[:8]}"
    info = f"{package}-{version}.dist-info"
    members = {f"{bundle.WHEEL_FOLDER}/{name}/{file}": content for file, content in files.items()}
    members[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n".encode()
    members[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nGenerator: softfuse\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    lines = []
    for member, content in members.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
        lines.append(f"{member},sha256={digest},{len(content)}\n")
    members[f"{info}/RECORD"] = "".join([*lines, f"{info}/RECORD,,\n"]).encode()

    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as wheel:
        for member, content in members.items():
            wheel.writestr(zipfile.ZipInfo(member), content, zipfile.ZIP_DEFLATED)
    return {f"{package}-{version}-py3-none-any.whl": archive.getvalue()}
