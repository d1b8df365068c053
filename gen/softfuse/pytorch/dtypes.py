"""PyTorch's dtypes in the generator's terms."""

import torch
from cutlass_library import DataType

from softfuse.program import BOOL, FLOAT, INT, LONG

DATA_TYPES = {
    torch.float16: DataType.f16,
    torch.bfloat16: DataType.bf16,
    torch.float32: DataType.f32,
    torch.float64: DataType.f64,
    torch.int8: DataType.s8,
    torch.int16: DataType.s16,
    torch.int32: DataType.s32,
    torch.int64: DataType.s64,
    torch.uint8: DataType.u8,
    torch.bool: DataType.u8,
}
STEP_DTYPES = {BOOL: torch.bool, INT: torch.int32, LONG: torch.int64, FLOAT: torch.float32}
