"""The launch plan of a GEMM + softmax kernel."""

from functools import cache
from math import gcd

from softfuse.expr import Expr
from softfuse.matmul.config import TileConfig
from softfuse.plan import Condition, Field, Launch, Plan, TensorMap, common_fields, divisors, integers
from softfuse.problem import STATS_BYTES, size_of
from softfuse.staging import TILE_ROWS, Access, operand_condition, tensor_map

NORMALIZE_WARPS = 4
_MAILBOX_SLOTS = 4


@cache
def tile_plan(config: TileConfig) -> Plan:
    spec, strategy = config.spec, config.strategy
    definitions = {
        "k_stages": f"ceil_div(k, {config.stage_depth})",
        "tiles": f"ceil_div(n, {config.columns})",
        "bands_per_batch": f"ceil_div(m, {config.band_rows})",
        "bands": "batch * bands_per_batch",
        "b_read_once": "bands == 1",
        "clusters": f"max(1, sms * {config.blocks_per_sm} // {config.cluster})",
    }
    fields = [
        *common_fields(config.spec, "a", "b"),
        *divisors("tiles", "bands_per_batch"),
        *integers("k", "k_stages", "bands", "b_read_once"),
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
        definitions["mirrored"] = "causal != 0 and m == n"
        fields += integers("messages", "mirrored")
        launches.insert(0, Launch("softmax_clear_mailboxes", "ceil_div(messages, 512)", "128"))
        workspace = f"messages * {2 * STATS_BYTES}"

    conditions = [
        operand_condition("a", config.a_k_major, size_of(spec.dtype)),
        operand_condition("b", config.b_k_major, size_of(spec.dtype)),
        *(condition for staging in config.stagings.values() for condition in staging.conditions),
        Condition(f"{config.shared_bytes} <= shared_bytes", f"{config.shared_bytes} bytes of shared memory"),
        *_size_conditions(config),
    ]
    return Plan(
        tuple(definitions.items()),
        tuple(conditions),
        tuple(fields),
        tuple(launches),
        () if config.portable else _tensor_maps(config),
        workspace,
    )


def _size_conditions(config: TileConfig) -> list[Condition]:
    conditions = []
    if config.held_stages:
        conditions.append(
            Condition(f"k_stages <= {config.held_stages}", f"K <= {config.held_stages * config.stage_depth}")
        )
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
        "batch_rows": "m",
    }
    fields = divisors("panel", "panel_tiles", "last_panel", "segments", "batch_rows")
    return definitions, [*fields, *integers("segment_columns")]


def _tensor_maps(config: TileConfig) -> tuple[TensorMap, ...]:
    size, widest = size_of(config.spec.dtype), max(TILE_ROWS, config.mma_columns)

    def operand(tensor: str, rows: Expr, k_major: bool, tile: int, shares: int) -> TensorMap:
        if k_major:
            return tensor_map(tensor, size, ("k", rows), "row", (config.stage_depth, min(tile, widest) // shares))
        return tensor_map(tensor, size, (rows, "k"), "column", (gcd(tile, 128 // size), config.stage_depth // shares))

    maps = [
        operand("a", "m", config.a_k_major, TILE_ROWS, 1),
        operand("b", "n", config.b_k_major, config.columns, config.cluster),
    ]
    return (*maps, *(each for staging in config.stagings.values() for each in staging.maps))
