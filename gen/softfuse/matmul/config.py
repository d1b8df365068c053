"""How a GEMM + softmax kernel is built: its tile, its ring of stages and its shared memory."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from math import gcd

from softfuse.expr import round_up
from softfuse.problem import Spec, size_of

TILE_ROWS, STRIP_ROWS, STAGE_DEPTH = 64, 16, 64
_SIGNAL_BYTES = 1024  # room for a block's barriers


class Access(StrEnum):
    """How a warp moves its strip of the output, the bias or the mask. Fastest first."""

    NONE = "none"
    ONE_ROW = "one_row"  # every row is the same: one bulk copy
    BOXES = "boxes"  # rows aligned to 16 bytes: TMA
    SPANS = "spans"  # contiguous rows at any alignment: bulk copies
    STRIDED = "strided"  # anything else: element by element


@dataclass(frozen=True)
class Staging:
    access: Access
    box_bytes: int = 0
    strip_bytes: int = 0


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
    out_buffer: int = 1024  # the most bytes of a row that the output's boxes hold at once
    a_k_major: bool = True
    b_k_major: bool = True
    out: Access = Access.BOXES
    bias: Access = Access.NONE
    mask: Access = Access.NONE

    @property
    def band_rows(self) -> int:
        return TILE_ROWS * (self.groups if self.strategy == "resweep" else self.cluster)

    @property
    def threads(self) -> int:
        return 128 * (self.groups + 1)

    @property
    def registers(self) -> tuple[int, int]:
        """Per thread, for the warpgroup that loads and for the others. Together they are what the launch gets."""
        return {2: (24, 240) if self.strategy == "exchange" else (40, 232), 3: (32, 160), 4: (32, 112)}[self.groups]

    @cached_property
    def stagings(self) -> dict[str, Staging]:
        return {name: self._staging(name) for name in ("out", "bias", "mask")}

    def _staging(self, tensor: str) -> Staging:
        access = getattr(self, tensor)
        if access in (Access.NONE, Access.STRIDED):
            return Staging(access)
        row_bytes = self.columns * size_of(self.spec.matrices[tensor])
        if access != Access.BOXES:
            return Staging(access, 0, (round_up(row_bytes, 16) + 16) * (STRIP_ROWS if access == Access.SPANS else 1))
        # A box may overhang the tile only where no other tile lies.
        box_bytes = 128 if self.strategy == "resident" and row_bytes > 64 else gcd(row_bytes, 128)
        if tensor == "out":
            row_bytes = min(row_bytes, self.out_buffer)
        return Staging(access, box_bytes, round_up(row_bytes, box_bytes) * STRIP_ROWS)

    @property
    def stage_bytes(self) -> int:
        return (TILE_ROWS + (0 if self.held_stages else self.columns)) * STAGE_DEPTH * size_of(self.spec.dtype)

    @property
    def shared_bytes(self) -> int:
        held = self.b_slots * self.held_stages * self.columns * STAGE_DEPTH * size_of(self.spec.dtype)
        strips = sum(round_up(4 * self.groups * staging.strip_bytes, 1024) for staging in self.stagings.values())
        return self.stages * self.stage_bytes + held + strips + _SIGNAL_BYTES

    @property
    def summary(self) -> str:
        parts = [f"{self.groups} warpgroups of {TILE_ROWS}x{self.columns} tiles", f"{self.stages} stages"]
        if self.held_stages:
            parts.append(f"B held for K <= {self.held_stages * STAGE_DEPTH}")
        if self.cluster > 1:
            parts.append(f"clusters of {self.cluster}")
        return ", ".join(parts + [f"{name} as {getattr(self, name)}" for name in self.spec.matrices])
