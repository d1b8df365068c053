"""Describes a config's GEMM to CUTLASS's Python interface, which names its instruction and emits Hopper's mainloop."""

import re

import cutlass_library as cl
from cutlass_library.gemm_operation import EmitGemmUniversal3xInstance, GemmOperation

from softfuse.matmul.config import TileConfig
from softfuse.problem import Spec, size_of
from softfuse.staging import TILE_ROWS


def math_instruction(spec: Spec, rows: int, columns: int) -> cl.MathInstruction:
    """Every tensor-core instruction takes 32 bytes of K."""
    dtype = cl.DataType.tf32 if spec.dtype == cl.DataType.f32 else spec.dtype
    shape = [rows, columns, 32 // size_of(dtype)]
    return cl.MathInstruction(shape, dtype, dtype, cl.DataType.f32, cl.OpcodeClass.TensorOp)


def emit_mainloop(config: TileConfig, alias: str) -> str:
    instruction = math_instruction(config.spec, TILE_ROWS, config.mma_columns)
    dtype, single = instruction.element_a, cl.DataType.f32
    shape = [TILE_ROWS, config.columns, config.stage_depth]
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
