"""Where the operations meet the shared machinery: each has its own kind of config, rules and plan."""

from cutlass_library import DataTypeNames

from softfuse.attend import choose as attention_rules
from softfuse.attend.config import AttentionConfig
from softfuse.attend.plan import attention_plan
from softfuse.expr import Expr, evaluate
from softfuse.kernel import Kernel
from softfuse.matmul import choose as matmul_rules
from softfuse.matmul.config import TileConfig
from softfuse.matmul.direct import DirectConfig, direct_plan
from softfuse.matmul.plan import tile_plan
from softfuse.plan import Plan
from softfuse.problem import ROW_OPS, Device, Problem, size_of
from softfuse.rows import choose as row_rules
from softfuse.rows.config import RowConfig
from softfuse.rows.plan import row_plan
from softfuse.staging import operand_condition

# How a Spec is computed: all that shapes one kernel's source.
Config = TileConfig | DirectConfig | RowConfig | AttentionConfig


def choose(problem: Problem, device: Device, strategy: str = "auto") -> tuple[Config, str]:
    """The config for a problem, and the reason for it."""
    if device.capability < 80:
        raise ValueError(
            f"softfuse needs an Ampere GPU or newer (compute capability 8.0), "
            f"but the tensors are on {device.name}, which has {device.capability / 10}"
        )
    if problem.spec.op in ROW_OPS:
        return row_rules.choose(problem, device)
    if problem.spec.op == "attention":
        return attention_rules.choose(problem, device)
    return matmul_rules.choose(problem, device, strategy)


def reads_in_place(operand: str, problem: Problem, device: Device, strategy: str) -> bool:
    """If not, the operand must first be copied to aligned scratch."""
    if problem.spec.op == "attention":
        readable = operand_condition(operand, True, size_of(problem.spec.dtype))
        return bool(evaluate(readable.test, problem.values(device)))
    return matmul_rules.reads_in_place(operand, problem, device, strategy)


def describe(config: Config) -> str:
    spec = config.spec
    words = [spec.op, f"{DataTypeNames[spec.dtype]} -> {DataTypeNames[spec.out_dtype]}", *["log"] * spec.log]
    words += ["in TF32"] * spec.tf32 + ["with a score_mod"] * bool(spec.score_mod)
    return f"{' '.join(words)}, {config.strategy}: {config.summary}"


def kernel_of(config: Config, architecture: str, chosen_for: Expr = "1", cubin: bytes = b"") -> Kernel:
    return Kernel(config.spec, architecture, config.strategy, describe(config), plan_of(config), chosen_for, cubin)


def plan_of(config: Config) -> Plan:
    match config:
        case TileConfig():
            return tile_plan(config)
        case DirectConfig():
            return direct_plan(config)
        case RowConfig():
            return row_plan(config)
        case AttentionConfig():
            return attention_plan(config)
