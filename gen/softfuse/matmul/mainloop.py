"""Describes a config's GEMM to CUTLASS's Python interface, which emits its mainloop type."""

import re

import cutlass_library as cl
from cutlass_library.gemm_operation import EmitGemmUniversal3xInstance, GemmOperation

from softfuse.matmul.config import STAGE_DEPTH, TileConfig
from softfuse.problem import size_of
from softfuse.staging import TILE_ROWS


def emit_mainloop(config: TileConfig, alias: str) -> str:
    dtype, single = config.spec.dtype, cl.DataType.f32
    instruction = cl.MathInstruction([TILE_ROWS, config.mma_columns, 16], dtype, dtype, single, cl.OpcodeClass.TensorOp)
    shape = [TILE_ROWS, config.columns, STAGE_DEPTH]
    tile = cl.TileDescription(shape, config.stages, [4, 1, 1], instruction, 90, 90, [config.cluster, 1, 1])
    rows, columns = cl.LayoutType.RowMajor, cl.LayoutType.ColumnMajor
    a = cl.TensorDescription(dtype, rows if config.a_k_major else columns, 16 // size_of(dtype))
    b = cl.TensorDescription(dtype, columns if config.b_k_major else rows, 16 // size_of(dtype))
    schedule = cl.KernelScheduleType.TmaWarpSpecializedPingpong
    operation = GemmOperation(cl.GemmKind.Universal3x, 90, tile, a, b, a, single, kernel_schedule=schedule)

    # The emitter's template is a whole GEMM kernel. Only its mainloop's declaration is wanted.
    emitter = EmitGemmUniversal3xInstance()
    (declaration,) = re.findall(r"using \S+_mainloop =.*?;", emitter.gemm_template, re.S)
    declaration = declaration.replace("cute::_${tile_shape_n}", "cute::Int<${tile_shape_n}>")  # CuTe has no _320
    emitter.gemm_template = declaration.replace("${operation_name}_mainloop", alias)
    return str(emitter.emit(operation))
