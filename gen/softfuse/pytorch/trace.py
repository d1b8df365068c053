"""Traces a score_mod into a Program."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, NoReturn

import torch
from torch import Tensor, fx

from softfuse.program import (
    ARGUMENTS,
    BITWISE,
    BOOL,
    CAPTURE_AXES,
    COMPARISONS,
    FLOAT,
    FLOAT_FUNCTIONS,
    INT,
    LONG,
    MOST_CAPTURES,
    MOST_STEPS,
    TYPES,
    UNARY,
    Program,
    Step,
)
from softfuse.pytorch.dtypes import DATA_TYPES, STEP_DTYPES

# The least and the greatest type that each step computes in.
_RANGES = {
    **dict.fromkeys(("add", "mul", "minimum", "maximum", *COMPARISONS), (BOOL, FLOAT)),
    **dict.fromkeys(("sub", "neg", "abs"), (INT, FLOAT)),
    **dict.fromkeys(("floor_divide", "remainder"), (INT, LONG)),
    **dict.fromkeys((*BITWISE, "bitwise_not"), (BOOL, LONG)),
    **dict.fromkeys((*FLOAT_FUNCTIONS, "div", "pow"), (FLOAT, FLOAT)),
}
_SYNONYMS = {
    "truediv": "div",
    "true_divide": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "min": "minimum",
    "max": "maximum",
    "invert": "bitwise_not",
    "clip": "clamp",
    "type": "to",
    "type_as": "to",
    **{name.removeprefix("bitwise_"): name for name in BITWISE},
}
_CASTS = {name: getattr(torch, name) for name in ("bool", "int", "long", "half", "bfloat16", "float", "double")}
_SUPPORTED = (
    "Write it with arithmetic, comparisons, & | ^ ~, where, abs, minimum, maximum, clamp, tanh, exp, log, sqrt, "
    "sigmoid, floor, casts, and indexing of tensors"
)


@dataclass(frozen=True, eq=False)
class Form:
    """What calls with other values share. There is one object for equal forms, so it is quick to look up."""

    program: Program
    needs_square: str  # the ready-made function, if any, that has no row_offset
    text: str  # the program as JSON, for an operator's argument


@dataclass(frozen=True)
class Traced:
    """A score_mod with the numbers and tensors that it had when it was traced."""

    function: Callable[..., Any]
    form: Form
    numbers: tuple[float, ...]
    captures: tuple[Tensor, ...]

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


def trace(score_mod: Callable[..., Any]) -> Traced:
    """Traces a score_mod once, for a hot loop. Changes inside its tensors still count, but new numbers do not."""
    if isinstance(score_mod, Traced):
        return score_mod
    if not callable(score_mod):
        raise TypeError(f"score_mod must be a function of ({', '.join(ARGUMENTS)}), not {score_mod!r}")
    tracer = Tracer()
    arguments = (Value(Step(name, FLOAT if name == "score" else INT), tracer) for name in ARGUMENTS)
    try:
        result = score_mod(*arguments)
    except (TypeError, IndexError) as error:
        raise TypeError(f"score_mod could not be traced as f({', '.join(ARGUMENTS)}): {error}. {_SUPPORTED}") from error
    last = tracer.operand(result, FLOAT)
    if last != len(tracer.steps) - 1:
        tracer.steps.append(Step("cast", FLOAT, (last,)))
    form = _form(tuple(tracer.steps), tuple(tensor.dtype for tensor in tracer.captures), tracer.needs_square)
    return Traced(score_mod, form, tuple(tracer.numbers), tuple(tracer.captures))


@lru_cache(4096)
def _form(steps: tuple[Step, ...], dtypes: tuple[torch.dtype, ...], needs_square: str) -> Form:
    return form_of(Program(steps, tuple(DATA_TYPES[dtype] for dtype in dtypes)), needs_square)


@lru_cache(4096)
def form_of(program: Program, needs_square: str = "") -> Form:
    return Form(program, needs_square, json.dumps(program.to_data()))


def _refuse(what: str, instead: str = _SUPPORTED) -> NoReturn:
    raise ValueError(f"score_mod cannot use {what}. {instead}")


class Value(fx.Proxy):
    """Its step joins the program when it is first used, so unused arguments leave no trace."""

    def __init__(self, step: Step, tracer: "Tracer") -> None:
        self.__dict__.update(step=step, tracer=tracer, place=None)

    @property
    def dtype(self) -> torch.dtype:
        return STEP_DTYPES[self.step.type]  # type: ignore[index]

    def __repr__(self) -> str:
        return "a traced value"

    def __bool__(self) -> NoReturn:
        _refuse(
            "`if`, `and`, `or`, `not`, min() or max() on a traced value",
            "Write torch.where, & | ~, torch.minimum or torch.maximum",
        )

    def __float__(self) -> NoReturn:
        _refuse("float(), int() or the math module on a traced value", "Write x.float(), x.int() or torch's function")

    __int__ = __float__


@dataclass(frozen=True)
class _Indexed:
    """A tensor with some of its indices, as `table[head]` is in `table[head][row]`."""

    tracer: "Tracer"
    tensor: Tensor
    indices: tuple[Any, ...]

    def __getitem__(self, more: Any) -> Any:
        return self.tracer.read(self.tensor, self.indices + (more if isinstance(more, tuple) else (more,)))


_UNUSED_GRAPH = fx.Graph()


class Tracer(fx.proxy.GraphAppendingTracer):
    """Records steps in the place of graph nodes, which are slow to make."""

    def __init__(self) -> None:
        super().__init__(_UNUSED_GRAPH)
        self.steps: list[Step] = []
        self.numbers: list[float] = []
        self.captures: list[Tensor] = []
        self.needs_square = ""

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any) -> Any:
        spelling = target if isinstance(target, str) else target.__name__
        name = spelling.strip("_") if spelling.startswith("__") or spelling in ("and_", "or_") else spelling
        if spelling.startswith("__r") and _SYNONYMS.get(name[1:], name[1:]) in _RANGES:
            name, args = name[1:], args[::-1]
        name = _SYNONYMS.get(name, name)
        match name, args, kwargs:
            case "getitem", (Tensor() as tensor, index), _:
                return _Indexed(self, tensor, ())[index]
            case "where", (condition, a, b), {} if not kwargs:
                return self._where(*((a, condition, b) if kind == "call_method" else args))
            case "masked_fill", (a, condition, b), {} if not kwargs:
                return self._where(condition, b, a)
            case "clamp", (a, *bounds), _ if len(bounds) <= 2 and set(kwargs) <= {"min", "max"}:
                limits = dict(zip(("min", "max"), bounds, strict=False)) | kwargs
                for bound, op in (("min", "maximum"), ("max", "minimum")):
                    a = a if limits.get(bound) is None else self._apply(op, a, limits[bound])
                return a
            case "to", (a, *wanted), _ if len(wanted := [*wanted, *kwargs.values()]) == 1:
                return self._cast(a, getattr(wanted[0], "dtype", wanted[0]))
            case _, (a,), _ if name in _CASTS:
                return self._cast(a, _CASTS[name])
            case "div", (_, _), {"rounding_mode": "floor"}:
                return self._apply("floor_divide", *args)
            case _ if name.startswith("logical_") and not kwargs:
                return self._apply(name.replace("logical", "bitwise"), *(self._cast(a, torch.bool) for a in args))
            case _ if name in _RANGES and not kwargs and len(args) == (1 if name in UNARY else 2):
                return self._apply(name, *args)
        _refuse(f"the attribute {args[1]}" if name == "getattr" else f"{name}() with these arguments")

    def _apply(self, op: str, *operands: Any) -> Value:
        if op == "div" and isinstance(operands[1], Real) and operands[1]:
            op, operands = "mul", (operands[0], 1 / float(operands[1]))  # as PyTorch does on a GPU
        elif op == "pow" and isinstance(operands[1], Integral) and operands[1] == 2:
            op, operands = "mul", (operands[0],) * 2
        least, greatest = _RANGES[op]
        common = max(least, *map(self._type, operands), key=TYPES.index)
        if TYPES.index(common) > TYPES.index(greatest):
            _refuse(f"{op} on floats", "Cast them with .int() first, or write torch.floor(x / y)")
        op = "logical_not" if (op, common) == ("bitwise_not", BOOL) else op
        places = tuple(self.operand(operand, common) for operand in operands)
        return Value(Step(op, BOOL if op in COMPARISONS else common, places), self)

    def _where(self, condition: Any, a: Any, b: Any) -> Value:
        if self._type(condition) != BOOL:
            _refuse("where() with a condition that is not boolean", "Write a comparison, such as x != 0")
        common = max(self._type(a), self._type(b), key=TYPES.index)
        places = self.operand(condition, BOOL), self.operand(a, common), self.operand(b, common)
        return Value(Step("where", common, places), self)

    def _cast(self, a: Any, dtype: Any) -> Value:
        if dtype not in _CASTS.values():
            _refuse(f"a cast to {dtype!r}", f"Cast to one of {', '.join(_CASTS)}")
        rounding = {torch.float16: "half", torch.bfloat16: "bfloat16"}.get(dtype)
        place = self.operand(a, FLOAT if rounding else self._type(a))
        return Value(Step(rounding or "cast", _step_type(dtype), (place,)), self)

    def read(self, tensor: Tensor, indices: tuple[Any, ...]) -> Value | _Indexed:
        if tensor.dtype not in DATA_TYPES or not len(indices) <= tensor.dim() <= CAPTURE_AXES:
            _refuse(
                f"{len(indices)} indices into a {tensor.dtype} tensor of shape {list(tensor.shape)}",
                f"Give each of up to {CAPTURE_AXES} axes one index, and use a float, integer or bool dtype",
            )
        if any(isinstance(i, slice) or i is None or i is ... or self._type(i) not in (INT, LONG) for i in indices):
            _refuse("a slice, a float or a bool as an index", "Give each axis one integer")
        if len(indices) < tensor.dim():
            return _Indexed(self, tensor, indices)
        # Each read has a slot of its own, so that the program is the same whether or not two tensors are one.
        places = tuple(self.operand(index, self._type(index)) for index in indices)
        self.captures.append(tensor)
        if len(self.captures) > MOST_CAPTURES:
            _refuse(f"more than {MOST_CAPTURES} reads of tensors", "Combine them beforehand, or pass them as bias")
        return Value(Step("read", _step_type(tensor.dtype), places, len(self.captures) - 1), self)

    def _type(self, operand: Any) -> str:
        match operand:
            case Value() if operand.tracer is self:
                return operand.step.type  # type: ignore[return-value]
            case Tensor() if operand.dim() == 0:
                return _step_type(operand.dtype)
            case Tensor() | _Indexed():
                shape = list((operand if isinstance(operand, Tensor) else operand.tensor).shape)
                _refuse(f"more than one element of a tensor of shape {shape}", "Index every axis, as in slopes[head]")
            case bool():
                return BOOL
            case Integral() if -(2**63) <= int(operand) < 2**63:
                return INT if -(2**31) <= int(operand) < 2**31 else LONG
            case Real():
                return FLOAT
        _refuse(f"a {type(operand).__name__} as a value")

    def operand(self, operand: Any, wanted: str) -> int:
        """The place of the step that gives it in that type."""
        own = self._type(operand)
        if isinstance(operand, Tensor):
            operand = self.read(operand, ())
        if not isinstance(operand, Value):
            self.numbers.append(_as_float32(operand) if wanted == FLOAT else int(operand))
            return self._append(Step("number", wanted, slot=len(self.numbers) - 1))
        fields = operand.__dict__
        if fields["place"] is None:
            fields["place"] = self._append(fields["step"])
        return int(fields["place"]) if own == wanted else self._append(Step("cast", wanted, (fields["place"],)))

    def _append(self, step: Step) -> int:
        if len(self.steps) == MOST_STEPS:
            _refuse(f"more than {MOST_STEPS} steps", "Work part of it out beforehand, as a tensor")
        self.steps.append(step)
        return len(self.steps) - 1


def _step_type(dtype: torch.dtype) -> str:
    return FLOAT if dtype.is_floating_point else {torch.bool: BOOL, torch.int64: LONG}.get(dtype, INT)


def _as_float32(number: Any) -> float:
    return math.inf * (1 if number > 0 else -1) if abs(number) >= 2.0**128 - 2.0**103 else float(number)
