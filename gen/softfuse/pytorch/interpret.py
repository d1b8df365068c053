"""Runs a traced score_mod with PyTorch's functions, forwards and backwards."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from softfuse.program import ARGUMENTS, FLOAT, Program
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
    if not request.program:
        return scores
    values, known = _evaluate(request, request.program, scores)
    return values[-1].where(known, torch.nan).expand(request.shape)


def _evaluate(request: Request, program: Program, scores: Tensor) -> tuple[list[Tensor], Tensor]:
    """Each step's value, with floats in the scores' dtype, and where the last is `known`. See score_mod.cuh."""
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
    return values, knowns[-1]


def _read(tensor: Tensor, indices: list[Tensor]) -> tuple[Tensor, Tensor]:
    safe, inside = _within(tensor, indices)
    return tensor[safe] if tensor.numel() else tensor.new_zeros(()), inside


def _within(tensor: Tensor, indices: list[Tensor]) -> tuple[tuple[Tensor, ...], Tensor]:
    """The indices, with 0 where they are out of range, and where they are in range."""
    inside = tensor.new_ones((), dtype=torch.bool)
    for index, size in zip(indices, tensor.shape, strict=True):
        inside = inside & (index >= -size) & (index < size)
    return tuple(index * inside for index in indices), inside


# A step's slopes along its operands, from its result y and from them. Autograd does not run inside an operator.
_SLOPES: dict[str, Callable[..., tuple[Tensor | float, ...]]] = {
    **dict.fromkeys(("cast", "half", "bfloat16"), lambda y, a: (1,)),
    "neg": lambda y, a: (-1,),
    "abs": lambda y, a: (a.sign(),),
    "floor": lambda y, a: (0,),
    "tanh": lambda y, a: (1 - y * y,),
    "exp": lambda y, a: (y,),
    "exp2": lambda y, a: (y * math.log(2),),
    "log": lambda y, a: (1 / a,),
    "log2": lambda y, a: (1 / (a * math.log(2)),),
    "sqrt": lambda y, a: (0.5 / y,),
    "sigmoid": lambda y, a: (y * (1 - y),),
    "add": lambda y, a, b: (1, 1),
    "sub": lambda y, a, b: (1, -1),
    "mul": lambda y, a, b: (b, a),
    "div": lambda y, a, b: (1 / b, -y / b),
    "pow": lambda y, a, b: ((b * a ** (b - 1)).where(b != 0, 0), torch.xlogy(y, a)),
    "minimum": lambda y, a, b: ((a < b) + (a == b) / 2, (a > b) + (a == b) / 2),
    "maximum": lambda y, a, b: ((a > b) + (a == b) / 2, (a < b) + (a == b) / 2),
    "where": lambda y, condition, a, b: (0, condition, ~condition),
}


def pull_back(request: Request, scores: Tensor, of_logits: Tensor, wanted: list[str]) -> dict[str, Tensor]:
    """The gradients of "score" and of the `wanted` tensors that the score_mod reads."""
    program = request.program
    assert program
    values, _ = _evaluate(request, program, scores)
    sources = {"score": scores} | {name: request.tensors[name] for name in wanted if name in program.capture_names}
    found = {name: torch.zeros_like(source, dtype=scores.dtype) for name, source in sources.items()}
    pending = {len(values) - 1: of_logits}
    for place, step in reversed(list(enumerate(program.steps))):
        if place not in pending:
            continue
        gradient, operands = pending.pop(place).sum_to_size(values[place].shape), [values[i] for i in step.operands]
        if step.op == "score":
            found["score"] = gradient
        elif step.op == "read" and (name := program.capture_names[step.slot]) in found:
            indices = _within(found[name], operands)[0]
            found[name] = found[name].index_put(indices, gradient, accumulate=True) if indices else gradient
        elif step.op in _SLOPES:
            for i, slope in zip(step.operands, _SLOPES[step.op](values[place], *operands), strict=True):
                if program.steps[i].type == FLOAT and program.steps[i].op != "number":
                    # What is hidden or discarded gets 0, even through a NaN.
                    share = (gradient * slope).where(gradient != 0, 0).sum_to_size(values[i].shape)
                    pending[i] = pending[i] + share if i in pending else share
    return found
