"""softfuse as an attention implementation for Hugging Face Transformers. Needs the `transformers` extra."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask
from transformers.utils.output_capturing import _active_collector

from softfuse import mods
from softfuse.pytorch.api import attention, matmul_softmax

# Models pass these on to every implementation. They do not concern attention, or the mask covers them already.
_UNUSED = {
    "cache_position",
    "deterministic",
    "encoder_attention_mask",
    "logits_to_keep",
    "num_items_in_batch",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "return_dict",
    "sliding_window",
    "use_cache",
}
_soft_cap = lru_cache(16)(mods.soft_cap)


def register() -> None:
    """Makes attn_implementation="softfuse" available."""
    AttentionInterface.register("softfuse", forward)
    AttentionMaskInterface.register("softfuse", sdpa_mask)


def forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    if unknown := [name for name, given in others.items() if given is not None and name not in _UNUSED]:
        raise TypeError(f"softfuse cannot honour {', '.join(unknown)}. Use another attn_implementation for this call")
    window = others.get("sliding_window")
    if attention_mask is None and window is not None and key.shape[2] > window:
        raise TypeError("softfuse cannot honour sliding_window without a mask. Use another attn_implementation")
    # sdpa_mask gives no mask where it would be plainly causal, or would hide nothing.
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    mask, bias = attention_mask, position_bias
    if mask is not None and mask.dtype != torch.bool:
        bias = mask if bias is None else mask + bias
        mask = None
    options: dict[str, Any] = {
        "scale": query.shape[-1] ** -0.5 if scaling is None else scaling,
        "mask": mask,
        "bias": bias if bias is None or bias.dtype == query.dtype else bias.float(),
        "causal": bool(causal and attention_mask is None and query.shape[2] > 1),
        "sink": None if s_aux is None else s_aux.reshape(-1, 1, 1),
        "score_mod": _soft_cap(softcap) if softcap else None,
    }
    maps: Any = None
    if dropout:
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
        maps = matmul_softmax(query, key.mT, **options)
        maps = torch.nn.functional.dropout(maps, dropout)
        out: Any = maps @ value
    # GPT-2 does not pass output_attentions on, but its hooks are collecting.
    elif output_attentions or any(name.endswith("attentions") for name in _active_collector.get() or ()):
        out, maps = attention(query, key, value, return_probs=True, **options)
    else:
        out = attention(query, key, value, **options)
    return out.transpose(1, 2).contiguous(), maps
