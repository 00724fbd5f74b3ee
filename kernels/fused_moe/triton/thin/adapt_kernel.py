"""Finishes a first product that has an adapter: adds its second half and the bias, and activates."""

import triton
import triton.language as tl

from kernels.activations.activate import ARGUMENTS
from kernels.codegen.declaration import Kernel, variants
from kernels.common.gpu.device_functions import follow_previous_kernel
from kernels.fused_moe.triton.epilogue import epilogue, keep_by_pointer, sum_splits
from kernels.fused_moe.triton.thin import parts


@triton.jit
def adapt(
    sums,  # [sorted rows, splits, part_width]; it may be `preactivation`
    lows,  # [sorted rows, rank]
    matrices,  # [experts, rank, width, or twice that if gated]
    bias,  # [experts, as matrices] or null
    preactivation,  # [sorted rows, as matrices] or null
    hidden,  # [sorted rows, width]
    tiles, ids, wide_ids, experts, tile_rows, rank, splits, part_width, width, gated, activation, parameter_a,
    parameter_b,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    LAYER: tl.constexpr = hidden.dtype.element_ty
    expert, first_row, rows, column = parts.find_work(tiles, ids, wide_ids, experts, tile_rows, width, BLOCK_M, BLOCK_N)
    if rows <= 0:
        follow_previous_kernel(HOPPER)
        return
    exists, row = tl.arange(0, BLOCK_M)[:, None] < rows, (first_row + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
    column, columns = column[None, :], (1 + gated) * width
    stored = column < width
    sums, lows = sums + row * splits * part_width + column, lows + row * rank
    matrices += expert * rank * columns + column
    for_gate = parts.open_matrix(matrices, stored, columns, rank, 16)
    for_up = parts.open_matrix(matrices + width, stored & (gated != 0), columns, rank, 16)
    follow_previous_kernel(HOPPER)
    gate = sum_splits(sums, part_width, splits, exists & stored)
    up = sum_splits(sums + width, part_width, splits, exists & stored & (gated != 0))
    gate += parts.low_rank_product(lows, exists, for_gate, rank, LAYER)
    up += parts.low_rank_product(lows, exists, for_up, rank, LAYER)
    layer = bias, preactivation, width, gated, (activation, parameter_a, parameter_b)
    values, _ = epilogue(layer, expert, column, gate, up, keep_by_pointer, (row, exists & stored))
    tl.store(hidden + row * width + column, values, exists & stored)


KERNEL = Kernel(
    adapt,
    arguments=dict(
        sums="*PARTS%16?", lows="*fp32", matrices="*fp32%16?", bias="*DTYPE%16?", preactivation="*DTYPE%16?",
        hidden="*DTYPE%16", **parts.ROUTING, rank="i32", splits="i32", part_width="i32%8?", width="i32%8?",
        gated="i32", **ARGUMENTS,
    ),
    variants=variants(
        [
            *variants([dict(DTYPE=dtype, PARTS=dtype) for dtype in ("fp32", "fp16", "bf16")], ALIGNED=[True, False], BLOCK_M=[16]),
            *variants(DTYPE=["fp16", "bf16"], PARTS=["fp32"], ALIGNED=[True], BLOCK_M=[16]),
            *variants([dict(DTYPE=dtype, PARTS=dtype) for dtype in ("fp16", "bf16")], ALIGNED=[True], BLOCK_M=[64]),
        ],
        BLOCK_N=[64], num_warps=[4], num_stages=[1],
    ),
    keys=["DTYPE", "PARTS", "ALIGNED", "BLOCK_M"],
    grid=[parts.grid("width")],
    launch_arguments=["max_tiles"],
)  # fmt: skip
