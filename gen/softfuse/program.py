"""A score_mod as data: typed steps, each using the ones before it. It holds none of a user's text or values."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from cutlass_library import DataType

POSITIONS = ("batch", "head", "row")  # the same along a row
ARGUMENTS = ("score", *POSITIONS, "column")
CAPTURE_AXES = 4

# In order of promotion.
TYPES = BOOL, INT, LONG, FLOAT = "bool", "int", "long long", "float"


class Step(NamedTuple):
    """`op` is one of ARGUMENTS, "number", "read", or a function of score_mod.cuh.

    A number or a read takes the run-time number or tensor in `slot`.
    """

    op: str
    type: str
    operands: tuple[int, ...] = ()
    slot: int = 0


@dataclass(frozen=True)
class Program:
    """The last step gives the logit."""

    steps: tuple[Step, ...]
    captures: tuple[DataType, ...]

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
