"""What is compiled into a row kernel. The block's shape is not: the plan works it out at run time."""

from dataclasses import dataclass
from typing import ClassVar

from softfuse.problem import Spec


@dataclass(frozen=True)
class RowConfig:
    """A thread holds `vectors` vectors of `width` elements at a time. See short_rows.cuh and long_rows.cuh."""

    spec: Spec
    strategy: str  # packed, held, split or backward
    width: int
    vectors: int
    whole: bool = False  # the rows of x and out start and end on a vector's boundary
    sideways: bool = False  # neighbouring rows, not columns, are neighbours in memory
    spills: bool = False  # a row may spread to shared memory and to a cluster
    fetches: bool = False  # a spilled row is copied straight to where its results will wait
    batched: bool = False  # rows are not evenly spaced in every tensor
    per_row: bool = True  # lengths, causal, sink and the logsumexp are honoured

    template: ClassVar = "softmax"

    @property
    def elements(self) -> int:
        return self.width * self.vectors

    @property
    def alone(self) -> bool:
        """Whether a row has a single thread."""
        return self.strategy == "packed" and self.elements < 8

    @property
    def plain(self) -> bool:
        return not (self.spec.bias_dtype or self.spec.masked)

    @property
    def most_threads(self) -> int:
        if self.strategy == "packed" or self.elements > 32:
            return 128
        return 1024 if (self.spills and self.plain) or self.strategy == "backward" else 512

    @property
    def least_blocks(self) -> int:
        """Caps the registers, so that enough loads are in flight."""
        return (512 if not self.plain else 768 if self.elements > 32 else 1024) // self.most_threads

    @property
    def summary(self) -> str:
        spread = "over a cluster" if self.strategy == "backward" else "in shared memory"
        features = {"sideways": self.sideways, spread: self.spills, "batched": self.batched}
        features |= {name: True for name in self.spec.sizes if name != "out"}
        return ", ".join([f"{self.vectors}x{self.width} elements a thread", *filter(features.get, features)])
