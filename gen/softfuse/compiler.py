"""Compiles CUDA source to a cubin with NVRTC. Needs neither a GPU nor a host compiler."""

import hashlib
import re
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import cutlass_library
from cuda import pathfinder
from cuda.bindings import nvjitlink, nvrtc

INSTALL_HINT = 'pip install "cuda-toolkit[nvrtc,cudart,cccl,crt,nvjitlink]>=13,<13.3"'

# Under NVRTC, CuTe and newer CCCLs both declare std::tuple_size, differently. This is the guard of CCCL's header.
_CUTE_DECLARES_TUPLES = "-D_CUDA_STD___TUPLE_STRUCTURED_BINDINGS_H"
_COMPILE_FLAGS = ("-std=c++17", "-default-device", "-DNDEBUG", "-dlto", _CUTE_DECLARES_TUPLES)
# CuTe leaves thousands of unused constants behind. Linking drops them, and 95% of the cubin.
_LINK_FLAGS = ("-lto", "-optimize-unused-variables", "-Xptxas=-v", "-verbose")
_OLDEST_PTX = ".version 9.0"  # CUDA 13.0's


class CompileError(RuntimeError):
    pass


def own_headers() -> Path:
    return Path(str(resources.files("softfuse.templates"))) / "include"


def cutlass_headers() -> Path:
    return Path(cutlass_library.source_path) / "include"


@cache
def toolkit_headers() -> list[Path]:
    """As wheels, crt/ lies beside the runtime's headers. In a full toolkit it comes with nvcc's."""
    found = [Path(d) for d in map(pathfinder.find_nvidia_header_directory, ("cudart", "cccl", "nvcc")) if d]
    directories = []
    for header in ("cuda_fp16.h", "cuda/std/cstdint", "crt/host_defines.h"):
        directory = next((directory for directory in found if (directory / header).is_file()), None)
        if directory is None:
            raise CompileError(f"the CUDA toolkit's {header} is missing. Get it with: {INSTALL_HINT}")
        directories.append(directory)
    return list(dict.fromkeys(directories))


@cache
def versions() -> str:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
        link_major, link_minor = nvjitlink.version()
    except (RuntimeError, OSError) as error:
        raise CompileError(f"NVRTC or nvJitLink is missing. Get them with: {INSTALL_HINT}") from error
    return f"NVRTC {major}.{minor}, nvJitLink {link_major}.{link_minor}"


def fingerprint(source: str, architecture: str) -> str:
    """A digest of everything that shapes the cubin. The toolkit's headers go with its version."""
    headers = (_tree_digest(own_headers()), _tree_digest(cutlass_headers()))
    parts = (source, architecture, versions(), *_COMPILE_FLAGS, *_LINK_FLAGS, _OLDEST_PTX, *headers)
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


@cache
def _tree_digest(root: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(root.rglob("*")):
        if path.is_file():
            digest.update(f"{path.relative_to(root).as_posix()}\0".encode() + path.read_bytes() + b"\0")
    return digest.hexdigest()


def compile_source(source: str, architecture: str) -> tuple[bytes, str]:
    """The cubin, and the assembler's report of registers and spills. For a `compute_` architecture, PTX instead."""
    includes = (own_headers(), cutlass_headers(), *toolkit_headers())
    flags = [f"-arch={architecture}", *_COMPILE_FLAGS, *(f"-I{directory}" for directory in includes)]
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        if failed:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise CompileError(f"NVRTC could not compile the kernel:\n{log.decode()}")
        intermediate = bytearray(_checked(nvrtc.nvrtcGetLTOIRSize(program)))
        _checked(nvrtc.nvrtcGetLTOIR(program, intermediate))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return _link(intermediate, architecture)


def _link(intermediate: bytearray, architecture: str) -> tuple[bytes, str]:
    as_ptx = architecture.startswith("compute")
    flags = [f"-arch={architecture}", *_LINK_FLAGS, *["-ptx"] * as_ptx]
    linker = nvjitlink.create(len(flags), flags)
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.LTOIR, intermediate, len(intermediate), "kernel")
        nvjitlink.complete(linker)
        cubin = bytearray((nvjitlink.get_linked_ptx_size if as_ptx else nvjitlink.get_linked_cubin_size)(linker))
        (nvjitlink.get_linked_ptx if as_ptx else nvjitlink.get_linked_cubin)(linker, cubin)
        report = bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_info_log(linker, report)
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, log)
        raise CompileError(f"nvJitLink could not link the kernel:\n{log.decode()}") from error
    finally:
        nvjitlink.destroy(linker)
    if as_ptx:
        # A driver refuses PTX that is labelled as newer than itself, and pip installs the newest nvJitLink.
        cubin = bytearray(re.sub(rb"(?m)^\.version .*", _OLDEST_PTX.encode(), cubin, count=1))
    return bytes(cubin), report.decode().rstrip("\0")


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise CompileError(f"NVRTC failed with {result[0].name}")
    return result[-1]
