"""Where the operations meet the shared machinery: each has its own kind of config, rules and plan."""

from softfuse.matmul import choose as matmul_rules
from softfuse.matmul.config import TileConfig
from softfuse.matmul.direct import DirectConfig, direct_plan
from softfuse.matmul.plan import tile_plan
from softfuse.plan import Plan
from softfuse.problem import Device, Problem
from softfuse.rows import choose as row_rules
from softfuse.rows.config import RowConfig
from softfuse.rows.plan import row_plan

# How a Spec is computed: all that shapes one kernel's source.
Config = TileConfig | DirectConfig | RowConfig


def choose(problem: Problem, device: Device, strategy: str = "auto") -> tuple[Config, str]:
    """The config for a problem, and the reason for it."""
    if problem.spec.op == "softmax":
        return row_rules.choose(problem, device)
    return matmul_rules.choose(problem, device, strategy)


def plan_of(config: Config) -> Plan:
    if isinstance(config, RowConfig):
        return row_plan(config)
    return direct_plan(config) if isinstance(config, DirectConfig) else tile_plan(config)
