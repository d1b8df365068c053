"""Reads, checks and writes kernel lists. docs/shipping.md describes them."""

import json
import re
import tomllib
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from filelock import FileLock

from softfuse.attend.choose import DEPTHS
from softfuse.matmul.choose import STRATEGIES
from softfuse.problem import ARCHITECTURES, INPUTS, ROW_OPS, SIZE_LIMIT
from softfuse.program import Program
from softfuse.ship.call import BROADCASTS, DTYPES, Call

MOST_KERNELS = 2000

SIZES = ("batch", "heads", "key_heads", "m", "n", "k", "value_depth")
RANGES = ("batch", "m", "n", "k")
CHOICES: dict[str, tuple[Any, ...]] = {
    "op": tuple(INPUTS),
    **dict.fromkeys(("dtype", "out_dtype", "bias_dtype"), tuple(DTYPES)),
    "a_contiguous": ("k", "m"),
    "b_contiguous": ("k", "n"),
    **dict.fromkeys(("bias", "mask"), ("none", *BROADCASTS)),
    **dict.fromkeys(("lengths", "causal", "sink", "log", "return_lse", "return_probs", "tf32"), (False, True)),
    "strategy": STRATEGIES,
    "architectures": tuple(ARCHITECTURES),
}
_GEMM_ONLY, _ATTENTION_ONLY = ("a_contiguous", "b_contiguous", "strategy"), ("value_depth", "return_probs")
_UNUSED = {
    "matmul_softmax": _ATTENTION_ONLY,
    "softmax": (*_GEMM_ONLY, *_ATTENTION_ONLY, "k", "tf32"),
    "softmax_backward": (*_GEMM_ONLY, *_ATTENTION_ONLY, "k", "tf32", "bias", "mask", "score_mod"),
    "attention": (*_GEMM_ONLY, "out_dtype", "log"),
}
_TENSORS = (*(name for names in INPUTS.values() for name in names), "bias", "mask", "out", "probs")


class ListError(ValueError):
    pass


@dataclass(frozen=True)
class Entry:
    """One combination of a [[kernel]] table's alternatives. `call` has the greatest size of each range."""

    call: Call
    least: dict[str, int]
    architecture: str


def read(path: Path) -> tuple[str, list[Entry]]:
    """The bundle's name, and its entries."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        _check_keys(table, ("name", "architectures", "kernel"))
        tables = table.get("kernel")
        if not (isinstance(tables, list) and tables and all(isinstance(each, dict) for each in tables)):
            raise ListError("it needs at least one [[kernel]] table")
        shared = {"architectures": table.get("architectures", "sm_90a")}
        entries: list[Entry] = []
        for number, kernel in enumerate(tables, 1):
            try:
                entries += expand(shared | kernel, MOST_KERNELS - len(entries))
            except ValueError as error:
                raise ListError(f"[[kernel]] number {number}: {error}") from None
        return checked_name(table.get("name", "kernels")), entries
    except UnicodeDecodeError:
        raise ListError(f"{path} is not UTF-8 text. Save it in that encoding") from None
    except tomllib.TOMLDecodeError as error:
        line = error.doc.split("\n")[error.lineno - 1][:200]
        raise ListError(f"{path} is not valid TOML: {error}, in {line!r}") from None
    except ListError as error:
        raise ListError(f"{path}: {error}") from None


def checked_name(name: Any) -> str:
    """It becomes part of file names and of C identifiers."""
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name) and len(name) <= 40):
        raise ListError(f"name must be up to 40 lower-case letters, digits and inner underscores, not {name!r}")
    if name == "softfuse":
        raise ListError("name must not be 'softfuse', whose header the library includes")
    return name


def expand(table: dict[str, Any], room: int = MOST_KERNELS) -> list[Entry]:
    """Every combination of the table's alternatives."""
    _check_keys(table, (*(each.name for each in fields(Call)), "architectures"))
    options = {key: value if isinstance(value, list) else [value] for key, value in table.items()}
    if prod(map(len, options.values())) > room:
        raise ListError(f"the list's alternatives give more than {MOST_KERNELS} kernels. Split it in several")
    checked = {key: [_checked(key, value) for value in values or [[]]] for key, values in options.items()}
    return [_entry(dict(zip(checked, values, strict=True))) for values in product(*checked.values())]


def _check_keys(table: dict[str, Any], allowed: tuple[str, ...]) -> None:
    for key in table:
        if key not in allowed:
            guess = "".join(f" Did you mean {near!r}?" for near in get_close_matches(key.lower(), allowed, 1))
            raise ListError(f"{key!r} is not a key.{guess} The keys are {', '.join(allowed)}")


def _checked(key: str, value: Any) -> Any:
    if key in CHOICES:
        if not any(value == choice and type(value) is type(choice) for choice in CHOICES[key]):
            raise ListError(f"{key} must be one of {', '.join(map(json.dumps, CHOICES[key]))}, not {value!r}")
    elif key in SIZES:
        is_range = key in RANGES and isinstance(value, dict) and set(value) == {"min", "max"}
        least, most = (value["min"], value["max"]) if is_range else (value, value)
        if not (type(least) is type(most) is int and 0 < least <= most < SIZE_LIMIT):
            other = ", or a range such as { min = 1, max = 512 }" * (key in RANGES)
            raise ListError(f"{key} must be a whole number from 1 to 2**31 - 1{other}, not {value!r}")
        return least, most
    elif key == "score_mod":
        return value if isinstance(value, Program) else Program.from_data(value)
    elif not (isinstance(value, dict) and all(name in _TENSORS and _is_layout(own) for name, own in value.items())):
        raise ListError(f"layouts must give five strides and an offset below 16 for some of {', '.join(_TENSORS)}")
    return value


def _is_layout(numbers: Any) -> bool:
    whole = isinstance(numbers, list) and len(numbers) == 6 and all(type(n) is int and n >= 0 for n in numbers)
    return whole and numbers[-1] < 16


def _entry(values: dict[str, Any]) -> Entry:
    for key in ("op", "m", "n", *["k"] * (values.get("op") not in ROW_OPS)):
        if key not in values:
            raise ListError(f"{key} is missing")
    if unused := [key for key in _UNUSED[values["op"]] if key in values]:
        raise ListError(f"{values['op']} has no {unused[0]}. Remove that key")
    architecture = values.pop("architectures")
    call = Call(**{key: value[1] if key in SIZES else value for key, value in values.items()})
    needs = {
        "key_heads must divide heads": call.heads % (call.key_heads or 1) == 0,
        "bias_dtype must be dtype or float32": call.bias_dtype in ("", call.dtype, "float32"),
        "batch * heads * m must be below 2**31": call.rows < SIZE_LIMIT,
        f"k and value_depth must be at most {DEPTHS[-1]}": call.op != "attention"
        or max(call.k, call.value_depth) <= DEPTHS[-1],
    }
    if unmet := [need for need, met in needs.items() if not met]:
        raise ListError(unmet[0])
    return Entry(call, {key: values[key][0] for key in RANGES if key in values}, architecture)


def entry_text(call: Call, architecture: str) -> str:
    """A [[kernel]] table for the call."""
    default = replace(Call(""), dtype="")
    values = {each.name: getattr(call, each.name) for each in fields(call)}
    changed = {key: value for key, value in values.items() if value != getattr(default, key)}
    lines = [f"{key} = {_toml(value)}" for key, value in (changed | {"architectures": architecture}).items()]
    return "\n".join(["[[kernel]]", *lines, ""])


def _toml(value: Any) -> str:
    if isinstance(value, Program):
        return _toml(value.to_data())
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(each)}" for key, each in value.items()) + " }"
    return json.dumps(value)


def record(path: Path, call: Call, architecture: str) -> None:
    """Adds the call to the end of a list, unless it is there."""
    text = entry_text(call, architecture)
    with FileLock(f"{path}.lock"), path.open("a+", encoding="utf-8") as file:
        file.seek(0)
        if f"{text}\n" not in f"{file.read()}\n":
            file.write(f"\n{text}")
