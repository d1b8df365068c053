"""Runs a call. A warm one is a dictionary look-up, an allocation and a launch."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.autograd import forward_ad

from softfuse.kernel import MissingKernel
from softfuse.pytorch import overlap, reference
from softfuse.pytorch.call import GpuCall
from softfuse.pytorch.request import Request, Result, allows_tf32, check, label

Given = tuple[Any, ...]

_MOST_CALLS = 4096
_calls: dict[tuple[Any, ...], Callable[[Given, list[float]], Result]] = {}


def run(op: str, given: Given, options: tuple[Any, ...], values: list[float]) -> Result:
    """The arguments are `check`'s. The tensors' addresses are added to `values`."""
    scalars = len(values)
    key = [op, options, type(options[0]), torch.is_grad_enabled(), forward_ad._current_level]
    try:
        for tensor in given:
            if tensor is None:
                key.append(None)
            else:
                values.append(address := tensor.data_ptr())
                flags = tensor.requires_grad, tensor.is_neg()
                key.append((tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address & 15, flags))
        if op != "softmax":
            key.append(allows_tf32(op, given[0]))
        call = _calls.get(tuple(key))
    except (AttributeError, TypeError, RuntimeError) as error:
        request = _checked(op, given, options, values[:scalars])
        if request.device.type == "cuda":
            raise TypeError(f"softfuse.{op} needs ordinary tensors that own their memory: {error}") from error
        return reference.run(request)

    if call is None:
        request = _checked(op, given, options, values[:scalars])
        if request.device.type != "cuda" or request.empty:
            return reference.run(request)
        call = _recorded(op, options, scalars) if _wanting_gradients(request) else _prepare(request).run
        if len(_calls) >= _MOST_CALLS:
            _calls.clear()
        if forward_ad._current_level < 0:  # a tangent does not show in the key
            _calls[tuple(key)] = call
    return call(given, values)


def _recorded(op: str, options: tuple[Any, ...], scalars: int) -> Callable[[Given, list[float]], Result]:
    """Through the custom operator, which autograd records, and which comes back here."""
    from softfuse.pytorch import operators

    return lambda given, values: operators.call(op, given, options, values[:scalars])


def _prepare(request: Request) -> GpuCall:
    try:
        return GpuCall(request)
    except MissingKernel:
        # `auto` may have left unaligned operands uncopied, for a kernel that the bundles lack.
        if request.op == "matmul_softmax" and request.strategy == "auto":
            with suppress(MissingKernel):
                return GpuCall(replace(request, strategy="two_pass"))
        raise


def _checked(op: str, given: Given, options: tuple[Any, ...], scalars: list[float]) -> Request:
    request = check(op, given, options, scalars)
    if "out" in request.tensors:
        overlap.check_out(request.tensors)
        if wanting := _wanting_gradients(request):
            raise ValueError(
                f"{wanting[0]} requires a gradient, which a call with out= cannot give. "
                "Leave out= away, or call it under torch.no_grad()"
            )
    if forward_ad._current_level >= 0 and (request.device.type == "cuda" or "out" in request.tensors):
        for name, tensor in request.tensors.items():
            if forward_ad.unpack_dual(tensor).tangent is not None:
                raise ValueError(
                    f"{label(name)} has a tangent, but softfuse.{op} gives no forward-mode gradient on a GPU "
                    "or with out=. Use backward(), or detach the tensor"
                )
    return request


def _wanting_gradients(request: Request) -> list[str]:
    tensors = request.tensors.items() if torch.is_grad_enabled() else ()
    return [label(name) for name, tensor in tensors if tensor.requires_grad]
