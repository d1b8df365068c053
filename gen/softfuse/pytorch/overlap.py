"""Refuses an `out` that overlaps itself or an input. Exact, so interleaved views of one buffer pass."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from softfuse.pytorch.request import label

_MOST_WORK = 100_000


def extent(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.numel() == 0:
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def check_out(tensors: dict[str, Tensor]) -> None:
    out = tensors["out"]
    if out.numel() == 0 or out.is_meta:
        return
    # Two elements with one address first differ along some axis. Shift the earlier one to index 0 there.
    rest = _addresses(out)
    for _ in range(0 if out.is_contiguous() else out.dim()):
        if _share(rest[:1], rest[1:]):
            raise ValueError(
                f"out has shape {list(out.shape)} and strides {list(out.stride())}, so its elements share memory. "
                "Give each its own address"
            )
        rest = rest[0, ...]
    for name, tensor in tensors.items():
        if name != "out":
            check_input(name, tensor, out)


def check_input(name: str, tensor: Tensor, out: Tensor) -> None:
    if tensor.numel() == 0 or (name in ("x", "bias") and _geometry(tensor) == _geometry(out)):
        return
    if _share(_addresses(tensor), _addresses(out)):
        raise ValueError(
            f"out overlaps {label(name)} in memory. It may be the very same view as x or bias, "
            "and must otherwise be apart from every input"
        )


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    axes = [(size, stride if size > 1 else 0) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    while axes and axes[0][0] == 1:
        del axes[0]
    return tensor.data_ptr(), tensor.dtype, axes


def _addresses(tensor: Tensor) -> Any:
    """An array at the tensor's addresses. It is never read: they may be a GPU's."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _share(first: Any, second: Any) -> bool:
    try:
        return bool(np.shares_memory(first, second, max_work=_MOST_WORK))  # type: ignore[arg-type,unused-ignore]
    except np.exceptions.TooHardError:
        return True
