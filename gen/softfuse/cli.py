"""The `softfuse` command."""

import argparse
import importlib.metadata
import sys
from collections.abc import Callable, Sequence

from softfuse import cache, compiler, driver


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="softfuse", description="Fused GEMM + softmax GPU kernels.")
    parser.add_argument("--version", action="version", version=_version("softfuse"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (info, demo):
        commands.add_parser(command.__name__, help=command.__doc__).set_defaults(run=command)
    try:
        parser.parse_args(argv).run()
    except (compiler.CompileError, driver.DriverError) as error:
        print(f"softfuse: {error}", file=sys.stderr)
        return 1
    return 0


def info() -> None:
    """show the GPU, the toolchain and the kernel cache, and what is missing"""
    reports: dict[str, Callable[[], str]] = {
        "softfuse": lambda: _version("softfuse"),
        "GPU": _gpus,
        "PyTorch": _torch,
        "compiler": compiler.versions,
        "CUDA headers": lambda: ", ".join(map(str, compiler.toolkit_headers())),
        "CUTLASS": lambda: f"{_version('nvidia-cutlass')} in {compiler.cutlass_headers()}",
        "cache": _cache,
    }
    for title, report in reports.items():
        try:
            text = report()
        except compiler.CompileError as error:
            text = str(error)
        print(f"{title:<14}{text}")


def demo() -> None:
    """generate, compile, run and check a kernel, and time it beside PyTorch"""
    from softfuse.pytorch.demo import run_demo

    run_demo()


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _gpus() -> str:
    if not (count := driver.device_count()):
        return (
            "none found. Kernels still compile. To run them, get an NVIDIA GPU and a driver for CUDA 13 (580 or newer)"
        )
    lines = []
    for device in map(driver.describe, range(count)):
        runs = (
            "nothing"
            if device.capability < 80
            else "Hopper's mainloop"
            if device.capability == 90
            else "the portable mainloop"
        )
        lines.append(f"{device.name}, {device.architecture}, {device.sms} SMs: runs {runs}")
    version = driver.driver_version()
    advice = "" if version >= (13, 0) else ", which is too old. Install driver 580 or newer"
    return "; ".join(lines) + f". Driver for CUDA {version[0]}.{version[1]}{advice}"


def _torch() -> str:
    try:
        import torch
    except ImportError:
        return "missing. Get it with: pip install torch"
    if torch.version.cuda is None:
        return f"{torch.__version__}, without CUDA. To run kernels, get a CUDA 13 build from pytorch.org"
    return f"{torch.__version__}, for CUDA {torch.version.cuda}"


def _cache() -> str:
    entries = cache.entries()
    return f"{cache.directory()}: {len(entries)} kernels, {sum(e.stat().st_size for e in entries) / 1e6:.1f} MB"
