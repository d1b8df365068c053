"""The config and the plan of the `direct` strategy, which has no pipeline to configure. See direct.cuh."""

from dataclasses import dataclass
from functools import cache
from typing import ClassVar

from softfuse.expr import Expr, Values, evaluate
from softfuse.plan import NO_ROW_ARGUMENTS, Condition, Launch, Plan, aligned, common_fields, divisors, integers
from softfuse.problem import STATS_BYTES, Spec, size_of
from softfuse.staging import STRIP_ROWS

_WARP_COLUMNS, _MOST_WARPS = 32, 16
DIRECT_COLUMNS = _WARP_COLUMNS * _MOST_WARPS


@dataclass(frozen=True)
class DirectConfig:
    spec: Spec
    whole_operands: bool  # a and b are aligned vectors of 8 along K
    whole: bool  # out is aligned vectors of 8 along N
    per_row: bool  # lengths, causal, sink and the logsumexp are honoured

    strategy: ClassVar = "direct"
    template: ClassVar = "direct"
    most_threads: ClassVar = 32 * _MOST_WARPS

    @property
    def summary(self) -> str:
        access = {True: "vectors", False: "elements"}
        tile = f"warps of {STRIP_ROWS}x{_WARP_COLUMNS} tiles"
        return f"{tile}, operands as {access[self.whole_operands]}, out as {access[self.whole]}"


def direct_config(spec: Spec, values: Values) -> DirectConfig:
    whole_operands, whole = (bool(evaluate(test, values)) for test in _whole_vectors(spec))
    return DirectConfig(spec, whole_operands, whole, per_row=not evaluate(NO_ROW_ARGUMENTS.test, values))


def _whole_vectors(spec: Spec) -> tuple[Expr, Expr]:
    def whole(tensor: str, size: int, length: str) -> Expr:
        return f"{tensor}.column == {size} and {aligned(tensor, ['row'])} and {length} % 8 == 0"

    operands = " and ".join(whole(tensor, size_of(spec.dtype), "k") for tensor in "ab")
    return operands, whole("out", size_of(spec.out_dtype), "n")


@cache
def direct_plan(config: DirectConfig) -> Plan:
    definitions = {
        "tiles": f"ceil_div(n, {_WARP_COLUMNS})",
        "strips_per_batch": f"ceil_div(m, {STRIP_ROWS})",
        "strips": "batch * strips_per_batch",
        # Strips share a block only once every SM has several.
        "block_strips": "max(1, min(4 // tiles, strips // (4 * sms)))",
        "all_vectors": str(int(config.whole_operands and config.whole)),
        "warps": "block_strips * tiles",
    }
    operands, out = _whole_vectors(config.spec)
    conditions = {
        Condition(f"{size_of(config.spec.dtype)} == 2", "16-bit operands"): size_of(config.spec.dtype) != 2,
        Condition(f"n <= {DIRECT_COLUMNS}", f"N <= {DIRECT_COLUMNS}"): True,
        Condition(operands, "a and b in whole vectors along K"): config.whole_operands,
        Condition(out, "rows of out in whole vectors"): config.whole,
        NO_ROW_ARGUMENTS: not config.per_row,
    }
    fields = (
        *common_fields(config.spec, "a", "b"),
        *divisors("tiles", "strips_per_batch"),
        *integers("k", "strips", "block_strips"),
    )
    board = f"warps * {STRIP_ROWS * STATS_BYTES}"
    launch = Launch("matmul_softmax_direct", "ceil_div(strips, block_strips)", "32 * warps", board)
    return Plan(tuple(definitions.items()), tuple(filter(conditions.get, conditions)), fields, (launch,))
