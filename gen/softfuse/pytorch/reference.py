"""The plain PyTorch definition. CPU tensors run it in float32, and the accuracy check in float64."""

import torch
from torch import Tensor

from softfuse.pytorch.request import Request


def logits(request: Request, scale: float, bias_scale: float, dtype: torch.dtype) -> Tensor:
    """With -inf at hidden positions."""
    tensors = request.tensors
    scores = tensors["x"].to(dtype) if "x" in tensors else tensors["a"].to(dtype) @ tensors["b"].to(dtype)
    result = scores * (tensors["scale_tensor"].to(dtype) if "scale_tensor" in tensors else scale)
    if "bias" in tensors:
        result = result + bias_scale * tensors["bias"].to(dtype)
    shown = visible(request)
    return result if shown is None else result.where(shown, -torch.inf)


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


def run(request: Request, scale: float, bias_scale: float) -> Tensor | tuple[Tensor, Tensor]:
    with torch.autocast("cpu", enabled=False):
        result, lse = normalize(request, logits(request, scale, bias_scale, torch.float32))
    out = request.tensors.get("out")
    out = result.to(request.out_dtype).contiguous() if out is None else out.copy_(result)
    return (out, lse) if request.return_lse else out
