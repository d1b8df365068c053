"""How an attention kernel is built: its tile of keys, its warpgroups, its registers and its shared memory."""

from dataclasses import dataclass
from functools import cached_property
from math import gcd
from typing import ClassVar

from softfuse.expr import round_up
from softfuse.problem import Spec, size_of
from softfuse.staging import TILE_ROWS, Access, Staging

_SIGNAL_BYTES = 1024  # room for a block's barriers
_SM_REGISTERS = 512  # for each thread of one warpgroup


@dataclass(frozen=True)
class AttentionConfig:
    """Each of a block's `groups` warpgroups takes 64 queries through tiles of `columns` keys. See attention.cuh."""

    spec: Spec
    depth: int
    columns: int
    groups: int
    stages: int  # 1 only where a single tile holds every key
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
        stagings = [
            Staging("query", Access.BOXES, size, self.depth, width="k"),
            Staging("out", self.out, size, self.depth, width="value_depth"),
            *(
                Staging(name, getattr(self, name), sizes.get(name, 0), self.columns)
                for name in ("probs", "bias", "mask")
            ),
        ]
        return {staging.tensor: staging for staging in stagings}

    @property
    def out_bytes(self) -> int:
        """Needed on top of `shared_bytes` where a block makes several passes."""
        return 4 * self.groups * self.stagings["out"].buffer_bytes

    @property
    def shared_bytes(self) -> int:
        ring = self.stages * 2 * self.columns * self.depth * size_of(self.spec.dtype)
        strips = (self.stagings[name].buffer_bytes for name in ("query", "probs", "bias", "mask"))
        return ring + sum(round_up(4 * self.groups * strip, 1024) for strip in strips) + _SIGNAL_BYTES

    @property
    def registers(self) -> int:
        """An estimate of a thread's need. In one step, the queries are dead before the output is live."""
        query, scores, weights, output = self.depth // 4, self.columns // 2, self.columns // 4, self.depth // 2
        if self.stages == 1 and not self.spec.probs:
            return max(scores + max(query, 16), weights + output) + 32
        return query + scores + output + 44 + 8 * len(self.spec.sizes)

    @property
    def most_blocks(self) -> int:
        """That an SM has registers for."""
        return _SM_REGISTERS // (self.groups * round_up(min(self.registers, 256), 8))

    @property
    def summary(self) -> str:
        tiles = f"{self.groups} warpgroups of {TILE_ROWS}x{self.columns} tiles, depth <= {self.depth}"
        return ", ".join([tiles, *(f"{name} as {getattr(self, name)}" for name in ("out", *self.spec.sizes))])
