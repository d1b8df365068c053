"""The accuracy that softfuse promises, as a check against float64. docs/api.md states the bounds."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from softfuse.problem import INPUTS
from softfuse.pytorch import reference
from softfuse.pytorch.api import describe_call
from softfuse.pytorch.interpret import modified
from softfuse.pytorch.request import Request, Result


def check(result: Result, op: Callable[..., Any], *args: Any, **kwargs: Any) -> float:
    """Raises AssertionError unless `result` is right for op(*args, **kwargs).

    Returns the worst error as a share of its bound.
    """
    request = describe_call(op, args, kwargs)
    results = result if isinstance(result, tuple) else (result,)
    wanted = {"out": request.fresh_out("meta")} | request.results()
    kinds = [[(tensor.dtype, list(tensor.shape)) for tensor in tensors] for tensors in (wanted.values(), results)]
    if kinds[0] != kinds[1]:
        raise AssertionError(f"expected {kinds[0]}, got {kinds[1]}")
    got = dict(zip(wanted, results, strict=True))

    logits = reference.logits(request, torch.float64)
    expected, expected_lse = reference.normalize(request, logits)
    probabilities = expected.exp() if request.log else expected
    error = _logit_error(request).masked_fill(logits == -torch.inf, 0)
    row_error = (probabilities * error).sum(request.dim, keepdim=True)
    if "sink" in request.tensors:
        sink = request.tensors["sink"].double()
        sink_error = (sink - expected_lse[..., None]).exp() * (2e-5 + 2**-21 * sink.abs())
        row_error = row_error + sink_error.nan_to_num(0)

    shares = []
    if request.op == "attention":
        shares.append(_check_mixed(got.pop("out"), expected, request))
    if "lse" in got:
        lse, expected_lse = (t.masked_fill(t == torch.inf, torch.nan) for t in (got.pop("lse"), expected_lse))
        lse_bound = 2**-22 * expected_lse.abs() + row_error.reshape(lse.shape)
        shares.append(_compare("logsumexp", lse, expected_lse, lse_bound))
    shares += [_check_softmax(out, expected, logits, error + row_error, request.log) for out in got.values()]
    return max(shares)


def _check_softmax(out: Tensor, expected: Tensor, logits: Tensor, error: Tensor, log: bool) -> float:
    limits = torch.finfo(out.dtype)
    if log:
        bound = 1.5 * limits.eps * expected.abs() + error
        expected = expected.masked_fill((expected - bound < limits.min) & (out == -torch.inf), -torch.inf)
    else:
        tiny = 1.2e-7 if out.dtype == torch.float16 else 1e-37
        bound = ((1.5 * limits.eps + error.expm1()) * expected).masked_fill(expected == 0, 0) + tiny
        bound = bound.masked_fill(logits == -torch.inf, 0)
    # Where a row is NaN, its hidden positions may be either NaN or what they would have been.
    spared = expected.isnan() & (logits == -torch.inf) & (out == (-torch.inf if log else 0))
    return _compare("result", out.masked_fill(spared, torch.nan), expected, bound)


def _check_mixed(out: Tensor, probabilities: Tensor, request: Request) -> float:
    """Attention's output, beside unfused PyTorch in the same dtype. Where that overflows, it sets no allowance."""
    expected = reference.mix(request, probabilities)
    # cuBLAS passes TF32 over for some small shapes, so the operands are rounded to it here.
    operand = _as_tf32 if request.tf32 else torch.detach
    operands = {name: operand(request.tensors[name]) for name in INPUTS[request.op]}
    rounded = replace(request, tensors=request.tensors | operands)
    unfused_logits = reference.logits(rounded, out.dtype)
    unfused = reference.mix(rounded, operand(reference.normalize(rounded, unfused_logits)[0]))

    def largest(tensor: Tensor) -> Tensor:
        return tensor.abs().nan_to_num(0, 0).max() if tensor.numel() else tensor.new_zeros(())

    limits = torch.finfo(out.dtype)
    bound = 2 * largest(unfused - expected) + limits.eps * largest(expected).clamp(min=limits.smallest_normal)
    return _compare("output", out, expected, bound.expand(out.shape))


def _as_tf32(tensor: Tensor) -> Tensor:
    """Rounds to the nearest with 11 significant bits."""
    fraction, exponent = tensor.double().frexp()
    return (fraction * 2**11).round().ldexp(exponent - 11).float()


def _logit_error(request: Request) -> Tensor:
    inputs = INPUTS[request.op]
    magnitudes = {name: t.abs() for name, t in request.tensors.items() if name in (*inputs, "scale_tensor")}
    k = 0 if request.op == "softmax" else magnitudes[inputs[0]].shape[-1]
    unit = 2**-23 * (4 + k / 16) + 2e-3 * request.tf32
    error = unit * reference.scaled_scores(replace(request, tensors=magnitudes), torch.float64).abs()
    if request.program:
        scores = reference.scaled_scores(request, torch.float64)
        result, pull_back = torch.func.vjp(partial(modified, request), scores)[:2]
        error = error * pull_back(torch.ones_like(result))[0].abs().nan_to_num(0) + 2**-22 * result.abs()
    if "bias" in request.tensors:
        error = error + unit * (request.bias_scale * request.tensors["bias"].double()).abs()
    return 2e-5 + error


def _compare(what: str, got: Tensor, expected: Tensor, bound: Tensor) -> float:
    same = (got == expected) | (got.isnan() & expected.isnan())
    share = ((got - expected).abs() / bound).nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)
    worst = float(share.max()) if share.numel() else 0.0
    if worst > 1:
        at = tuple(int(i) for i in torch.unravel_index(share.argmax(), share.shape))
        raise AssertionError(
            f"{int((share > 1).sum())} of the {what}'s {share.numel()} elements are wrong. At {list(at)} it is "
            f"{float(got[at])}, but should be {float(expected[at])} within {float(bound[at]):.3g}"
        )
    return worst
