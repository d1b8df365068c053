"""Fused GEMM + softmax GPU kernels, generated and compiled on demand.

A call goes tensors -> Problem -> Config -> source and Plan -> cubin -> launch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from softfuse.matmul.choose import STRATEGIES

if TYPE_CHECKING:
    from softfuse import mods
    from softfuse.pytorch.api import attention, explain, matmul_softmax, softmax
    from softfuse.pytorch.trace import trace
    from softfuse.ship.emit import emit

__version__ = "0.1.0.dev0"
__all__ = ["STRATEGIES", "attention", "emit", "explain", "matmul_softmax", "mods", "softmax", "trace"]


def __getattr__(name: str) -> Any:
    # The calls are imported on first use, so that generating kernels does not need torch.
    if name not in __all__:
        raise AttributeError(f"module 'softfuse' has no attribute {name!r}")
    if name == "mods":
        return import_module("softfuse.mods")
    globals()[name] = getattr(import_module("softfuse.ship.emit" if name == "emit" else "softfuse.pytorch.api"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
