"""Turns a checked request into the generator's problems."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from softfuse.expr import round_up
from softfuse.layout import Piece, Strided, fit
from softfuse.operations import reads_in_place
from softfuse.problem import CAUSAL_CODES, INPUTS, POSITION_VIEWS, ROW_OPS, Device, Spec, width
from softfuse.program import capture_values
from softfuse.pytorch.dtypes import DATA_TYPES
from softfuse.pytorch.interpret import positions
from softfuse.pytorch.request import Request


@dataclass(frozen=True)
class Lowered:
    pieces: list[Piece]
    copied: tuple[str, ...]  # the operands that go through `aligned_copy` first


def lower(request: Request, device: Device) -> Lowered:
    """For a request whose results have elements."""
    pieces = _pieces(request, request.tensors)
    if request.op in ROW_OPS:
        return Lowered(pieces, ())
    operands = INPUTS[request.op]

    def unreadable(name: str) -> bool:
        readable = (reads_in_place(name, piece.problem, device, request.strategy) for piece in pieces)
        return request.tensors[name].numel() == 0 or not all(readable)

    copied = tuple(filter(unreadable, operands))
    if copied:
        scratch = {name: _aligned_like(name, request.tensors[name], torch.device("meta")) for name in copied}
        pieces = _pieces(request, request.tensors | scratch)
    return Lowered(pieces, copied)


def aligned_copy(name: str, operand: Tensor) -> Tensor:
    """A copy that is aligned to 16 bytes. K = 0 becomes K = 1 of zeros."""
    scratch = _aligned_like(name, operand, operand.device)
    if operand.numel() == 0:
        return scratch.zero_()
    return scratch.copy_(operand[tuple(slice(size) for size in scratch.shape)])


def _aligned_like(name: str, operand: Tensor, device: torch.device) -> Tensor:
    """Holds a broadcast batch once. A GEMM's operand keeps its contiguous axis."""
    batch = [size if stride else 1 for size, stride in zip(operand.shape[:-2], operand.stride(), strict=False)]
    rows, columns = (max(1, size) for size in operand.shape[-2:])
    by_columns = operand.stride(-2) < operand.stride(-1) if min(rows, columns) > 1 else name == "b"
    by_columns &= name in ("a", "b")
    outer, inner = (columns, rows) if by_columns else (rows, columns)
    padded = torch.empty((*batch, outer, round_up(inner, 8)), dtype=operand.dtype, device=device)[..., :inner]
    return padded.mT if by_columns else padded


def _pieces(request: Request, tensors: dict[str, Tensor]) -> list[Piece]:
    tensors = tensors | request.results()
    captures: dict[str, int] = {}
    if program := request.program:
        for name in program.capture_names:
            tensor = tensors.pop(name)
            if tensor.numel() == 0:
                raise ValueError(f"score_mod reads an empty tensor of shape {list(tensor.shape)}")
            strides = tuple(stride * tensor.element_size() for stride in tensor.stride())
            captures |= capture_values(name, tuple(tensor.shape), strides)
        counts = positions(request.shape, "meta")
        tensors |= {f"{name}_index": counts[name].to(torch.uint8) for name in program.positions}
    if "lse" in tensors:
        tensors["lse"] = tensors["lse"].unsqueeze(request.dim)
    if "b" in tensors:
        tensors["b"] = tensors["b"].mT
    shape, dim = (1,) * (2 - len(request.shape)) + request.shape, request.dim - max(1, len(request.shape))
    if request.op == "attention":
        shape, tensors = _split_heads(shape, tensors, request.tensors["key"].shape[1])
    # The softmax's axis goes last, and there is always an axis of rows.
    order = [axis for axis in range(-len(shape), 0) if axis != dim] + [dim]
    first = tensors[INPUTS[request.op][0]]
    k = 0 if request.op in ROW_OPS else max(1, first.shape[-1])
    value_depth = tensors["value"].shape[-1] if "value" in tensors else 0

    def strided(name: str, tensor: Tensor) -> Strided:
        size = tensor.element_size()
        strides = [0] * (len(shape) - tensor.dim())
        strides += [size * stride * (count > 1) for count, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        if width(name, shape[dim], k, value_depth) == 1 and name not in POSITION_VIEWS:
            strides[dim] = size  # a single column is contiguous
        return Strided(DATA_TYPES[tensor.dtype], tuple(strides[axis] for axis in order), tensor.data_ptr())

    views = {name: strided(name, tensor) for name, tensor in tensors.items()}
    dtypes = DATA_TYPES[first.dtype], views["out"].dtype, views["bias"].dtype if "bias" in views else None
    spec = Spec(request.op, *dtypes, "mask" in views, request.log, request.return_probs, request.tf32, request.program)
    pieces = fit(spec, tuple(shape[axis] for axis in order), k, CAUSAL_CODES[request.causal], views, value_depth)
    return [replace(piece, problem=replace(piece.problem, captures=captures)) for piece in pieces]


def _split_heads(
    shape: tuple[int, ...], tensors: dict[str, Tensor], key_heads: int
) -> tuple[tuple[int, ...], dict[str, Tensor]]:
    """Makes two axes of the heads. Keys and values broadcast along the second, which is their group of queries."""

    def split(tensor: Tensor) -> Tensor:
        return tensor.unflatten(-3, (min(key_heads, tensor.shape[-3]), -1)) if tensor.dim() > 2 else tensor

    split_shape = (shape[0], key_heads, shape[1] // key_heads, *shape[2:])
    return split_shape, {name: split(tensor) for name, tensor in tensors.items()}
