"""Finds a problem's kernel: in a bundle, in the cache, or by compiling."""

import os
from functools import cache
from pathlib import Path

from softfuse.kernel import Kernel, MissingKernel, may_compile
from softfuse.operations import Config, choose, kernel_of
from softfuse.problem import Device, Problem
from softfuse.ship import bundle
from softfuse.ship.call import Call
from softfuse.ship.kernel_list import entry_text, record


def find(problem: Problem, device: Device, strategy: str) -> Kernel:
    if path := os.environ.get("SOFTFUSE_RECORD"):
        record(Path(path).expanduser(), Call.of(problem, strategy), device.architecture)
    values = problem.values(device)
    shipped, recalls = bundle.installed_kernels(problem.spec, device.architecture)
    shipped = [kernel for kernel in shipped if strategy in ("auto", kernel.strategy)]
    if suited := next((kernel for kernel in shipped if kernel.suits(values)), None):
        return suited
    # A kernel that was built for other sizes may be slow here, so it stands in only where compiling is forbidden.
    if not may_compile() and (able := next((kernel for kernel in shipped if kernel.serves(values)), None)):
        return able
    try:
        return _generated(choose(problem, device, strategy)[0], device.architecture)
    except MissingKernel as error:
        lines = entry_text(Call.of(problem, strategy), device.architecture)
        advice = f"Add these lines to the kernel list, and run `softfuse build` again:\n\n{lines}"
        raise MissingKernel("\n".join([str(error), *recalls, advice])) from None


@cache
def _generated(config: Config, architecture: str) -> Kernel:
    # Imported here, so that bundles need neither Jinja nor a compiler.
    from softfuse import cache as kernel_cache

    return kernel_of(config, architecture, cubin=kernel_cache.cubin(config, architecture))
