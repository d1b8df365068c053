"""Chooses a row kernel: the first of an ordered list that applies."""

from collections.abc import Iterator
from dataclasses import replace

from softfuse.expr import Values, ceil_div, ceil_pow2, evaluate
from softfuse.plan import Choice, plan_of
from softfuse.problem import Device, Problem, size_of
from softfuse.rows.config import RowConfig
from softfuse.rows.plan import whole_vectors

# Vectors per thread in a packed kernel, by their width. Odd counts spread lanes over the banks.
_PACKED_VECTORS = {1: (1, 3, 5, 7, 9, 13, 17, 21, 25), 2: (1, 3, 5, 7, 9, 13), 4: (1, 3, 5, 7), 8: (1, 2, 3)}


def choose(problem: Problem, device: Device) -> Choice:
    if device.capability < 80:
        raise ValueError(
            f"softmax needs an Ampere GPU or newer (compute capability 8.0), "
            f"but the tensors are on {device.name}, which has {device.capability / 10}"
        )
    values = problem.values(device)
    for choice in _candidates(problem, values):
        plan = plan_of(choice.config)
        if not (unmet := plan.unmet(plan.resolve(values))):
            return choice
    raise ValueError(f"softmax cannot serve rows of {problem.n}: it needs {unmet[0]}")


def _candidates(problem: Problem, values: Values) -> Iterator[Choice]:
    spec, n, rows = problem.spec, problem.n, values["batch"] * problem.m
    size = size_of(spec.out_dtype)
    x, out = problem.views["x"], problem.views["out"]
    base = RowConfig(spec, "held", width=16 // size, vectors=4, batched=values["batch"] > 1)

    if out.column != size:
        base = replace(base, width=1, vectors=32 if n > 16 else ceil_pow2(n), sideways=0 < x.row < x.column)
    else:
        whole = evaluate(whole_vectors("out", size, base.width), values)
        if n * size < 128 or not whole:
            yield Choice(_packed(problem, values, base), "the rows are short and dense")
        # Four lanes to a row keep a warp's accesses in runs of 64 bytes.
        base = replace(base, vectors=min(4, ceil_pow2(ceil_div(n * size, 64))))

    crowded = rows >= values["sms"] or n <= 64 * base.elements
    if crowded:
        yield Choice(base, "a row fits a block's registers")
    # One cluster reads at a fraction of the GPU's speed, so very few, very long rows are split.
    side = 32 if base.sideways else 1
    if ceil_div(rows, side) * values["largest_cluster"] * 4 >= values["sms"] or n * min(side, rows) * size <= 1 << 20:
        yield Choice(replace(base, spills=True), "a row fits the shared memory of a block or a cluster")
    yield Choice(replace(base, strategy="split"), "the rows are too long, or too few, for a cluster each")


def _packed(problem: Problem, values: Values, base: RowConfig) -> RowConfig:
    sizes = {"x": size_of(problem.spec.dtype), "out": size_of(problem.spec.out_dtype)}
    width = 16 // max(sizes.values())
    while not all(evaluate(whole_vectors(tensor, size, width), values) for tensor, size in sizes.items()):
        width //= 2
    counts, vectors = _PACKED_VECTORS[width], problem.n // width
    lanes = ceil_pow2(ceil_div(vectors, counts[-1]))
    per_row = bool(problem.causal or problem.views.keys() & {"lengths", "sink", "lse"})
    enough = next(count for count in counts if count * lanes >= vectors)
    return replace(base, strategy="packed", width=width, vectors=enough, per_row=per_row)
