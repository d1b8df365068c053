"""What a call asks for: a Spec says what is computed, and a Problem adds sizes and strides."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from cutlass_library import DataType, DataTypeSize

from softfuse.expr import round_up
from softfuse.program import POSITIONS, Program

SIZE_LIMIT = 2**31
BATCH_AXES = 3
STATS_BYTES = 8  # a (max, sum)

# In the order of Causal in logits.cuh, and of View::Type in view.cuh.
CAUSAL_CODES = {False: 0, True: 1, "top_left": 1, "bottom_right": 2, "cache_end": 3}
VIEW_TYPES = (DataType.f16, DataType.bf16, DataType.f32, DataType.f64, DataType.s32, DataType.s64, DataType.u8)

INPUTS = {
    "matmul_softmax": ("a", "b"),
    "softmax": ("x",),
    "softmax_backward": ("x", "gradient"),
    "attention": ("query", "key", "value"),
}
ROW_OPS = ("softmax", "softmax_backward")  # those without a product
# The tensors that every operation may have, after its own inputs.
LOGIT_TENSORS = ("bias", "mask", "lengths", "sink", "scale_tensor", "out", "lse")
# A score_mod's positions travel as views without memory, whose addresses are the indices. So axes merge as usual.
POSITION_VIEWS = tuple(f"{name}_index" for name in POSITIONS)
# The operands that have a row for each of the logits' columns.
ALONG_N = ("b", "key", "value")
VIEW_MEMBERS = ("address", "batch0", "batch1", "batch2", "row", "column", "type", "bytes")


def size_of(dtype: DataType) -> int:
    return int(DataTypeSize[dtype]) // 8


def width(tensor: str, n: int, k: int, value_depth: int) -> int:
    """The number of columns in a tensor's View."""
    if tensor in ("a", "b", "query", "key"):
        return k
    return value_depth if value_depth and tensor in ("value", "out") else n


@dataclass(frozen=True)
class Spec:
    """The part of a call that is compiled in. Everything else is a run-time value."""

    op: str
    dtype: DataType
    out_dtype: DataType
    bias_dtype: DataType | None = None
    masked: bool = False
    log: bool = False
    probs: bool = False  # attention also writes its probabilities
    tf32: bool = False  # float32 operands may be rounded to TF32
    score_mod: Program | None = None

    def to_data(self) -> dict[str, Any]:
        dtypes = {key: value.name for key, value in vars(self).items() if isinstance(value, DataType)}
        return vars(self) | dtypes | {"score_mod": self.score_mod and self.score_mod.to_data()}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        members = data | {key: DataType[value] for key, value in data.items() if key.endswith("dtype") and value}
        members["score_mod"] = data["score_mod"] and Program.from_data(data["score_mod"])
        return cls(**members)

    @property
    def sizes(self) -> dict[str, int]:
        """The element size of each tensor that has an element for each logit, apart from the inputs."""
        dtypes = (
            {"probs": self.out_dtype if self.probs else None} if self.op == "attention" else {"out": self.out_dtype}
        )
        dtypes |= {"bias": self.bias_dtype, "mask": DataType.u8 if self.masked else None}
        return {name: size_of(dtype) for name, dtype in dtypes.items() if dtype is not None}


@dataclass(frozen=True)
class View:
    """A batch of matrices. Strides are in bytes, and 0 where an axis broadcasts.

    A GEMM's `b` is seen as [N, K], so that `column` runs along K in every operand. Only the last
    four bits of `address` count.
    """

    dtype: DataType
    batch: tuple[int, ...]
    row: int
    column: int
    address: int = 0


@dataclass(frozen=True)
class Device:
    """The limits that decide which kernel runs."""

    name: str
    capability: int
    sms: int
    shared_bytes: int
    largest_cluster: int = 1
    as_ptx: bool = False  # the driver finishes compiling each kernel

    @property
    def architecture(self) -> str:
        return f"{'compute' if self.as_ptx else 'sm'}_{self.capability}{'a' if self.capability == 90 else ''}"

    def as_ampere(self) -> "Device":
        """The same GPU, running only what every GPU from Ampere on can."""
        return replace(self, capability=80, largest_cluster=1, as_ptx=True)

    def blocks_per_sm(self, shared_bytes: int, warps: int, registers: int) -> int:
        """As many as have shared memory and registers, for an estimate of a thread's need."""
        registers += 24 * (self.capability >= 100)  # Blackwell's code takes more for the same source
        by_memory = (self.shared_bytes + 1024) // (shared_bytes + 1024)  # the driver keeps 1 KB for each
        return min(by_memory, 2048 // (warps * min(256, round_up(registers, 8))))


# What kernels are generated for when there is no GPU to ask.
HOPPER = Device("NVIDIA H100 or H200", capability=90, sms=132, shared_bytes=227 * 1024, largest_cluster=16)
DEVICES = {
    device.architecture: device
    for device in (
        Device("NVIDIA A100", capability=80, sms=108, shared_bytes=163 * 1024),
        Device("GeForce RTX 3090", capability=86, sms=82, shared_bytes=99 * 1024),
        Device("GeForce RTX 4090", capability=89, sms=128, shared_bytes=99 * 1024),
        HOPPER,
        Device("NVIDIA B200", capability=100, sms=148, shared_bytes=227 * 1024, largest_cluster=8),
        Device("GeForce RTX 5090", capability=120, sms=170, shared_bytes=99 * 1024, largest_cluster=8),
    )
}
ARCHITECTURES = DEVICES | {"compute_80": DEVICES["sm_86"].as_ampere()}


@dataclass(frozen=True)
class Problem:
    spec: Spec
    batch: tuple[int, ...]
    m: int
    n: int
    k: int
    views: dict[str, View]
    causal: int = 0
    value_depth: int = 0
    captures: dict[str, int] = field(default_factory=dict)  # see capture_values

    @cached_property
    def _values(self) -> dict[str, int]:
        values = {"m": self.m, "n": self.n, "k": self.k, "causal": self.causal, "value_depth": self.value_depth}
        values |= {f"batch{axis}": size for axis, size in enumerate(self.batch)}
        values["batch"] = self.batch[0] * self.batch[1] * self.batch[2]
        values |= _ABSENT | self.captures
        for name, view in self.views.items():
            values[f"{name}.present"] = 1
            strides = (*view.batch, view.row, view.column)
            sizes = self.n if name in ALONG_N else self.m, width(name, self.n, self.k, self.value_depth)
            last = sum((size - 1) * stride for size, stride in zip((*self.batch, *sizes), strides, strict=True))
            members = (view.address, *strides, VIEW_TYPES.index(view.dtype), last + size_of(view.dtype))
            values |= {f"{name}.{member}": value for member, value in zip(VIEW_MEMBERS, members, strict=True)}
        return values

    def values(self, device: Device) -> dict[str, int]:
        """The names that rules and plans may use."""
        limits = {"sms": device.sms, "shared_bytes": device.shared_bytes, "largest_cluster": device.largest_cluster}
        return self._values | limits


_ABSENT = {f"{name}.{member}": 0 for name in LOGIT_TENSORS + POSITION_VIEWS for member in ("present", *VIEW_MEMBERS)}
