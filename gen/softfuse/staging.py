"""How matrices move between global and shared memory in the tiled kernels."""

from dataclasses import dataclass
from enum import StrEnum
from math import gcd

from softfuse.expr import Expr, Values, evaluate, round_up
from softfuse.plan import Condition, TensorMap, aligned

TILE_ROWS, STRIP_ROWS = 64, 16
RESULTS = ("out", "probs")


class Access(StrEnum):
    """The ways for a result, a bias or a mask. Fastest first."""

    NONE = "none"
    ONE_ROW = "one_row"  # every row is the same: one bulk copy
    BOXES = "boxes"  # rows aligned to 16 bytes: TMA
    DENSE = "dense"  # a tile of whole rows without gaps: one bulk copy
    SPANS = "spans"  # contiguous rows at any alignment: row by row
    STRIDED = "strided"  # anything else: element by element, or without TMA straight from registers


@dataclass(frozen=True)
class Staging:
    """A tensor's buffer in shared memory. See strip_buffer.cuh and tile_store.cuh for its layouts."""

    tensor: str
    access: Access
    element_bytes: int = 0
    columns: int = 0
    rows: int = STRIP_ROWS
    alone: bool = False  # No tile lies beside this one, so a box may overhang it.
    width: Expr = "n"
    portable: bool = False

    @property
    def box_bytes(self) -> int:
        if self.portable or not (
            self.access == Access.BOXES or (self.access == Access.STRIDED and self.tensor in RESULTS)
        ):
            return 0
        row_bytes = self.columns * self.element_bytes
        return 128 if self.alone and row_bytes > 64 else gcd(row_bytes, 128)

    @property
    def buffer_bytes(self) -> int:
        row_bytes = round_up(self.columns * self.element_bytes, self.box_bytes or 16)
        if self.box_bytes:
            return row_bytes * self.rows
        spans = (row_bytes + (16 if self.tensor in ("bias", "mask") else 32)) * self.rows
        sizes = {Access.ONE_ROW: row_bytes + 16, Access.DENSE: row_bytes * self.rows + 16, Access.SPANS: spans}
        return sizes.get(self.access, 0)

    @property
    def conditions(self) -> list[Condition]:
        absent = self.access == Access.NONE
        return [] if absent else [_access_condition(self.tensor, self.access, self.element_bytes, self.width)]

    @property
    def maps(self) -> list[TensorMap]:
        if self.access != Access.BOXES:
            return []
        box = (self.box_bytes // self.element_bytes, self.rows)
        return [tensor_map(self.tensor, self.element_bytes, (self.width, "m"), "row", box)]


def best_access(
    tensor: str, size: int, values: Values, whole_rows: bool = False, width: Expr = "n", portable: bool = False
) -> Access:
    """`whole_rows` says that one tile spans the width."""
    options = [Access.BOXES, *[Access.DENSE] * whole_rows] if tensor in RESULTS else [Access.ONE_ROW, Access.BOXES]
    tests = {access: _access_condition(tensor, access, size, width).test for access in [*options, Access.SPANS]}
    if portable:
        # Four lanes' pairs of float32 fill a sector, so aligned ones need no buffer.
        boxes = tests.pop(Access.BOXES)
        if tensor in RESULTS and size == 4 and evaluate(boxes, values):
            return Access.STRIDED
    return next((access for access, test in tests.items() if evaluate(test, values)), Access.STRIDED)


def _access_condition(tensor: str, access: Access, size: int, width: Expr) -> Condition:
    contiguous = f"{tensor}.column == {size}"
    if access == Access.ONE_ROW:
        return Condition(f"{contiguous} and {tensor}.row == 0", f"one contiguous row of {tensor}")
    if access == Access.DENSE:
        return Condition(f"{contiguous} and ({tensor}.row == {width} * {size} or m == 1)", f"dense rows of {tensor}")
    if access == Access.BOXES:
        # A TMA store clips at 16 bytes, not at the element.
        ends_aligned = f" and {width} * {size} % 16 == 0" if tensor in RESULTS else ""
        test = f"{contiguous} and {aligned(tensor, ['row'])} and ({tensor}.row > 0 or m == 1){ends_aligned}"
        return Condition(test, f"rows of {tensor} aligned to 16 bytes")
    return Condition(contiguous if access == Access.SPANS else "1", f"contiguous rows of {tensor}")


def padded_tile_bytes(rows: int, depth: int, k_major: bool, size: int) -> int:
    """See OperandTile in warp_product.cuh."""
    return rows * (depth * size + 8 * size) if k_major else depth * (rows * size + 16)


def operand_condition(tensor: str, k_major: bool, size: int) -> Condition:
    """When TMA or cp.async can read an operand where it lies."""
    rows = "m" if tensor in ("a", "query") else "n"
    inner, outer, outer_size = ("column", "row", rows) if k_major else ("row", "column", "k")
    test = f"{tensor}.{inner} == {size} and {aligned(tensor, [outer])} and ({tensor}.{outer} > 0 or {outer_size} == 1)"
    return Condition(test, f"{tensor} contiguous along {'K' if k_major else rows.upper()} and aligned to 16 bytes")


def tensor_map(tensor: str, size: int, matrix: tuple[Expr, Expr], stride: str, box: tuple[int, int]) -> TensorMap:
    """TMA takes no stride of 0, so an axis that broadcasts becomes one of size 1."""
    axes = ("batch2", "batch1", "batch0")
    sizes = (*matrix, *(f"{axis} if {tensor}.{axis} else 1" for axis in axes))
    strides = tuple(f"max({tensor}.{member}, 16)" for member in (stride, *axes))
    return TensorMap(tensor, size, sizes, strides, (*box, 1, 1, 1))
