"""The calls as custom operators, for autograd, torch.compile and torch.export."""

import json
from functools import cache, partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from softfuse.program import FLOAT, Program
from softfuse.pytorch import dispatch
from softfuse.pytorch.gradients import gradients
from softfuse.pytorch.request import OPTIONAL, Result, check
from softfuse.pytorch.trace import Form, form_of

# `inputs` ends with what a score_mod reads. The results are out, then lse and probs where asked for.
_TENSORS = f"Tensor[] inputs, {', '.join(f'Tensor? {name}' for name in OPTIONAL[:-1])}"
_SETTINGS = (
    "float[] scalars, int dim, str strategy, str causal, bool log, bool return_lse, bool return_probs, "
    "ScalarType? out_dtype, str score_mod, str needs_square"
)
_OPTIONAL_COUNT = len(OPTIONAL) - 1


def call(op: str, given: dispatch.Given, options: tuple[Any, ...], scalars: list[float]) -> Result:
    """dispatch.run, through the operator. Dynamo traces this function."""
    selector, causal, log, return_lse, out_dtype, form = options
    *inputs, bias, mask, lengths, sink, scale_tensor, out = given
    results = _OPERATORS[op](
        inputs,
        *(bias, mask, lengths, sink, scale_tensor),
        [float(scalar) for scalar in scalars],
        selector if op == "softmax" else -1,
        selector if op == "matmul_softmax" else "auto",
        "top_left" if causal is True else causal or "",
        bool(log),
        bool(return_lse) or sink is not None,  # which the sink's gradient needs
        op == "attention" and bool(selector),
        out_dtype if out is None or out_dtype is not None or op == "attention" else out.dtype,
        *((form.text, form.needs_square) if form else ("", "")),
    )
    if sink is not None and not return_lse:
        results = results[:1] + results[2:]
    if out is not None:
        if out.shape != results[0].shape or out.dtype != results[0].dtype:
            raise ValueError("out must have the result's shape and dtype")
        results = [out.copy_(results[0]), *results[1:]]
    return tuple(results) if len(results) > 1 else results[0]


def _unpacked(
    op: str, inputs: list[Tensor], *arguments: Any
) -> tuple[str, dispatch.Given, tuple[Any, ...], list[float]]:
    """Undoes `call`."""
    *optional, scalars, dim, strategy, causal, log, return_lse, return_probs, out_dtype, text, needs_square = arguments
    form = _form(text, needs_square) if text else None
    types = (FLOAT, FLOAT, *(form.program.numbers.values() if form else ()))
    scalars = [scalar if kind == FLOAT else int(scalar) for scalar, kind in zip(scalars, types, strict=True)]
    selector = {"softmax": dim, "matmul_softmax": strategy, "attention": return_probs}[op]
    return op, (*inputs, *optional, None), (selector, causal or False, log, return_lse, out_dtype, form), scalars


@cache
def _form(text: str, needs_square: str) -> Form:
    return form_of(Program.from_data(json.loads(text)), needs_square)


def _forward(op: str, *arguments: Any) -> list[Tensor]:
    with torch.no_grad():
        results = dispatch.run(*_unpacked(op, *arguments))
    return list(results) if isinstance(results, tuple) else [results]


def _fake_forward(op: str, *arguments: Any) -> list[Tensor]:
    request = check(*_unpacked(op, *arguments))
    return list(request.results(request.device).values())


def _save(op: str, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, ctx.settings = [*inputs[0], *inputs[1 : 1 + _OPTIONAL_COUNT]], inputs[1 + _OPTIONAL_COUNT :]
    ctx.count = len(tensors)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, *(() if op == "attention" else output))


def _differentiate(op: str, ctx: Any, result_gradients: list[Tensor | None]) -> tuple[Any, ...]:
    saved = list(ctx.saved_tensors)
    tensors, results = saved[: ctx.count], saved[ctx.count :]
    wanted = [*ctx.needs_input_grad[0], *ctx.needs_input_grad[1 : 1 + _OPTIONAL_COUNT]]
    arguments = tensors[:-_OPTIONAL_COUNT], *tensors[-_OPTIONAL_COUNT:], *ctx.settings
    found = iter(_BACKWARD(op, list(result_gradients), results, wanted, *arguments))
    each = [next(found) if needed else None for needed in wanted]
    return each[:-_OPTIONAL_COUNT], *each[-_OPTIONAL_COUNT:], *[None] * len(ctx.settings)


def _wanted_tensors(wanted: list[bool], inputs: list[Tensor], *arguments: Any) -> list[Tensor]:
    return [tensor for tensor, needed in zip((*inputs, *arguments), wanted, strict=False) if needed]


def _backward(
    op: str, result_gradients: list[Tensor | None], results: list[Tensor], wanted: list[bool], *arguments: Any
) -> list[Tensor]:
    unpacked = _unpacked(op, *arguments)
    request = check(*unpacked)
    needs = (needed for needed, tensor in zip(wanted, unpacked[1], strict=False) if tensor is not None)
    names = [name for name, needed in zip(request.tensors, needs, strict=True) if needed]
    with torch.no_grad(), torch.autocast(request.device.type, enabled=False):
        found = gradients(request, results, result_gradients, names)
    # Contiguous, to match the fake, and each with memory of its own.
    fitted: list[Tensor] = []
    for name, tensor in zip(names, _wanted_tensors(wanted, *arguments), strict=True):
        gradient = found[name].sum_to_size(tensor.shape).to(tensor.dtype).contiguous()
        shared = any(gradient.untyped_storage() is other.untyped_storage() for other in fitted)
        fitted.append(gradient.clone() if shared else gradient)
    return fitted


def _fake_backward(op: str, _: Any, __: Any, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in _wanted_tensors(wanted, *arguments)]


def _refuse_second_derivative(*_: Any) -> NoReturn:
    raise RuntimeError("softfuse has no second derivatives on a GPU. Write this step with torch.softmax")


def _register(op: str) -> Any:
    schema = f"({_TENSORS}, {_SETTINGS}) -> Tensor[]"
    operator = torch.library.custom_op(f"softfuse::{op}", partial(_forward, op), mutates_args=(), schema=schema)
    operator.register_fake(partial(_fake_forward, op))
    operator.register_autograd(partial(_differentiate, op), setup_context=partial(_save, op))
    return getattr(torch.ops.softfuse, op).default


def _register_backward() -> Any:
    """One opaque step, so that nothing in it needs to be traceable."""
    schema = f"(str op, Tensor?[] gradients, Tensor[] results, bool[] wanted, {_TENSORS}, {_SETTINGS}) -> Tensor[]"
    operator = torch.library.custom_op("softfuse::backward", _backward, mutates_args=(), schema=schema)
    operator.register_fake(_fake_backward)
    operator.register_autograd(_refuse_second_derivative)
    return torch.ops.softfuse.backward.default


_OPERATORS = {op: _register(op) for op in ("matmul_softmax", "softmax", "attention")}
_BACKWARD = _register_backward()
