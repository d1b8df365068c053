"""The plain PyTorch definition. CPU tensors run it in float32, and the accuracy check in float64."""

import torch
from torch import Tensor

from softfuse.pytorch.interpret import modified
from softfuse.pytorch.request import Request, Result


def scaled_scores(request: Request, dtype: torch.dtype) -> Tensor:
    tensors = request.tensors
    return _scores(request, dtype) * (tensors["scale_tensor"].to(dtype) if "scale_tensor" in tensors else request.scale)


def logits(request: Request, dtype: torch.dtype) -> Tensor:
    """With -inf at hidden positions."""
    result = modified(request, scaled_scores(request, dtype))
    if "bias" in request.tensors:
        result = result + request.bias_scale * request.tensors["bias"].to(dtype)
    shown = visible(request)
    return result if shown is None else result.where(shown, -torch.inf)


def _scores(request: Request, dtype: torch.dtype) -> Tensor:
    tensors = request.tensors
    if request.op == "softmax":
        return tensors["x"].to(dtype)
    a, b = (tensors["a"], tensors["b"]) if "a" in tensors else (tensors["query"], for_each_head(request, "key").mT)
    return (a.to(dtype) @ b.to(dtype)).expand(request.shape)


def for_each_head(request: Request, name: str) -> Tensor:
    grouped = request.tensors[name]
    group = request.shape[1] // max(1, grouped.shape[1])
    return grouped if group == 1 else grouped.repeat_interleave(group, 1)


def mix(request: Request, probabilities: Tensor) -> Tensor:
    """Attention's output. Values past a head's largest length count as zeros, whatever they hold."""
    values = for_each_head(request, "value").to(probabilities.dtype)
    if "lengths" in request.tensors and not request.empty:
        longest = request.tensors["lengths"].amax(-2, keepdim=True)
        values = values.where(torch.arange(request.shape[-1], device=request.device)[:, None] < longest, 0)
    return probabilities @ values


def visible(request: Request) -> Tensor | None:
    tensors, shown = request.tensors, request.tensors.get("mask")
    if "lengths" not in tensors and not request.causal:
        return shown
    m, n = (1, 1, *request.shape)[-2:]
    end = tensors["lengths"].long().clamp(0, n) if "lengths" in tensors else torch.tensor(n, device=request.device)
    if request.causal:
        last_row_end = end if request.causal == "cache_end" else n if request.causal == "bottom_right" else m
        end = end.minimum(last_row_end - torch.arange(m - 1, -1, -1, device=request.device)[:, None])
    before_end = torch.arange(n, device=request.device).view(request.shape[-1:]) < end
    return before_end if shown is None else shown & before_end


def normalize(request: Request, logits: Tensor) -> tuple[Tensor, Tensor]:
    """The result and the logsumexp."""
    dim, n = request.dim, (request.shape or (1,))[request.dim]
    row = torch.atleast_1d(logits)
    # The sink is one more column. At -inf it changes nothing, and gives an empty row a max.
    sink = request.tensors.get("sink", row.new_tensor(-torch.inf)).to(row.dtype)
    row = torch.cat([row, sink.expand(*row.shape[:dim], 1, *row.shape[dim + 1 :])], dim)
    nothing = (row == -torch.inf).all(dim, keepdim=True)
    row = row.masked_fill(nothing, 0)
    result = row.log_softmax(dim) if request.log else row.softmax(dim)
    result = result.masked_fill(nothing, -torch.inf if request.log else 0).narrow(dim, 0, n)
    lse = row.logsumexp(dim, keepdim=True).masked_fill(nothing, -torch.inf)
    return result.reshape(request.shape), lse.reshape(request.lse_shape)


def backward(request: Request) -> Result:
    """See backward_rows.cuh."""
    x, gradient = (request.tensors[name].float() for name in ("x", "gradient"))
    probabilities = x.exp() if request.log else x
    terms = (gradient if request.log else gradient * x).where(x != (-torch.inf if request.log else 0), 0)
    amount = request.tensors.get("sink", 0) - terms.sum(request.dim, keepdim=True)
    result = (terms + (probabilities * amount).where(probabilities != 0, 0)) * request.scale
    out = result.to(request.out_dtype).contiguous()
    return (out, amount.reshape(request.lse_shape)) if request.return_lse else out


def run(request: Request) -> Result:
    if request.op == "softmax_backward":
        return backward(request)
    with torch.autocast("cpu", enabled=False):
        probabilities, lse = normalize(request, logits(request, torch.float32))
        result = mix(request, probabilities) if request.op == "attention" else probabilities
    out = request.tensors["out"] if "out" in request.tensors else request.fresh_out(request.device)
    extras = [lse.contiguous()] * request.return_lse + (
        [probabilities.to(request.out_dtype).contiguous()] if request.return_probs else []
    )
    return (out.copy_(result), *extras) if extras else out.copy_(result)
