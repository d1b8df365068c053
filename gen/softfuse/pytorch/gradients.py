"""The backward pass of all three operations: one row kernel, with PyTorch's products around it."""

from typing import Any

import torch
from torch import Tensor

from softfuse.problem import INPUTS
from softfuse.pytorch import dispatch, reference
from softfuse.pytorch.interpret import pull_back
from softfuse.pytorch.request import OPTIONAL, Request
from softfuse.pytorch.trace import form_of


def gradients(
    request: Request, results: list[Tensor], result_gradients: list[Tensor | None], wanted: list[str]
) -> dict[str, Tensor]:
    """For the tensors that are `wanted`. Each is still to be summed over the axes along which its tensor broadcasts."""
    tensors, found = request.tensors, {}
    incoming = dict(zip(request.results(), result_gradients, strict=True))
    gradient = incoming["out"]
    if request.op == "attention":
        results = _probabilities_again(request)
        gradient, found["value"] = _through_values(request, results[0], gradient, incoming.get("probs"), wanted)

    inputs = INPUTS[request.op][:2]
    # Where only x needs it, the kernel applies the scale.
    plain = request.op == "softmax" and wanted == ["x"] and not request.program and "scale_tensor" not in tensors
    dtype = torch.float32 if "bias" in wanted and tensors["bias"].dtype == torch.float32 else tensors[inputs[0]].dtype
    of_logits, row_amount = _through_softmax(
        request, results[0], gradient, incoming.get("lse"), dtype, request.scale if plain else 1.0, "sink" in wanted
    )
    if plain:
        return {"x": of_logits}
    if "bias" in wanted:
        found["bias"] = of_logits if request.bias_scale == 1 else of_logits * request.bias_scale
    if "sink" in wanted:
        share = (tensors["sink"] - results[1][..., None]).exp()
        found["sink"] = share.where(tensors["sink"] > -torch.inf, 0) * row_amount[..., None]
    if set(wanted) - {"bias", "sink", "value"}:
        if request.program:
            found |= pull_back(request, reference.scaled_scores(request, torch.float32), of_logits.float(), wanted)
        of_scores = found.pop("score", of_logits)
        found |= _through_scores(request, of_scores.to(tensors[inputs[0]].dtype), wanted)
    return found


def _probabilities_again(request: Request) -> list[Tensor]:
    """And their logsumexp."""
    tensors = request.tensors
    captures = (tensors[name] for name in request.program.capture_names) if request.program else ()
    optional = {name: tensors.get(name) for name in OPTIONAL}
    if "lengths" in tensors:
        optional["lengths"] = tensors["lengths"].squeeze(-1)
    queries = tensors["query"].expand(*request.shape[:-1], -1)
    given = queries, reference.for_each_head(request, "key").mT, *captures, *optional.values()
    options = "auto", request.causal, False, True, None, request.program and form_of(request.program)
    return list(dispatch.run("matmul_softmax", given, options, [request.scale, request.bias_scale, *request.numbers]))


def _through_values(
    request: Request, probabilities: Tensor, of_out: Tensor | None, of_probs: Tensor | None, wanted: list[str]
) -> tuple[Tensor | None, Any]:
    """The gradients of the probabilities and of the values."""
    if of_out is None:
        return of_probs, torch.zeros_like(request.tensors["value"])
    through = of_out @ reference.for_each_head(request, "value").mT
    of_values = _for_each_group(request, probabilities.mT @ of_out) if "value" in wanted else None
    return through if of_probs is None else through.add_(of_probs), of_values


def _through_softmax(
    request: Request,
    result: Tensor,
    gradient: Tensor | None,
    of_lse: Tensor | None,
    dtype: torch.dtype,
    scale: float,
    reports: bool,
) -> tuple[Tensor, Any]:
    """The logits' gradient, and if it `reports`, each row's D. See backward_rows.cuh."""
    gradient = result.new_zeros(()).expand(result.shape) if gradient is None else gradient
    of_lse = of_lse if of_lse is None or not result.dim() else of_lse.unsqueeze(request.dim)
    given = result, gradient, None, None, None, of_lse, None, None
    found = dispatch.run(
        "softmax_backward", given, (request.dim, False, request.log, reports, dtype, None), [scale, 1.0]
    )
    return (found[0], found[1]) if reports else (found, None)  # type: ignore[return-value]


def _through_scores(request: Request, gradient: Tensor, wanted: list[str]) -> dict[str, Tensor]:
    """From the gradient of scale * (a @ b), or of scale * x."""
    tensors, (first, *others) = request.tensors, INPUTS[request.op]
    scale = tensors["scale_tensor"].float() if "scale_tensor" in tensors else request.scale
    hides = request.causal or request.program or {"mask", "lengths", "bias"} & set(tensors)

    def finite(operand: Tensor) -> Tensor:
        """A hidden position's gradient is 0, which would not cancel a NaN behind it."""
        return operand.nan_to_num(0, 0, 0) if hides or request.op == "softmax" else operand

    found, unscaled = {}, gradient
    if others and {first, "scale_tensor"} & set(wanted):
        right = tensors["b"].mT if request.op == "matmul_softmax" else reference.for_each_head(request, "key")
        unscaled = gradient @ finite(right)
    if first in wanted:
        found[first] = unscaled * scale
    if "scale_tensor" in wanted:
        found["scale_tensor"] = (unscaled.float() * finite(tensors[first])).sum()
    if "b" in wanted:
        found["b"] = (gradient.mT @ finite(tensors[first])).mT * scale
    if "key" in wanted:
        found["key"] = _for_each_group(request, gradient.mT @ finite(tensors[first])) * scale
    return found


def _for_each_group(request: Request, gradient: Tensor) -> Tensor:
    """Sums over the query heads that share a key."""
    key_heads = request.tensors["key"].shape[1]
    return gradient if key_heads == gradient.shape[1] else gradient.unflatten(1, (key_heads, -1)).sum(2)
