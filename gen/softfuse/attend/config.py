"""How an attention kernel is built: its tile of keys, its warps, its registers and its shared memory."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import gcd
from typing import ClassVar

from softfuse.expr import round_up
from softfuse.problem import Device, Spec, size_of
from softfuse.staging import STRIP_ROWS, Access, Staging, padded_tile_bytes

_SIGNAL_BYTES = 1024  # room for a block's barriers


@dataclass(frozen=True)
class AttentionConfig:
    """Each of a block's `warps` takes 16 queries through tiles of `columns` keys. See attention.cuh."""

    spec: Spec
    depth: int
    columns: int
    warps: int
    stages: int  # 1 only where a single tile holds every key
    portable: bool = False
    blocks: int = 1  # for each SM, which caps the registers
    out: Access = Access.BOXES
    probs: Access = Access.NONE
    bias: Access = Access.NONE
    mask: Access = Access.NONE

    template: ClassVar = "attention"

    @property
    def strategy(self) -> str:
        return "one_step" if self.stages == 1 else "online"

    @property
    def box_columns(self) -> int:
        return gcd(self.depth, 64)

    @cached_property
    def stagings(self) -> dict[str, Staging]:
        size, sizes = size_of(self.spec.dtype), self.spec.sizes
        query = Access.SPANS if self.portable else Access.BOXES
        staging = partial(Staging, portable=self.portable)
        stagings = [
            staging("query", query, size, self.depth, width="k"),
            staging("out", self.out, size, self.depth, width="value_depth"),
            *(
                staging(name, getattr(self, name), sizes.get(name, 0), self.columns)
                for name in ("probs", "bias", "mask")
            ),
        ]
        return {each.tensor: each for each in stagings}

    @property
    def out_bytes(self) -> int:
        """Needed on top of `shared_bytes` where a block makes several passes."""
        return self.warps * self.stagings["out"].buffer_bytes

    @property
    def shared_bytes(self) -> int:
        size = size_of(self.spec.dtype)
        padded = padded_tile_bytes(self.columns, self.depth, True, size) + padded_tile_bytes(
            self.depth, self.columns, False, size
        )
        ring = self.stages * (padded if self.portable else 2 * self.columns * self.depth * size)
        strips = (self.stagings[name].buffer_bytes for name in ("query", "probs", "bias", "mask"))
        return ring + sum(round_up(self.warps * strip, 1024) for strip in strips) + _SIGNAL_BYTES

    @property
    def registers(self) -> int:
        """An estimate of a thread's need. In one step, the queries are dead before the output is live."""
        size = size_of(self.spec.dtype)
        query, weights = self.depth * size // 8, self.columns * size // 8
        scores, output = self.columns // 2, self.depth // 2
        operands = 0 if not self.portable else 16 if size == 2 else 24 if self.spec.tf32 else 56
        if self.stages == 1 and not self.spec.probs:
            fetching = 4 * len(self.spec.sizes) * self.portable
            return max(scores + max(query, 16), weights + output) + 32 + operands + fetching
        return query + scores + output + 44 + 8 * len(self.spec.sizes) + operands

    def on(self, device: Device) -> "AttentionConfig":
        return replace(self, blocks=device.blocks_per_sm(self.shared_bytes, self.warps, self.registers))

    @property
    def summary(self) -> str:
        tiles = f"{self.warps} warps of {STRIP_ROWS}x{self.columns} tiles, depth <= {self.depth}"
        return ", ".join(
            [
                *["portable"] * self.portable,
                tiles,
                *(f"{name} as {getattr(self, name)}" for name in ("out", *self.spec.sizes)),
            ]
        )
