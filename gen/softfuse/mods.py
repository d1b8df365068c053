"""Ready-made score_mod functions, already traced.

`row_offset` is the position of the first row among the columns: with a KV cache, the number of
earlier tokens. It is a number, a 0-d tensor, or a tensor with one for each batch entry.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from softfuse.pytorch.trace import Traced, Value, trace

__all__ = ["alibi", "compose", "document_mask", "sliding_window", "soft_cap", "t5_bias"]

Offset = int | Tensor | None


def soft_cap(cap: float) -> Traced:
    """cap * tanh(score / cap), as in Gemma 2."""
    if not 0 < cap < math.inf:
        raise ValueError(f"cap must be positive and finite, not {cap}")
    return trace(lambda score, *_: cap * torch.tanh(score / cap))


def alibi(slopes: Tensor, *, row_offset: Offset = None) -> Traced:
    """Subtracts each head's slope times the distance between the positions."""
    _check_rank("slopes", slopes, {1: "[heads]"})

    def modify(score: Any, batch: Any, head: Any, row: Any, column: Any) -> Any:
        return score - slopes[head] * (column - _position("alibi", row, batch, row_offset)).float().abs()

    return trace(modify)


def sliding_window(left: int, right: int = 0, *, row_offset: Offset = None) -> Traced:
    """Each row sees its own position, `left` before it and `right` after it."""
    if min(left, right) < 0:
        raise ValueError(f"left and right must be 0 or more, not {left} and {right}")

    def modify(score: Any, batch: Any, head: Any, row: Any, column: Any) -> Any:
        ahead = column - _position("sliding_window", row, batch, row_offset)
        return torch.where((ahead >= -left) & (ahead <= right), score, -math.inf)

    return trace(modify)


def t5_bias(table: Tensor, *, bidirectional: bool = True, max_distance: int = 128, row_offset: Offset = None) -> Traced:
    """Adds T5's learned bias for the bucket of the distance. `table` is the embedding's weight."""
    _check_rank("table", table, {2: "[buckets, heads]"})
    buckets = _t5_buckets(len(table), bidirectional, max_distance, table.device)

    def modify(score: Any, batch: Any, head: Any, row: Any, column: Any) -> Any:
        ahead = column - _position("t5_bias", row, batch, row_offset)
        return score + table[buckets[ahead.clamp(-max_distance, max_distance) + max_distance], head]

    return trace(modify)


def document_mask(ids: Tensor, *, row_offset: Offset = None) -> Traced:
    """For packed sequences: a row sees the columns whose document id is its own."""
    _check_rank("ids", ids, {1: "[N]", 2: "[batch, N]"})

    def modify(score: Any, batch: Any, head: Any, row: Any, column: Any) -> Any:
        entry = (batch,) * (ids.dim() - 1)
        same = ids[*entry, _position("document_mask", row, batch, row_offset)] == ids[*entry, column]
        return torch.where(same, score, -math.inf)

    return trace(modify)


def compose(*score_mods: Callable[..., Any]) -> Traced:
    """Applies them in order. Put masks last, since a soft cap makes -inf finite."""

    def modify(score: Any, *position: Any) -> Any:
        for score_mod in score_mods:
            score = score_mod(score, *position)
        return score

    return trace(modify)


def _position(name: str, row: Any, batch: Any, offset: Offset) -> Any:
    if offset is None:
        if isinstance(row, Value):
            row.tracer.needs_square = name  # type: ignore[attr-defined]
        return row
    return row + (offset[batch] if isinstance(offset, Tensor) and offset.dim() else offset)


def _check_rank(name: str, tensor: Tensor, shapes: dict[int, str]) -> None:
    if not isinstance(tensor, Tensor) or tensor.dim() not in shapes:
        found = list(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
        raise ValueError(f"{name} must be a tensor of {' or '.join(shapes.values())}, not {found}")


@lru_cache(64)
def _t5_buckets(count: int, bidirectional: bool, max_distance: int, device: torch.device) -> Tensor:
    """For each distance from -max_distance to max_distance. Near ones have a bucket each, and far ones widen."""
    per_side = count // 2 if bidirectional else count
    near = per_side // 2
    if not 0 < near < max_distance:
        raise ValueError(f"{count} buckets do not suit max_distance={max_distance}. T5 has 32 and 128")
    ahead = torch.arange(-max_distance, max_distance + 1, device="cpu")
    distance = ahead.abs() if bidirectional else (-ahead).clamp(min=0)
    widening = (distance.clamp(min=near) / near).log() / math.log(max_distance / near) * (per_side - near)
    bucket = distance.where(distance < near, (near + widening.long()).clamp(max=per_side - 1))
    return (bucket + (ahead > 0) * per_side * bidirectional).to(device, torch.int32)
