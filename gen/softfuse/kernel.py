"""A Kernel is all that a launch needs: what it computes, its plan and its code."""

import os
from dataclasses import dataclass

from softfuse.expr import Expr, Values, evaluate
from softfuse.plan import Plan
from softfuse.problem import Spec


class MissingKernel(RuntimeError):
    pass


@dataclass(frozen=True, eq=False)
class Kernel:
    spec: Spec
    architecture: str
    strategy: str
    description: str
    plan: Plan
    chosen_for: Expr = "1"  # the sizes for which it is a good choice. The plan says which it can serve
    cubin: bytes = b""

    def serves(self, values: Values) -> bool:
        return not self.plan.unmet(self.plan.resolve(values))

    def suits(self, values: Values) -> bool:
        return bool(evaluate(self.chosen_for, values)) and self.serves(values)


def may_compile() -> bool:
    return os.environ.get("SOFTFUSE_JIT") != "0"
