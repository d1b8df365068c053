"""Renders the templates."""

from functools import cache
from typing import Any

import jinja2
from cutlass_library import DataType, DataTypeNames, DataTypeTag

from softfuse.expr import to_cpp
from softfuse.matmul.mainloop import emit_mainloop, math_instruction
from softfuse.operations import Config, describe, plan_of
from softfuse.plan import FIELD_FORMATS, Plan
from softfuse.ship.call import DTYPE_NAMES

_FORMAT_TYPES = {"Q": "Int", "q": "Int", "i": "int", "I": "unsigned", "f": "float", "?": "bool"}
# Row kernels include no header that names int8_t and its kin.
_PLAIN_INTEGERS = {
    DataType.u8: "unsigned char",
    DataType.s8: "signed char",
    DataType.s16: "short",
    DataType.s32: "int",
    DataType.s64: "long long",
}


def render(config: Config) -> str:
    context = {"config": config, "spec": config.spec, "plan": plan_of(config), "description": describe(config)}
    return render_file(f"{config.template}.cu.jinja", **context)


def render_file(template: str, /, **context: Any) -> str:
    return _environment().get_template(template).render(context)


def _cpp(expression: str, plan: Plan) -> str:
    """In a launcher, the plan's own names are local, and the others are members of `v`."""
    own = {
        *dict(plan.definitions),
        *(field.name for field in plan.fields if field.name.startswith(("capture", "number"))),
    }
    return to_cpp(expression, lambda name: name if name.partition(".")[0] in own else f"v.{name}")


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("softfuse.templates", ""),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["cpp_type"] = DataTypeTag.__getitem__
    environment.filters["element_type"] = (DataTypeTag | _PLAIN_INTEGERS).__getitem__
    environment.filters["c_dtype"] = lambda dtype: f"SOFTFUSE_{DTYPE_NAMES[dtype].upper()}"
    environment.filters["member_types"] = lambda kind: ", ".join(_FORMAT_TYPES[code] for code in FIELD_FORMATS[kind])
    environment.filters["cpp"] = _cpp
    environment.filters["camel"] = lambda name: name.title().replace("_", "")
    environment.filters["shape"] = lambda math: "x".join(map(str, math.instruction_shape))
    environment.filters["mma_types"] = lambda math: f"F32{DataTypeNames[math.element_a].upper() * 2}"
    environment.globals.update(emit_mainloop=emit_mainloop, math_instruction=math_instruction)
    return environment
