"""A score_mod as data: typed steps, each using the ones before it. It holds none of a user's text or values."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

from cutlass_library import DataType

POSITIONS = ("batch", "head", "row")  # the same along a row
ARGUMENTS = ("score", *POSITIONS, "column")
CAPTURE_AXES = 4

# In order of promotion.
TYPES = BOOL, INT, LONG, FLOAT = "bool", "int", "long long", "float"

FLOAT_FUNCTIONS = ("tanh", "exp", "exp2", "log", "log2", "sqrt", "sigmoid", "floor")
UNARY = ("cast", "half", "bfloat16", "neg", "abs", "logical_not", "bitwise_not", *FLOAT_FUNCTIONS)
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor")
BINARY = ("add", "sub", "mul", "div", "pow", "minimum", "maximum", "floor_divide", "remainder", *COMPARISONS, *BITWISE)
CAPTURE_TYPES = {name: DataType[name] for name in ("f16", "bf16", "f32", "f64", "u8", "s8", "s16", "s32", "s64")}
MOST_STEPS, MOST_CAPTURES = 256, 16


class Step(NamedTuple):
    """`op` is one of ARGUMENTS, "number", "read", or a function of score_mod.cuh.

    A number or a read takes the run-time number or tensor in `slot`.
    """

    op: str
    type: str
    operands: tuple[int, ...] = ()
    slot: int = 0

    def is_valid(self, place: int, captures: int) -> bool:
        counts = {0: (*ARGUMENTS, "number"), 1: UNARY, 2: BINARY, 3: ("where",)}.get(len(self.operands), ())
        reads = self.op == "read" and len(self.operands) <= CAPTURE_AXES and self.slot < captures
        numbers = all(type(number) is int and number >= 0 for number in (self.slot, *self.operands))
        return (
            (reads or self.op in counts) and self.type in TYPES and numbers and max(self.operands, default=-1) < place
        )


@dataclass(frozen=True)
class Program:
    """The last step gives the logit."""

    steps: tuple[Step, ...]
    captures: tuple[DataType, ...]

    def to_data(self) -> dict[str, Any]:
        steps = [[step.op, step.type, list(step.operands), step.slot] for step in self.steps]
        return {"steps": steps, "captures": [dtype.name for dtype in self.captures]}

    @classmethod
    def from_data(cls, data: Any) -> Self:
        """Checks every word, since they go into generated source."""
        try:
            steps = tuple(Step(op, kind, tuple(operands), slot) for op, kind, operands, slot in data["steps"])
            captures = tuple(CAPTURE_TYPES[name] for name in data["captures"])
            valid = all(step.is_valid(place, len(captures)) for place, step in enumerate(steps))
            if valid and steps[-1].type == FLOAT and len(steps) <= MOST_STEPS + 1 and len(captures) <= MOST_CAPTURES:
                return cls(steps, captures)
        except (TypeError, ValueError, LookupError):
            pass
        raise ValueError("score_mod must be a traced function, exactly as SOFTFUSE_RECORD writes it")

    @cached_property
    def capture_names(self) -> tuple[str, ...]:
        return tuple(f"capture{slot}" for slot in range(len(self.captures)))

    @cached_property
    def numbers(self) -> dict[str, str]:
        """Each one's name and type."""
        return {f"number{step.slot}": step.type for step in self.steps if step.op == "number"}

    @cached_property
    def positions(self) -> tuple[str, ...]:
        """Those that it reads."""
        return tuple(name for name in POSITIONS if any(step.op == name for step in self.steps))


def capture_values(name: str, sizes: tuple[int, ...], byte_strides: tuple[int, ...]) -> dict[str, int]:
    padding = (0,) * (CAPTURE_AXES - len(sizes))
    members = zip(capture_members(name), (0, *byte_strides, *padding, *sizes, *padding), strict=True)
    return dict(members)


def capture_members(name: str) -> tuple[str, ...]:
    """See Capture in score_mod.cuh."""
    return (f"{name}.address", *(f"{name}.{kind}{axis}" for kind in ("stride", "size") for axis in range(CAPTURE_AXES)))
