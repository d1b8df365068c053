"""Renders a config's CUDA source."""

from functools import cache

import jinja2
from cutlass_library import DataType, DataTypeNames, DataTypeTag

from softfuse.matmul.mainloop import emit_mainloop, math_instruction
from softfuse.operations import Config, plan_of

# Row kernels include no header that names int8_t and its kin.
_PLAIN_INTEGERS = {
    DataType.u8: "unsigned char",
    DataType.s8: "signed char",
    DataType.s16: "short",
    DataType.s32: "int",
    DataType.s64: "long long",
}


def describe(config: Config) -> str:
    spec = config.spec
    words = [spec.op, f"{DataTypeNames[spec.dtype]} -> {DataTypeNames[spec.out_dtype]}", *["log"] * spec.log]
    words += ["in TF32"] * spec.tf32 + ["with a score_mod"] * bool(spec.score_mod)
    return f"{' '.join(words)}, {config.strategy}: {config.summary}"


def render(config: Config) -> str:
    template = _environment().get_template(f"{config.template}.cu.jinja")
    return template.render(config=config, spec=config.spec, plan=plan_of(config), description=describe(config))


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
    environment.filters["camel"] = lambda name: name.title().replace("_", "")
    environment.filters["shape"] = lambda math: "x".join(map(str, math.instruction_shape))
    environment.filters["mma_types"] = lambda math: f"F32{DataTypeNames[math.element_a].upper() * 2}"
    environment.globals.update(emit_mainloop=emit_mainloop, math_instruction=math_instruction)
    return environment
