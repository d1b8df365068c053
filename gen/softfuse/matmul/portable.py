"""The configs of the portable mainloop. See kernel_sm80.cuh."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from softfuse.expr import Values, round_up
from softfuse.matmul.config import RESIDENT_COLUMNS, TileConfig, fills_bands, inbox_size
from softfuse.problem import Device, Spec, size_of
from softfuse.staging import TILE_ROWS, padded_tile_bytes

WIDEST_RESIDENT = 256


@dataclass(frozen=True)
class PortableConfig(TileConfig):
    """All warpgroups are abreast, and there are two stages."""

    blocks: int = 1  # for each SM

    template: ClassVar[str] = "portable"
    portable: ClassVar[bool] = True

    @property
    def blocks_per_sm(self) -> int:
        return self.blocks

    @property
    def threads(self) -> int:
        return 128 * self.groups

    @property
    def shared_bytes(self) -> int:
        operands = (self.groups * TILE_ROWS, self.a_k_major), (self.columns, self.b_k_major)
        size = size_of(self.spec.dtype)
        stage = sum(padded_tile_bytes(rows, self.stage_depth, k_major, size) for rows, k_major in operands)
        return self.stages * stage + 4 * self.groups * sum(staging.buffer_bytes for staging in self.stagings.values())

    @property
    def summary(self) -> str:
        return f"portable, {super().summary}, {self.blocks} blocks an SM"


def portable_base(spec: Spec, strategy: str) -> PortableConfig:
    return PortableConfig(spec, strategy, columns=128, groups=1, stages=2)


def portable_candidates(base: PortableConfig, values: Values, device: Device) -> Iterator[PortableConfig]:
    """Best first: by the warps that an SM can hold, then by how much B they share where it does not stay."""
    n = values["n"]
    if base.strategy == "resident":
        if n > WIDEST_RESIDENT:
            return
        base = replace(base, columns=round_up(next(columns for columns in RESIDENT_COLUMNS if columns >= n), 16))
    if base.strategy == "exchange":
        base = replace(base, inbox_size=inbox_size(n, base.columns, 6))
    counts = (1, 2) if fills_bands(values["m"], 2) else (1,)
    configs = [with_blocks(replace(base, groups=groups, abreast=groups), device) for groups in counts]
    sharing = 1.6 if values["k"] > 2 * base.stage_depth else 0.9
    yield from sorted((c for c in configs if c.blocks), key=lambda c: -c.blocks * c.groups * sharing**c.groups)


def with_blocks(config: PortableConfig, device: Device) -> PortableConfig:
    spec = config.spec
    waiting = config.columns * size_of(spec.out_dtype) // 8 + 4 * config.inbox_size + 6 if config.inbox_size else 0
    registers = config.columns // 2 + waiting + 40 + 48 * (size_of(spec.dtype) == 4 and not spec.tf32)
    registers = max(96, registers + 16 * (not waiting))
    return replace(config, blocks=device.blocks_per_sm(config.shared_bytes, 4 * config.groups, registers))
