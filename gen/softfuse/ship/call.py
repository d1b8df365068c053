"""A call described without tensors, as a kernel list or the command line gives it."""

from dataclasses import dataclass, field, replace
from math import prod
from typing import Self

from cutlass_library import DataType

from softfuse.expr import round_up
from softfuse.operations import reads_in_place
from softfuse.problem import ALONG_N, CAUSAL_CODES, INPUTS, ROW_OPS, Device, Problem, Spec, View, size_of, width
from softfuse.program import Program

DTYPES = {"float16": DataType.f16, "bfloat16": DataType.bf16, "float32": DataType.f32}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
# The axes that a bias or a mask has, of batch, key heads, their query heads, rows and columns.
BROADCASTS = {"full": (0, 1, 2, 3, 4), "shared": (1, 2, 3, 4), "matrix": (3, 4), "keys": (0, 4), "column": (4,)}


@dataclass(frozen=True)
class Call:
    """docs/shipping.md describes the fields. A size of 0 and an empty dtype take their defaults."""

    op: str
    dtype: str = "float16"
    out_dtype: str = ""
    batch: int = 1
    heads: int = 1
    key_heads: int = 0
    m: int = 0
    n: int = 0
    k: int = 0
    value_depth: int = 0
    a_contiguous: str = "k"
    b_contiguous: str = "k"
    bias: str = "none"
    bias_dtype: str = ""
    mask: str = "none"
    lengths: bool = False
    causal: bool = False
    sink: bool = False
    log: bool = False
    return_lse: bool = False
    return_probs: bool = False
    tf32: bool = False
    strategy: str = "auto"
    score_mod: Program | None = None
    layouts: dict[str, list[int]] = field(default_factory=dict)  # five strides, then an offset, in bytes

    @property
    def spec(self) -> Spec:
        dtype, out_dtype = DTYPES[self.dtype], DTYPES[self.out_dtype or self.dtype]
        bias_dtype = None if self.bias == "none" else DTYPES[self.bias_dtype or self.dtype]
        tf32 = self.tf32 and dtype == DataType.f32
        return Spec(
            self.op,
            dtype,
            out_dtype,
            bias_dtype,
            self.mask != "none",
            self.log,
            self.return_probs,
            tf32,
            self.score_mod,
        )

    def problem(self, device: Device) -> Problem:
        """With operands padded where the PyTorch API would copy them."""
        plain = self._problem(())
        operands = () if self.op in ROW_OPS else INPUTS[self.op]
        padded = tuple(name for name in operands if not reads_in_place(name, plain, device, self.strategy))
        return self._problem(padded)

    def _problem(self, padded: tuple[str, ...]) -> Problem:
        spec, key_heads = self.spec, self.key_heads or self.heads
        batch = self.batch, key_heads, self.heads // key_heads
        value_depth = (self.value_depth or self.k) if self.op == "attention" else 0

        def view(name: str, dtype: DataType, axes: tuple[int, ...] = BROADCASTS["full"]) -> View:
            if name in self.layouts and name not in padded:
                *batch_strides, row, column, offset = self.layouts[name]
                return View(dtype, tuple(batch_strides), row, column, offset)
            sizes = [*batch, self.n if name in ALONG_N else self.m, width(name, self.n, self.k, value_depth)]
            if {"a": self.a_contiguous, "b": self.b_contiguous}.get(name, "k") != "k":
                axes = (0, 1, 2, 4, 3)
            strides, step = [0] * 5, size_of(dtype)
            for axis in reversed(axes):
                strides[axis] = step if sizes[axis] > 1 or axis == 4 else 0
                step = round_up(step * sizes[axis], 16 if name in padded else 1)
            return View(dtype, tuple(strides[:3]), *strides[3:])

        views = {name: view(name, spec.dtype) for name in INPUTS[self.op]}
        views |= {name: view(name, spec.dtype, (0, 1, 3, 4)) for name in ("key", "value") if name in views}
        views |= {name: view(name, spec.out_dtype) for name in ("out", *["probs"] * spec.probs)}
        if spec.bias_dtype:
            views["bias"] = view("bias", spec.bias_dtype, BROADCASTS[self.bias])
        if spec.masked:
            views["mask"] = view("mask", DataType.u8, BROADCASTS[self.mask])
        # Only their presence counts.
        for name, wanted in {"lengths": self.lengths, "sink": self.sink, "lse": self.return_lse}.items():
            views |= {name: View(DataType.f32, (0, 0, 0), 0, 0)} if wanted else {}
        return Problem(spec, batch, self.m, self.n, self.k, views, CAUSAL_CODES[self.causal], value_depth)

    @classmethod
    def of(cls, problem: Problem, strategy: str) -> Self:
        """Gives a layout only for a tensor that the other fields do not describe."""
        spec, views = problem.spec, problem.views
        order = sorted(range(3), key=lambda axis: problem.batch[axis] == 1)
        batch, key_heads, group = (problem.batch[axis] for axis in order)
        dtype, out_dtype, bias_dtype = (DTYPE_NAMES.get(d, "") for d in (spec.dtype, spec.out_dtype, spec.bias_dtype))
        call = cls(
            op=spec.op,
            dtype=dtype,
            out_dtype="" if out_dtype == dtype else out_dtype,
            batch=batch,
            heads=key_heads * group,
            key_heads=key_heads if group > 1 else 0,
            m=problem.m,
            n=problem.n,
            k=problem.k,
            value_depth=0 if problem.value_depth == problem.k else problem.value_depth,
            bias="full" if bias_dtype else "none",
            bias_dtype="" if bias_dtype == dtype else bias_dtype,
            mask="full" if spec.masked else "none",
            lengths="lengths" in views,
            causal=bool(problem.causal),
            sink="sink" in views,
            log=spec.log,
            return_lse="lse" in views,
            return_probs=spec.probs,
            tf32=spec.tf32,
            strategy=strategy,
            score_mod=spec.score_mod,
        )
        layouts = {}
        for name, assumed in call._problem(()).views.items():
            actual = replace(views[name], batch=tuple(views[name].batch[axis] for axis in order))
            if actual != assumed and name not in ("lengths", "sink", "lse"):
                layouts[name] = [*actual.batch, actual.row, actual.column, actual.address]
        return replace(call, layouts=layouts)

    @property
    def rows(self) -> int:
        return prod((self.batch, self.heads, self.m))
