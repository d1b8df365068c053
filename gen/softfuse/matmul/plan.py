"""The launch plan of a GEMM + softmax kernel."""

from functools import cache
from math import gcd

from softfuse.expr import Expr
from softfuse.matmul.config import STAGE_DEPTH, TILE_ROWS, Access, TileConfig, box_rows
from softfuse.plan import (
    Condition,
    Field,
    Launch,
    Plan,
    TensorMap,
    aligned,
    common_fields,
    divisors,
    integers,
)
from softfuse.problem import STATS_BYTES, size_of

NORMALIZE_WARPS = 4
_MAILBOX_SLOTS = 4


def operand_condition(tensor: str, k_major: bool, size: int) -> Condition:
    """When TMA can read an operand where it lies."""
    rows = "m" if tensor == "a" else "n"
    inner, outer, outer_size = ("column", "row", rows) if k_major else ("row", "column", "k")
    test = f"{tensor}.{inner} == {size} and {aligned(tensor, [outer])} and ({tensor}.{outer} > 0 or {outer_size} == 1)"
    return Condition(test, f"{tensor} contiguous along {'K' if k_major else rows.upper()} and aligned to 16 bytes")


def access_condition(tensor: str, access: Access, size: int) -> Condition:
    contiguous = f"{tensor}.column == {size}"
    if access == Access.ONE_ROW:
        return Condition(f"{contiguous} and {tensor}.row == 0", f"one contiguous row of {tensor}")
    if access == Access.DENSE:
        return Condition(f"{contiguous} and ({tensor}.row == n * {size} or m == 1)", f"dense rows of {tensor}")
    if access == Access.BOXES:
        # A TMA store clips at 16 bytes, not at the element.
        ends_aligned = f" and n * {size} % 16 == 0" if tensor == "out" else ""
        test = f"{contiguous} and {aligned(tensor, ['row'])} and ({tensor}.row > 0 or m == 1){ends_aligned}"
        return Condition(test, f"rows of {tensor} aligned to 16 bytes")
    return Condition(contiguous if access == Access.SPANS else "1", f"contiguous rows of {tensor}")


@cache
def tile_plan(config: TileConfig) -> Plan:
    spec, strategy = config.spec, config.strategy
    definitions = {
        "k_stages": f"ceil_div(k, {STAGE_DEPTH})",
        "tiles": f"ceil_div(n, {config.columns})",
        "bands_per_batch": f"ceil_div(m, {config.band_rows})",
        "bands": "batch * bands_per_batch",
        "b_read_once": "bands == 1",
        "clusters": f"max(1, sms // {config.cluster})",
    }
    fields = [
        *common_fields("a", "b"),
        *divisors("tiles", "bands_per_batch"),
        *integers("k_stages", "bands", "b_read_once"),
    ]
    schedule = _panels(config) if strategy == "two_pass" else _runs(config)
    definitions |= schedule[0]
    fields += schedule[1]

    name = f"matmul_softmax_{strategy}"
    blocks = f"used_clusters * {config.cluster}"
    shape = (str(config.threads), str(config.shared_bytes), str(config.cluster))
    launches = [Launch(name, blocks, *shape, cooperative=strategy == "exchange")]
    workspace = "0"
    if strategy == "two_pass":
        launches.append(
            Launch("softmax_normalize", f"ceil_div(batch * m * segments, {NORMALIZE_WARPS})", str(32 * NORMALIZE_WARPS))
        )
        workspace = f"batch * m * tiles * {STATS_BYTES}"
    elif strategy == "exchange":
        definitions["messages"] = f"{blocks} * {config.groups * _MAILBOX_SLOTS * TILE_ROWS // 2}"
        fields += integers("messages")
        launches.insert(0, Launch("softmax_clear_mailboxes", "ceil_div(messages, 512)", "128"))
        workspace = f"messages * {2 * STATS_BYTES}"

    conditions = [
        operand_condition("a", config.a_k_major, size_of(spec.dtype)),
        operand_condition("b", config.b_k_major, size_of(spec.dtype)),
        *(access_condition(name, getattr(config, name), size_of(dtype)) for name, dtype in spec.matrices.items()),
        Condition(f"{config.shared_bytes} <= shared_bytes", f"{config.shared_bytes} bytes of shared memory"),
        *_size_conditions(config),
    ]
    return Plan(
        tuple(definitions.items()),
        tuple(conditions),
        tuple(fields),
        tuple(launches),
        _tensor_maps(config),
        workspace,
    )


def _size_conditions(config: TileConfig) -> list[Condition]:
    conditions = []
    if config.held_stages:
        conditions.append(Condition(f"k_stages <= {config.held_stages}", f"K <= {config.held_stages * STAGE_DEPTH}"))
    if config.out == Access.DENSE:
        least = config.columns - config.most_padding
        conditions.append(Condition(f"n >= {least}", f"N >= {least}"))
    if config.strategy == "resident":
        conditions.append(Condition("tiles == 1", f"N <= {config.columns}"))
    elif config.strategy == "exchange":
        conditions.append(Condition("tiles <= clusters", "a row's tiles to fit the GPU at once"))
    elif config.strategy == "resweep":
        conditions.append(Condition("max(m, n) < 1 << 30", "M and N below 2**30"))
    return conditions


def _runs(config: TileConfig) -> tuple[dict[str, Expr], list[Field]]:
    """See Runs in schedule.cuh."""
    team = "tiles" if config.strategy == "exchange" else "1"
    definitions = {
        "teams": f"max(1, min(bands, clusters // {team}))",
        "used_clusters": f"teams * {team}",
        "run_length": "bands // teams",
        "longer_runs": "bands % teams",
    }
    return definitions, integers("run_length", "longer_runs")


def _panels(config: TileConfig) -> tuple[dict[str, Expr], list[Field]]:
    """See TwoPass::Order and normalize.cuh."""
    band_bytes = f"k * {config.band_rows * size_of(config.spec.dtype)}"
    definitions = {
        "used_clusters": "min(clusters, bands * tiles)",
        "panel": f"min(bands, 32, ceil_div(16 << 20, {band_bytes}))",
        "panel_tiles": "panel * tiles",
        "last_panel": "(bands - 1) % panel + 1",
        # Each segment merges the whole row's stats, so a row is split only as far as fills the GPU.
        "wanted_segments": "min(ceil_div(n, 1024), ceil_div(sms * 256, batch * m), 1024)",
        "segment_columns": "min(round_up(ceil_div(n, wanted_segments), 1024), 1 << 30)",
        "segments": "ceil_div(n, segment_columns)",
    }
    return definitions, [*divisors("panel", "panel_tiles", "last_panel"), *integers("segments", "segment_columns")]


def _tensor_maps(config: TileConfig) -> tuple[TensorMap, ...]:
    size = size_of(config.spec.dtype)

    def operand(tensor: str, rows: Expr, k_major: bool, tile: int, shares: int) -> TensorMap:
        if k_major:
            return _tensor_map(tensor, size, ("k", rows), "row", (STAGE_DEPTH, tile // shares))
        return _tensor_map(tensor, size, (rows, "k"), "column", (gcd(tile, 128 // size), STAGE_DEPTH // shares))

    maps = [
        operand("a", "m", config.a_k_major, TILE_ROWS, 1),
        operand("b", "n", config.b_k_major, config.columns, config.cluster),
    ]
    for name, staging in config.stagings.items():
        if staging.access == Access.BOXES:
            element = size_of(config.spec.matrices[name])
            maps.append(_tensor_map(name, element, ("n", "m"), "row", (staging.box_bytes // element, box_rows(name))))
    return tuple(maps)


def _tensor_map(tensor: str, size: int, matrix: tuple[Expr, Expr], stride: str, box: tuple[int, int]) -> TensorMap:
    """TMA takes no stride of 0, so an axis that broadcasts becomes one of size 1."""
    axes = ("batch2", "batch1", "batch0")
    sizes = (*matrix, *(f"{axis} if {tensor}.{axis} else 1" for axis in axes))
    strides = tuple(f"max({tensor}.{member}, 16)" for member in (stride, *axes))
    return TensorMap(tensor, size, sizes, strides, (*box, 1, 1, 1))
