"""A Plan says how to launch a kernel, as plain data: integer expressions of a Problem's values."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from softfuse.expr import Expr, Values, evaluate, round_up
from softfuse.problem import LOGIT_TENSORS, POSITION_VIEWS, VIEW_MEMBERS, Spec
from softfuse.program import capture_members

TENSOR_MAP_BYTES, TENSOR_MAP_ALIGNMENT = 128, 64

# The `struct` format of each C++ type that a field may have. See view.cuh.
FIELD_FORMATS = {
    "View": "Qqqqqqqq",
    "void*": "Q",
    "float": "f",
    "Divisor": "iIi",
    "int": "i",
    "long long": "q",
    "bool": "?",
    "mod::Capture": "Qqqqqiiii",
}


@dataclass(frozen=True)
class Condition:
    test: Expr
    need: str


NO_ROW_ARGUMENTS = Condition(
    "causal + lengths.present + sink.present + lse.present == 0", "no lengths, causal, sink or logsumexp"
)


@dataclass(frozen=True)
class Field:
    """A field of the argument struct, with an expression for each of its members."""

    type: str
    name: str
    members: tuple[Expr, ...]


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor. Axes go innermost first, and the first has no stride."""

    tensor: str
    element_bytes: int
    sizes: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    box: tuple[int, ...]


@dataclass(frozen=True)
class Launch:
    entry: str
    blocks: Expr
    threads: Expr
    shared_bytes: Expr = "0"
    cluster: Expr = "1"
    cooperative: bool = False


@dataclass(frozen=True)
class Plan:
    """Every launch takes the same argument struct: the tensor maps, then the fields."""

    definitions: tuple[tuple[str, Expr], ...]
    conditions: tuple[Condition, ...]
    fields: tuple[Field, ...]
    launches: tuple[Launch, ...]
    maps: tuple[TensorMap, ...] = ()
    workspace_bytes: Expr = "0"

    def resolve(self, values: Values) -> dict[str, int]:
        """The values, with the plan's definitions added."""
        return define(self.definitions, values)

    def unmet(self, resolved: Values) -> list[str]:
        return [condition.need for condition in self.conditions if not evaluate(condition.test, resolved)]

    @cached_property
    def slots(self) -> list[tuple[int, struct.Struct, Expr]]:
        """The offset, format and expression of each member of each field."""
        slots, offset = [], TENSOR_MAP_BYTES * len(self.maps)
        for field in self.fields:
            for code, member in zip(FIELD_FORMATS[field.type], field.members, strict=True):
                slot = struct.Struct(code)
                offset = round_up(offset, slot.size)
                slots.append((offset, slot, member))
                offset += slot.size
        return slots

    @property
    def argument_bytes(self) -> int:
        offset, last, _ = self.slots[-1]
        return round_up(offset + last.size, TENSOR_MAP_ALIGNMENT if self.maps else 8)

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        """Undoes dataclasses.asdict and a trip through JSON."""
        members = _frozen(data)
        for key, kind in {"conditions": Condition, "fields": Field, "launches": Launch, "maps": TensorMap}.items():
            members[key] = tuple(kind(**record) for record in members[key])
        return cls(**members)


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _frozen(each) for key, each in value.items()}
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def define(definitions: Iterable[tuple[str, Expr]], values: Values) -> dict[str, int]:
    resolved = dict(values)
    for name, expression in definitions:
        resolved[name] = evaluate(expression, resolved)
    return resolved


def integers(*names: str) -> list[Field]:
    return [Field("int", name, (name,)) for name in names]


def divisors(*names: str) -> list[Field]:
    """Rounded up to 32 bits, the reciprocal is exact for every dividend below 2**31."""
    shifts = {name: f"31 + ceil_log2({name})" for name in names}
    return [Field("Divisor", name, (name, f"ceil_div(1 << {shift}, {name})", shift)) for name, shift in shifts.items()]


def common_fields(spec: Spec, *inputs: str) -> list[Field]:
    """The fields that view.cuh, logits.cuh and a score_mod read."""
    views, own = (*inputs, *LOGIT_TENSORS), []
    if program := spec.score_mod:
        views += POSITION_VIEWS
        own += [Field("mod::Capture", name, capture_members(name)) for name in program.capture_names]
        own += [Field(kind, name, (name,)) for name, kind in program.numbers.items()]
    return [
        *(Field("View", name, tuple(f"{name}.{member}" for member in VIEW_MEMBERS)) for name in views),
        *own,
        Field("void*", "workspace", ("workspace.address",)),
        *(Field("float", name, (name,)) for name in ("scale", "bias_scale")),
        *integers("batch", "m", "n", "causal"),
        *divisors("batch1", "batch2"),
    ]


def aligned(tensor: str, strides: Iterable[str], to: int = 16) -> Expr:
    """Whether the tensor's address, its batch strides and the named ones are multiples of `to` bytes."""
    members = ("address", "batch0", "batch1", "batch2", *strides)
    return f"({' | '.join(f'{tensor}.{member}' for member in members)}) % {to} == 0"
