"""Chooses a row kernel: the first of an ordered list that applies."""

from collections.abc import Iterator
from dataclasses import replace

from softfuse.expr import Values, ceil_div, ceil_pow2, evaluate, round_up
from softfuse.plan import NO_ROW_ARGUMENTS
from softfuse.problem import Device, Problem, size_of
from softfuse.rows.config import RowConfig
from softfuse.rows.plan import row_plan, whole_vectors

# Vectors per thread in a packed kernel, by their width. Odd counts spread lanes over the banks.
_PACKED_VECTORS = {1: (1, 3, 5, 7, 9, 13, 17, 21, 25), 2: (1, 3, 5, 7, 9, 13), 4: (1, 3, 5, 7), 8: (1, 2, 3)}


def choose(problem: Problem, device: Device) -> tuple[RowConfig, str]:
    values = problem.values(device)
    for config, reason in _candidates(problem, values):
        plan = row_plan(config)
        if not (unmet := plan.unmet(plan.resolve(values))):
            return config, reason
    raise ValueError(f"softmax cannot serve rows of {problem.n}: it needs {unmet[0]}")


def _candidates(problem: Problem, values: Values) -> Iterator[tuple[RowConfig, str]]:
    spec, n, rows = problem.spec, problem.n, values["batch"] * problem.m
    size = size_of(spec.out_dtype)
    x, out = problem.views["x"], problem.views["out"]
    per_row = not evaluate(NO_ROW_ARGUMENTS.test, values)
    base = RowConfig(spec, "held", width=16 // size, vectors=4, batched=values["batch"] > 1, per_row=per_row)

    if spec.op == "softmax_backward":
        yield _backward(problem, values, base), "it is the gradient of a softmax"
        return
    if out.column != size:
        vectors = 32 if n > 16 else ceil_pow2(n)
        base = replace(base, width=1, vectors=vectors, whole=True, sideways=0 < x.row < x.column)
    else:
        base = replace(base, whole=bool(evaluate(whole_vectors(spec, base.width), values)))
        if n * size < 128 or not base.whole:
            yield _packed(values, base), "the rows are short and dense"
        base = replace(base, vectors=_vectors(n + (0 if base.whole else base.width - 1), base.width))

    crowded = rows >= values["sms"] or n <= 64 * base.elements
    # Blocks of 320 threads or fewer pack an SM well.
    if crowded and (base.width == 1 or n <= 320 * base.elements):
        yield base, "a row fits a block's registers"
    long = replace(base, vectors=32 if base.width == 1 else 4)
    # One cluster reads at a fraction of the GPU's speed, so very few, very long rows are split.
    side = 32 if base.sideways else 1
    if ceil_div(rows, side) * values["largest_cluster"] * 4 >= values["sms"] or n * min(side, rows) * size <= 1 << 20:
        for fetches in (True, False) if crowded and not base.whole else (False,):
            yield replace(long, spills=True, fetches=fetches), "a row fits the shared memory of a block or a cluster"
    yield replace(long, strategy="split"), "the rows are too long, or too few, for a cluster each"


def _backward(problem: Problem, values: Values, base: RowConfig) -> RowConfig:
    """Half a forward kernel's elements, since it holds two tensors. Short unaligned rows go element by element."""
    x, size = problem.views["x"], size_of(base.spec.out_dtype)
    whole = bool(evaluate(whole_vectors(base.spec, base.width), values))
    if problem.views["out"].column != size or (not whole and problem.n <= 256):
        vectors = 4 if problem.n <= 16 else 8
        return replace(base, strategy="backward", width=1, vectors=vectors, whole=True, sideways=0 < x.row < x.column)
    few_and_long = 2 * values["batch"] * problem.m <= values["sms"] and problem.n > 1024 * 2 * base.width
    return replace(base, strategy="backward", vectors=2, whole=whole, spills=few_and_long)


def _vectors(n: int, width: int) -> int:
    """Per thread: about four, in the count that leaves the fewest lanes idle."""
    vectors = ceil_div(n, width)
    if vectors <= 64:
        return min(4, ceil_pow2(ceil_div(vectors, 4)))  # four lanes to a row keep accesses in runs of 64 bytes

    def held(count: int) -> int:
        return count * round_up(ceil_div(vectors, count), 32)

    counts = [count for count in (4, 5, 6, 3) if count * width <= 32 or vectors <= 128 * count]
    return counts[0] if held(counts[0]) < 1.1 * vectors else min(counts, key=held)


def _packed(values: Values, base: RowConfig) -> RowConfig:
    width = 16 // max(size_of(base.spec.dtype), size_of(base.spec.out_dtype))
    while not evaluate(whole_vectors(base.spec, width), values):
        width //= 2
    counts, vectors = _PACKED_VECTORS[width], values["n"] // width
    lanes = ceil_pow2(ceil_div(vectors, counts[-1]))
    enough = next(count for count in counts if count * lanes >= vectors)
    return replace(base, strategy="packed", width=width, vectors=enough, whole=True)
