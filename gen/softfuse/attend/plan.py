"""The launch plan of an attention kernel."""

from functools import cache

from softfuse.attend.config import AttentionConfig
from softfuse.plan import Condition, Launch, Plan, common_fields, divisors, integers
from softfuse.problem import size_of
from softfuse.staging import STRIP_ROWS, operand_condition, tensor_map


@cache
def attention_plan(config: AttentionConfig) -> Plan:
    size, pass_rows = size_of(config.spec.dtype), config.warps * STRIP_ROWS
    holds_keys = f"tiles <= {config.stages} and {config.shared_bytes + config.out_bytes} <= shared_bytes"
    definitions = {
        "tiles": f"ceil_div(n, {config.columns})",
        "all_passes": f"ceil_div(m, {pass_rows})",
        # A block that holds all its keys uses them again, as long as there are blocks left to fill the GPU.
        "most_passes": f"max(1, min(8, batch * all_passes * {config.warps} // (48 * sms))) if {holds_keys} else 1",
        "bands_per_batch": "ceil_div(all_passes, most_passes)",
        "passes": "ceil_div(all_passes, bands_per_batch)",
    }
    shared = f"{config.shared_bytes} + (passes > 1) * {config.out_bytes}"
    conditions = [
        *(operand_condition(name, True, size) for name in ("query", "key", "value")),
        *(condition for staging in config.stagings.values() for condition in staging.conditions),
        Condition(f"max(k, value_depth) <= {config.depth}", f"a depth of at most {config.depth}"),
        Condition("max(m, n) < 1 << 30", "lengths below 2**30"),
        Condition(f"{shared} <= shared_bytes", f"{config.shared_bytes} bytes of shared memory"),
        *[Condition("tiles == 1", f"at most {config.columns} keys")] * (config.stages == 1),
    ]
    fields = (
        *common_fields(config.spec, "query", "key", "value", *["probs"] * config.spec.probs),
        *divisors("bands_per_batch"),
        *integers("k", "value_depth", "passes"),
    )
    box = (config.box_columns, config.columns)
    maps = (
        tensor_map("key", size, ("k", "n"), "row", box),
        tensor_map("value", size, ("value_depth", "n"), "row", box),
        *(each for staging in config.stagings.values() for each in staging.maps),
    )
    launch = Launch("softmax_attention", "batch * bands_per_batch", str(32 * config.warps), shared)
    return Plan(tuple(definitions.items()), tuple(conditions), fields, (launch,), () if config.portable else maps)
