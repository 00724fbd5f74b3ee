"""Adds narrow rows times a wide matrix to wide rows: an adapter's second half, or a router's part of x's gradient."""

import triton
import triton.language as tl

from kernels.codegen.declaration import Kernel, variants
from kernels.common.gpu.device_functions import follow_previous_kernel, present
from kernels.fused_moe.triton.pairs import looked_up, weight_of
from kernels.fused_moe.triton.thin import parts


@triton.jit
def add_low_rank(
    lows,  # [sorted rows, rank]
    matrices,  # [experts, rank * width], by the two strides; in out's dtype if `narrow_matrices`
    topk_weights,  # [pairs], which multiply the product; or null
    column_factors,  # [experts, width], which first multiply what `out` holds; or null
    out,  # [sorted rows, out_stride]; it is only written unless `adds`
    order, tiles, ids, wide_ids, experts, tile_rows, rank, width, out_stride, rank_stride, column_stride,
    narrow_matrices, adds,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    follow_previous_kernel(HOPPER)
    expert, first_row, rows = parts.find_rows(tiles, ids, wide_ids, experts, tile_rows, BLOCK_M)
    if rows <= 0:
        return
    live = tl.arange(0, BLOCK_M)[:, None] < rows
    row = first_row + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    stored, place = column < width, out + row.to(tl.int64) * out_stride + column
    earlier = tl.load(place, live & stored & (adds != 0), other=0.0).to(tl.float32)
    earlier *= tl.load(column_factors + expert * width + column, stored & present(column_factors), other=1.0)
    lows, start = lows + row.to(tl.int64) * rank, expert * rank * width + column.to(tl.int64) * column_stride
    if narrow_matrices:
        total = parts.low_rank_product(lows, live, matrices.to(out.dtype) + start, stored, rank_stride, rank, out)
    else:
        total = parts.low_rank_product(lows, live, matrices + start, stored, rank_stride, rank, out)
    weight = weight_of(topk_weights, looked_up(order, tl.where(live, row, first_row)), live)
    tl.store(place, earlier + weight * total, live & stored)


KERNEL = Kernel(
    add_low_rank,
    arguments=dict(
        lows="*fp32", matrices="*fp32", topk_weights="*fp32", column_factors="*fp32", out="*DTYPE%16?",
        **parts.ROUTING, rank="i32", width="i32%8?", out_stride="i32%8?", rank_stride="i32", column_stride="i32",
        narrow_matrices="i32", adds="i32",
    ),
    variants=variants(
        DTYPE=["fp32", "fp16", "bf16"], ALIGNED=[True, False], BLOCK_M=[32], BLOCK_N=[64], num_warps=[4]
    ),
    keys=["DTYPE", "ALIGNED"],
    grid=[parts.ROW_PROGRAMS, "CeilDiv(width, BLOCK_N)"],
    launch_arguments=["max_tiles"],
)  # fmt: skip
