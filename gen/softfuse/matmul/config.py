"""How a GEMM + softmax kernel is built: its tile, its ring of stages and its shared memory."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from softfuse.expr import ceil_div, round_up
from softfuse.problem import Spec, size_of
from softfuse.staging import STRIP_ROWS, TILE_ROWS, Access, Staging

STAGE_BYTES = 128  # of K, in one row of an operand
_SIGNAL_BYTES = 512  # room for a block's barriers

# A short list keeps the number of kernels down.
RESIDENT_COLUMNS = (16, 32, 48, 64, 80, 96, 128, 160, 200, 256, 320, 384)


def fills_bands(m: int, tiles: int) -> bool:
    """Whether bands of that many tiles leave few of them without rows."""
    return round_up(m, tiles * TILE_ROWS) <= 1.125 * round_up(m, TILE_ROWS)


def inbox_size(n: int, columns: int, most: int) -> int:
    """The messages that a thread of `exchange` takes at once. A quad's four lanes share out a row's tiles."""
    each = ceil_div(n, 4 * columns)
    return min(most, each if each == 1 else round_up(each, 2))


@dataclass(frozen=True)
class TileConfig:
    """Each of a block's `groups` warpgroups computes tiles of 64 x `columns`. See mainloop_sm90.cuh."""

    spec: Spec
    strategy: str
    columns: int
    groups: int
    stages: int
    cluster: int = 1
    held_stages: int = 0
    b_slots: int = 1
    one_courier: bool = False  # the warpgroups share one, and its buffer
    abreast: int = 1
    inbox_size: int = 0  # see exchange.cuh
    a_k_major: bool = True
    b_k_major: bool = True
    out: Access = Access.BOXES
    bias: Access = Access.NONE
    mask: Access = Access.NONE

    template: ClassVar[str] = "matmul_softmax"
    portable: ClassVar[bool] = False

    @property
    def blocks_per_sm(self) -> int:
        return 1

    @property
    def stage_depth(self) -> int:
        return STAGE_BYTES // size_of(self.spec.dtype)

    @property
    def stacked(self) -> int:
        """A block's tiles of one band, one above the other."""
        return self.groups if self.strategy == "resweep" else self.abreast

    @property
    def band_rows(self) -> int:
        return TILE_ROWS * self.stacked * self.cluster

    @property
    def threads(self) -> int:
        return 128 * (self.groups + 1)

    @property
    def couriers(self) -> int:
        return 1 if self.one_courier else self.groups

    @property
    def registers(self) -> tuple[int, int]:
        """Per thread, for the warpgroup that serves and for the others. Together they are what the launch gets."""
        launched = 504 if self.groups == 2 else 512
        # A courier of unaligned rows needs more than the least, which the widest tiles would leave it.
        widest = self.columns > (224 if self.strategy == "exchange" and self.out != Access.SPANS else 320)
        least_service = 24 if widest else 32
        consumer = (launched - least_service) // self.groups // 8 * 8
        return launched - consumer * self.groups, consumer

    @property
    def mma_columns(self) -> int:
        """An instruction and a TMA box span at most 256."""
        return self.columns if self.columns <= 256 else self.columns // 2

    @property
    def most_padding(self) -> int:
        """How many of a tile's columns a row of its buffer may lack. A dense tile is the narrowest that serves."""
        narrower = max((c for c in RESIDENT_COLUMNS if round_up(c, 16) < self.columns), default=0)
        narrower = narrower if self.b_k_major else min(narrower, 256)
        return self.columns - narrower if self.out == Access.DENSE else 0

    @cached_property
    def stagings(self) -> dict[str, Staging]:
        """A courier moves whole tiles. All else moves by a warp's strip."""
        sizes, alone = self.spec.sizes, self.strategy == "resident"
        out_rows = STRIP_ROWS if self.portable else TILE_ROWS
        return {
            name: Staging(
                name, getattr(self, name), sizes.get(name, 0), self.columns, rows, alone, portable=self.portable
            )
            for name, rows in {"out": out_rows, "bias": STRIP_ROWS, "mask": STRIP_ROWS}.items()
        }

    @property
    def stage_bytes(self) -> int:
        return (TILE_ROWS * self.abreast + (0 if self.held_stages else self.columns)) * STAGE_BYTES

    @property
    def shared_bytes(self) -> int:
        held = self.b_slots * self.held_stages * self.columns * STAGE_BYTES
        owners = {"out": self.couriers, "bias": 4 * self.groups, "mask": 4 * self.groups}
        buffers = sum(round_up(owners[name] * staging.buffer_bytes, 1024) for name, staging in self.stagings.items())
        return self.stages * self.stage_bytes + held + buffers + _SIGNAL_BYTES

    @property
    def summary(self) -> str:
        parts = [f"{self.groups} warpgroups of {TILE_ROWS}x{self.columns} tiles", f"{self.stages} stages"]
        if self.held_stages:
            parts.append(f"B held for K <= {self.held_stages * self.stage_depth}")
        if self.cluster > 1:
            parts.append(f"clusters of {self.cluster}")
        return ", ".join(parts + [f"{name} as {getattr(self, name)}" for name in self.spec.sizes])
