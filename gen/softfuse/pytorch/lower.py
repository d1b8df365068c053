"""Turns a checked request into the generator's problems."""

from dataclasses import dataclass
from math import prod

import torch
from cutlass_library import DataType
from torch import Tensor

from softfuse.expr import round_up
from softfuse.layout import Piece, Strided, fit
from softfuse.matmul import choose as matmul_rules
from softfuse.problem import CAUSAL_CODES, HOPPER, Spec
from softfuse.pytorch.request import INPUTS, Request

_DATA_TYPES = {
    torch.float16: DataType.f16,
    torch.bfloat16: DataType.bf16,
    torch.float32: DataType.f32,
    torch.float64: DataType.f64,
    torch.int32: DataType.s32,
    torch.int64: DataType.s64,
    torch.bool: DataType.u8,
}


@dataclass(frozen=True)
class Lowered:
    pieces: list[Piece]
    copied: tuple[str, ...]  # the operands that go through `aligned_copy` first


def lower(request: Request) -> Lowered:
    """For a request whose result has elements."""
    if request.op == "softmax":
        return Lowered(_pieces(request, request.tensors), ())
    if request.tensors["a"].dtype == torch.float32:
        raise TypeError("a and b are torch.float32, which has no GPU kernel yet. Cast them to float16 or bfloat16")

    def unreadable(name: str) -> bool:
        layouts = (matmul_rules.k_major(name, 2, piece.problem.values(HOPPER)) for piece in pieces)
        return request.tensors["a"].shape[-1] == 0 or None in layouts

    pieces = _pieces(request, request.tensors)
    copied = tuple(filter(unreadable, ("a", "b")))
    if copied:
        scratch = {name: _aligned_like(name, request.tensors[name], torch.device("meta")) for name in copied}
        pieces = _pieces(request, request.tensors | scratch)
    return Lowered(pieces, copied)


def aligned_copy(name: str, operand: Tensor) -> Tensor:
    """A copy that TMA can read. K = 0 becomes K = 1 of zeros."""
    scratch = _aligned_like(name, operand, operand.device)
    if operand.numel() == 0:
        return scratch.zero_()
    return scratch.copy_(operand[tuple(slice(size) for size in scratch.shape)])


def _aligned_like(name: str, operand: Tensor, device: torch.device) -> Tensor:
    """Keeps the operand's contiguous axis, and holds a broadcast batch once."""
    batch = [size if stride else 1 for size, stride in zip(operand.shape[:-2], operand.stride(), strict=False)]
    rows, columns = (max(1, size) for size in operand.shape[-2:])
    by_columns = operand.stride(-2) < operand.stride(-1) if min(rows, columns) > 1 else name == "b"
    outer, inner = (columns, rows) if by_columns else (rows, columns)
    padded = torch.empty((*batch, outer, round_up(inner, 8)), dtype=operand.dtype, device=device)[..., :inner]
    return padded.mT if by_columns else padded


def _pieces(request: Request, tensors: dict[str, Tensor]) -> list[Piece]:
    # The softmax's axis goes last, and there is always an axis of rows.
    rank = max(2, len(request.shape))
    shape = (1,) * (rank - len(request.shape)) + request.shape
    dim = request.dim + rank - max(1, len(request.shape))
    order = [axis for axis in range(rank) if axis != dim] + [dim]

    def strided(name: str, tensor: Tensor) -> Strided:
        size = tensor.element_size()
        strides = [0] * (rank - tensor.dim())
        strides += [size * stride * (count > 1) for count, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        if name == "b":
            strides[-2:] = strides[-1], strides[-2]
        columns = k if name in ("a", "b") else shape[dim]
        return _in_order(tensor.dtype, strides, order, tensor.data_ptr(), columns)

    def fresh(dtype: torch.dtype, sizes: tuple[int, ...]) -> Strided:
        strides = [dtype.itemsize * prod(sizes[axis + 1 :]) * (sizes[axis] > 1) for axis in range(rank)]
        return _in_order(dtype, strides, order, 0, shape[dim])

    k = tensors["a"].shape[-1] if "a" in tensors else 0
    views = {name: strided(name, tensor) for name, tensor in tensors.items()}
    if "a" in tensors:
        k = max(1, k)
    if "out" not in views:
        views["out"] = fresh(request.out_dtype, shape)
    if request.return_lse:
        views["lse"] = fresh(torch.float32, (*shape[:dim], 1, *shape[dim + 1 :]))
    bias_dtype = views["bias"].dtype if "bias" in views else None
    dtype = views[INPUTS[request.op][0]].dtype
    spec = Spec(request.op, dtype, views["out"].dtype, bias_dtype, "mask" in views, request.log)
    return fit(spec, tuple(shape[axis] for axis in order), k, CAUSAL_CODES[request.causal], views)


def _in_order(dtype: torch.dtype, strides: list[int], order: list[int], address: int, columns: int) -> Strided:
    ordered = [strides[axis] for axis in order]
    if columns <= 1:
        ordered[-1] = dtype.itemsize  # a single column is contiguous
    return Strided(_DATA_TYPES[dtype], tuple(ordered), address)
