"""Fits tensors of any rank to the axes that kernels have: three of batch, one of rows, one of columns."""

from dataclasses import dataclass
from itertools import product
from math import prod

from cutlass_library import DataType

from softfuse.problem import ALONG_N, BATCH_AXES, SIZE_LIMIT, Problem, Spec, View


@dataclass(frozen=True)
class Strided:
    """A tensor's byte strides along each of the logits' axes, and its address."""

    dtype: DataType
    strides: tuple[int, ...]
    address: int


@dataclass(frozen=True)
class _Axis:
    size: int
    strides: dict[str, int]


@dataclass(frozen=True)
class Piece:
    """One launch: a problem, and the byte offsets of its tensors."""

    problem: Problem
    offsets: dict[str, int]


def fit(
    spec: Spec, shape: tuple[int, ...], k: int, causal: int, tensors: dict[str, Strided], value_depth: int = 0
) -> list[Piece]:
    """Merges neighbouring axes wherever every tensor allows it. Axes left over take a launch per index.

    `shape` is the logits', with two axes or more. A tensor of ALONG_N has that stride in the place of the rows'.
    """
    axes = [_Axis(size, {name: t.strides[i] for name, t in tensors.items()}) for i, size in enumerate(shape[:-1])]
    along_n = {name: stride for name, stride in axes[-1].strides.items() if name in ALONG_N}
    axes[-1].strides.update(dict.fromkeys(along_n, 0))
    # The causal diagonal needs the true row. Otherwise batches that share `b` are just more rows.
    if causal or along_n:
        batch, rows = _merged(axes[:-1]), axes[-1]
        shared = batch and not any(batch[-1].strides[name] for name in along_n)
        both = _merged([batch[-1], rows]) if shared and not causal else []
        # TMA cannot read rows that repeat.
        if len(both) == 1 and both[0].strides.get("a", both[0].strides.get("query")):
            batch, rows = batch[:-1], both[0]
    else:
        *batch, rows = _merged(axes) or axes[-1:]

    looped: list[_Axis] = []
    while len(batch) > BATCH_AXES or prod(axis.size for axis in batch) * rows.size >= SIZE_LIMIT:
        looped.append(batch.pop(min(range(len(batch)), key=lambda i: batch[i].size)))
    batch = [_Axis(1, dict.fromkeys(tensors, 0))] * (BATCH_AXES - len(batch)) + batch

    def piece(indices: tuple[int, ...]) -> Piece:
        offsets, views = {}, {}
        for name, tensor in tensors.items():
            offsets[name] = sum(i * axis.strides[name] for i, axis in zip(indices, looped, strict=True))
            row = along_n.get(name, rows.strides[name])
            batch_strides = tuple(axis.strides[name] for axis in batch)
            address = (tensor.address + offsets[name]) % 16
            views[name] = View(tensor.dtype, batch_strides, row, tensor.strides[-1], address)
        sizes = tuple(axis.size for axis in batch)
        return Piece(Problem(spec, sizes, rows.size, shape[-1], k, views, causal, value_depth), offsets)

    return [piece(indices) for indices in product(*(range(axis.size) for axis in looped))]


def _merged(axes: list[_Axis]) -> list[_Axis]:
    merged: list[_Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        follows = merged and all(merged[-1].strides[name] == axis.size * step for name, step in axis.strides.items())
        if follows and merged[-1].size * axis.size < SIZE_LIMIT:
            merged[-1] = _Axis(merged[-1].size * axis.size, axis.strides)
        else:
            merged.append(axis)
    return merged
