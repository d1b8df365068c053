"""Runs a traced score_mod with PyTorch's functions."""

import torch
from torch import Tensor

from softfuse.program import ARGUMENTS, FLOAT
from softfuse.pytorch.dtypes import STEP_DTYPES
from softfuse.pytorch.request import Request


def positions(shape: tuple[int, ...], device: torch.device | str) -> dict[str, Tensor]:
    """batch, head, row and column, each of which broadcasts to the logits."""
    *batch, heads, rows, columns = (1,) * (4 - len(shape)) + shape
    shapes = (*batch, 1, 1, 1), (heads, 1, 1), (rows, 1), (columns,)

    def counting(sizes: tuple[int, ...]) -> Tensor:
        kept = sizes[max(0, len(sizes) - len(shape)) :]
        return torch.arange(torch.Size(kept).numel(), dtype=torch.int32, device=device).view(kept)

    return dict(zip(ARGUMENTS[1:], map(counting, shapes), strict=True))


def modified(request: Request, scores: Tensor) -> Tensor:
    """Floats are computed in the scores' dtype. `known` is as in score_mod.cuh."""
    if not (program := request.program):
        return scores
    arguments = positions(request.shape, scores.device) | {"score": scores}
    everywhere = scores.new_ones((), dtype=torch.bool)
    values: list[Tensor] = []
    knowns: list[Tensor] = []
    for step in program.steps:
        dtype = scores.dtype if step.type == FLOAT else STEP_DTYPES[step.type]
        operands, known = [values[i] for i in step.operands], everywhere
        for i in step.operands:
            known = known & knowns[i]
        if step.op in arguments:
            value = arguments[step.op]
        elif step.op == "number":
            value = scores.new_full((), request.numbers[step.slot], dtype=dtype)
        elif step.op == "read":
            value, inside = _read(request.tensors[program.capture_names[step.slot]], operands)
            known = known & inside
        elif step.op == "where":
            value = operands[1].where(operands[0], operands[2])
            known = knowns[step.operands[0]] & knowns[step.operands[1]].where(operands[0], knowns[step.operands[2]])
        elif step.op in ("floor_divide", "remainder"):
            value = getattr(torch, step.op)(operands[0], operands[1].masked_fill(operands[1] == 0, 1))
            known = known & (operands[1] != 0)
        else:
            value = operands[0] if step.op == "cast" else getattr(Tensor, step.op)(*operands)
        values.append(value.to(dtype))
        knowns.append(known)
    return values[-1].where(knowns[-1], torch.nan).expand(request.shape)


def _read(tensor: Tensor, indices: list[Tensor]) -> tuple[Tensor, Tensor]:
    inside = tensor.new_ones((), dtype=torch.bool)
    for index, size in zip(indices, tensor.shape, strict=True):
        inside = inside & (index >= -size) & (index < size)
    return tensor[tuple(index * inside for index in indices)] if tensor.numel() else tensor.new_zeros(()), inside
