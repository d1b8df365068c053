"""Chooses a strategy and a tile for a GEMM + softmax problem."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from softfuse.expr import Expr, Values, ceil_div, evaluate, round_up
from softfuse.matmul.config import RESIDENT_COLUMNS, TileConfig, fills_bands, inbox_size
from softfuse.matmul.direct import DIRECT_COLUMNS, DirectConfig, direct_config, direct_plan
from softfuse.matmul.plan import tile_plan
from softfuse.matmul.portable import WIDEST_RESIDENT, PortableConfig, portable_base, portable_candidates
from softfuse.plan import Plan
from softfuse.problem import Device, Problem, size_of
from softfuse.staging import TILE_ROWS, Access, best_access, operand_condition

EXCHANGE_COLUMNS = (256, 224, 192, 160, 128)
_MOST_HELD_STAGES = 4
_MOST_STAGES = 12

_NEEDS = {
    "two_pass": "",
    "direct": f"16-bit operands and N <= {DIRECT_COLUMNS}",
    "resident": f"N <= {WIDEST_RESIDENT}, or on Hopper up to {RESIDENT_COLUMNS[-1]} where shared memory allows",
    "resweep": "K <= 256, or 128 in TF32",
    "exchange": f"a row's tiles to fit the GPU at once: N up to {EXCHANGE_COLUMNS[-1]} or more for each SM",
}
STRATEGIES = ("auto", *_NEEDS)


@dataclass(frozen=True)
class Rule:
    """`test` sees the problem's values and the definitions of the strategy's plan."""

    strategy: str
    test: Expr
    reason: str


RULES = (
    Rule("direct", "k <= 128 and strips * tiles <= 8 * sms", "the problem is too small to fill a pipeline"),
    Rule(
        "direct", "m <= 32 and k <= 256 and all_vectors and strips >= sms", "the matrices would leave tiles half empty"
    ),
    Rule("resident", "1", "a whole row fits one tile"),
    # Teams leave some SMs idle. That must cost less than a second pass, which is worth 350 steps of K.
    Rule(
        "exchange",
        "tiles <= 64 and ceil_div(bands, teams) * (k + 150) <= ceil_div(bands * tiles, clusters) * (k + 500)",
        "a row's tiles fit the GPU at once",
    ),
    Rule("resweep", "k <= 128 and bands >= clusters", "K is small and there are rows for every SM"),
    Rule("two_pass", "1", "the rows are too long to be written once"),
)


def choose(problem: Problem, device: Device, strategy: str = "auto") -> tuple[TileConfig | DirectConfig, str]:
    values = problem.values(device)
    for rule in _rules(strategy):
        if rule.strategy == "direct":
            if _goes_direct(problem, values, rule):
                return direct_config(problem.spec, values), rule.reason
        elif (config := configure(problem, device, rule.strategy)) and _holds(rule, tile_plan(config), values):
            return config, rule.reason
    raise ValueError(
        f"strategy={strategy!r} cannot serve N={problem.n} and K={problem.k}: it needs {_NEEDS[strategy]}. "
        "Use 'auto' or 'two_pass'"
    )


def reads_in_place(tensor: str, problem: Problem, device: Device, strategy: str) -> bool:
    """Whether an operand can be read without a copy. `direct` reads any, and the others need aligned ones."""
    values = problem.values(device)
    direct = any(_goes_direct(problem, values, rule) for rule in _rules(strategy) if rule.strategy == "direct")
    return direct or k_major(tensor, size_of(problem.spec.dtype), values) is not None


def _rules(strategy: str) -> tuple[Rule, ...]:
    return RULES if strategy == "auto" else (Rule(strategy, "1", "the caller asked for it"),)


def _holds(rule: Rule, plan: Plan, values: Values) -> bool:
    resolved = plan.resolve(values)
    return not plan.unmet(resolved) and bool(evaluate(rule.test, resolved))


def _goes_direct(problem: Problem, values: Values, rule: Rule) -> bool:
    return _holds(rule, direct_plan(direct_config(problem.spec, values)), values)


def k_major(tensor: str, size: int, values: Values) -> bool | None:
    """Whether TMA reads an operand along K or along its other axis. None if it cannot read it."""
    return next((k for k in (True, False) if evaluate(operand_condition(tensor, k, size).test, values)), None)


def configure(problem: Problem, device: Device, strategy: str) -> TileConfig | None:
    """The strategy's best config that applies, if there is one."""
    spec, size, values = problem.spec, size_of(problem.spec.dtype), problem.values(device)
    a_k_major, b_k_major = (bool(k_major(operand, size, values)) for operand in "ab")
    # WGMMA reads float32 only as TF32, and only along K.
    portable = device.capability != 90 or (size == 4 and not (spec.tf32 and a_k_major and b_k_major))
    base = portable_base(spec, strategy) if portable else TileConfig(spec, strategy, columns=0, groups=0, stages=0)
    base = replace(base, a_k_major=a_k_major, b_k_major=b_k_major)
    whole_rows = strategy == "resident"
    staged = {name: best_access(name, size, values, whole_rows, portable=portable) for name, size in spec.sizes.items()}
    # Where shared memory runs out, the bias and the mask do without it, and at last a portable kernel's output.
    unstaged = dict.fromkeys(staged, Access.STRIDED)
    for accesses in (staged, unstaged | {"out": staged["out"]}, *[unstaged] * portable):
        base = replace(base, **accesses)  # type: ignore[arg-type]
        configs: Iterator[TileConfig | None]
        if isinstance(base, PortableConfig):
            configs = portable_candidates(base, values, device)
        else:
            configs = (with_stages(candidate, device.shared_bytes) for candidate in _candidates(base, values))
        for config in configs:
            if config and not tile_plan(config).unmet(tile_plan(config).resolve(values)):
                return config
    return None


def _candidates(base: TileConfig, values: Values) -> Iterator[TileConfig]:
    """Mainloops and tiles, best first."""
    for mainloop in _mainloops(base, values):
        for columns in _widths(mainloop, values):
            for groups in range(_most_groups(mainloop, columns, values), 1, -1):
                tile = replace(mainloop, columns=columns, groups=groups)
                if tile.strategy == "exchange":
                    tile = replace(tile, inbox_size=inbox_size(values["n"], columns, _largest_inbox(tile)))
                yield tile
                yield replace(tile, b_slots=1) if tile.held_stages else replace(tile, one_courier=True)


def _mainloops(base: TileConfig, values: Values) -> Iterator[TileConfig]:
    k_stages, row_tiles = ceil_div(values["k"], base.stage_depth), ceil_div(values["m"], TILE_ROWS)
    shallow = k_stages <= _MOST_HELD_STAGES
    if shallow and (base.strategy == "resweep" or (base.strategy != "two_pass" and row_tiles > 1)):
        yield replace(base, held_stages=k_stages, b_slots=2)
    if base.strategy == "resweep":
        return

    def fills(tiles: int) -> bool:
        return base.strategy != "resident" and fills_bands(values["m"], tiles)

    # Behind a deep K the epilogue has time to spare, and a buffer is better spent on the ring.
    base = replace(base, one_courier=k_stages >= 16)
    tiles_per_sm = values["batch"] * row_tiles * ceil_div(values["n"], 256) / values["sms"]
    # With so few tiles, warpgroups that took turns would mostly work alone.
    if k_stages >= 32 and base.strategy == "exchange" and fills(2) and 0.5 < tiles_per_sm <= 4:
        yield replace(base, abreast=2)
    if k_stages >= 32 and fills(4) and tiles_per_sm >= 2:
        yield replace(base, cluster=2, abreast=2)
    if fills(2):
        yield replace(base, cluster=2)
    yield base


def _widths(base: TileConfig, values: Values) -> list[int]:
    n = values["n"]
    if base.strategy == "resident":
        step = 8 if base.b_k_major else 16  # boxes along N need 32 bytes
        # They are 64 wide where they can be, and an instruction must not end inside one.
        widths = (columns for columns in RESIDENT_COLUMNS if base.b_k_major or columns != 320)
        return [round_up(columns, step) for columns in widths if columns >= n][:1]
    if base.strategy == "resweep":
        return [256, 128, 64]
    bands = values["batch"] * ceil_div(values["m"], base.band_rows)
    clusters = max(1, values["sms"] // base.cluster)

    def cost(columns: int) -> int:
        """The busiest block's tiles, each with a fixed cost worth 48 columns."""
        tiles = ceil_div(n, columns)
        if base.strategy == "two_pass":
            return ceil_div(bands * tiles, clusters) * (columns + 48)
        return ceil_div(bands, clusters // tiles) * (columns + 48)

    if base.strategy == "two_pass":
        return sorted((256, 128), key=cost)
    # A waiting tile of float32 takes as many registers as the accumulator. A bias takes a few too.
    widest = 160 if size_of(base.spec.out_dtype) == 4 else 224 if len(base.spec.sizes) > 1 and base.held_stages else 256
    if base.held_stages == 1 and n <= 1024 and n % 8 == 0:
        widest = 128  # room for a third warpgroup, which wins while the teams are small
    return sorted((c for c in EXCHANGE_COLUMNS if c <= widest and ceil_div(n, c) <= clusters), key=cost)


def _largest_inbox(tile: TileConfig) -> int:
    """The messages that a thread of `exchange` has registers for."""
    if tile.groups > 2 or tile.columns > 224 or size_of(tile.spec.out_dtype) == 4:
        return 4
    return 6 if tile.columns > 192 else 8


def _most_groups(base: TileConfig, columns: int, values: Values) -> int:
    """As many warpgroups as have registers, where the epilogue is most of the work."""
    if values["k"] > _MOST_HELD_STAGES * base.stage_depth:
        return 2
    held = columns // 2 + (columns * size_of(base.spec.out_dtype) // 8 if base.strategy == "exchange" else 0)
    return 3 if held <= 100 else 2


@cache
def with_stages(config: TileConfig, shared_bytes: int) -> TileConfig | None:
    """Gives the ring the shared memory that is left, or None if that is too little."""
    stages = min(_MOST_STAGES, (shared_bytes - config.shared_bytes) // config.stage_bytes)
    rotation = config.groups * config.held_stages
    if config.strategy == "resweep" and stages >= rotation:
        stages = min(2, stages // rotation) * rotation
    least = 2 if config.strategy == "resident" else 3 if config.held_stages or config.one_courier else 4
    return replace(config, stages=stages) if stages >= least else None
