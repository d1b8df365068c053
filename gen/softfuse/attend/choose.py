"""Chooses an attention kernel: of those that apply, the one with the least estimated cost."""

from dataclasses import replace
from itertools import product

from softfuse.attend.config import AttentionConfig
from softfuse.attend.plan import attention_plan
from softfuse.expr import Values, ceil_div, evaluate
from softfuse.problem import Device, Problem, size_of
from softfuse.staging import Access, best_access

DEPTHS = (32, 64, 96, 128, 192, 256)
_COLUMNS = (32, 48, 64, 80, 96, 112, 128)
_ONE_STEP_COLUMNS = (160, 208, 256)
_REASONS = {"one_step": "one tile holds every key", "online": "the keys take several tiles"}


def choose(problem: Problem, device: Device) -> tuple[AttentionConfig, str]:
    spec, values = problem.spec, problem.values(device)
    depth = next(depth for depth in DEPTHS if depth >= max(problem.k, problem.value_depth))
    size = size_of(spec.dtype)
    portable = device.capability != 90 or size == 4
    accesses = {name: best_access(name, size, values, portable=portable) for name, size in spec.sizes.items()}
    out = best_access("out", size, values, width="value_depth", portable=portable)
    accesses["out"] = out if portable or out == Access.BOXES else Access.STRIDED
    base = AttentionConfig(spec, depth, columns=0, warps=0, stages=0, portable=portable, blocks=1, **accesses)

    widths = (*_COLUMNS, *(wide for wide in _ONE_STEP_COLUMNS if wide >= problem.n and size == 2))
    shapes = product((16, *widths), (1, 2, 4, 8)) if portable else product(widths, (4, 8, 12))
    candidates = [replace(base, columns=c, warps=w, stages=1 if problem.n <= c else 2).on(device) for c, w in shapes]
    # The narrowest tiles stay, even if they spill, so that every depth has a kernel.
    fitting = [c for c in candidates if c.blocks and (c.registers <= 256 or c.columns <= _COLUMNS[0])]
    for config in sorted(fitting, key=lambda c: _cost(c, values, device)):
        plan = attention_plan(config)
        if not (unmet := plan.unmet(plan.resolve(values))):
            return config, _REASONS[config.strategy]
    raise ValueError(f"attention cannot serve {problem.m} queries and {problem.n} keys: it needs {unmet[0]}")


def _cost(config: AttentionConfig, values: Values, device: Device) -> float:
    """Roughly the busiest SM's time. The unit is one key for one warpgroup."""
    plan = attention_plan(config)
    resolved = plan.resolve(values)
    blocks, shared = (evaluate(term, resolved) for term in (plan.launches[0].blocks, plan.launches[0].shared_bytes))
    in_turn = ceil_div(blocks, values["sms"])
    at_once = max(1, min(device.blocks_per_sm(shared, config.warps, config.registers), in_turn))
    # A tile has a fixed cost. Without TMA, fetching it costs half of a warpgroup's arithmetic.
    groups = config.warps / 4
    work = resolved["tiles"] * (
        resolved["passes"] * groups * (config.columns + 32) + config.portable * config.columns / 2
    )
    # Warpgroups hide each other's waits. Those of one block tend to wait together, so they count half.
    return in_turn * work * (1 + 2 / (at_once * min(groups, (groups + 1) / 2)))
