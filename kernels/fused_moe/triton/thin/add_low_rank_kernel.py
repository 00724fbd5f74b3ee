"""Adds narrow rows times a wide matrix to wide rows: an adapter's second half, or a router's part of x's gradient."""

import triton
import triton.language as tl

from kernels.codegen.declaration import Kernel, Variant, variants
from kernels.common.gpu.device_functions import follow_previous_kernel, present
from kernels.fused_moe.triton.pairs import looked_up, weight_of
from kernels.fused_moe.triton.thin import parts


@triton.jit
def add_low_rank(
    lows,  # [splits, sorted rows, rank], to be summed
    splits, split_stride,
    matrices,  # [experts, rank, width], or the last two swapped if TRANSPOSED
    topk_weights,  # [pairs], which multiply the product; or null
    column_factors,  # [experts, width], which first multiply what `out` holds; or null
    out,  # [sorted rows, out_stride]; it is only written unless `adds`
    order, tiles, ids, wide_ids, experts, tile_rows, rank, width, out_stride, adds,
    DTYPE: tl.constexpr, TRANSPOSED: tl.constexpr, RANK_UNIT: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    LAYER: tl.constexpr = tl.dtype(DTYPE)
    rank = rank // RANK_UNIT * RANK_UNIT  # that tells of its alignment
    expert, first_row, rows, column = parts.find_work(tiles, ids, wide_ids, experts, tile_rows, width, BLOCK_M, BLOCK_N)
    if rows <= 0:
        follow_previous_kernel(HOPPER)
        return
    live, row, column = (
        tl.arange(0, BLOCK_M)[:, None] < rows,
        first_row + tl.arange(0, BLOCK_M)[:, None],
        column[None, :],
    )
    stored, place = column < width, out + row.to(tl.int64) * out_stride + column
    rank_stride, column_stride = (1, rank) if TRANSPOSED else (width, 1)
    matrices += expert * rank * width + column.to(tl.int64) * column_stride
    matrix = parts.open_matrix(matrices, stored, rank_stride, rank, BLOCK_K)
    follow_previous_kernel(HOPPER)
    earlier = tl.load(place, live & stored & (adds != 0), other=0.0)
    total = parts.low_rank_product(lows + row.to(tl.int64) * rank, live, matrix, rank, LAYER, splits, split_stride)
    if present(topk_weights):
        total *= weight_of(topk_weights, looked_up(order, tl.where(live, row, first_row)), live)
    earlier = earlier.to(tl.float32)
    if present(column_factors):
        earlier *= tl.load(column_factors + expert * width + column, stored)
    tl.store(place, earlier + total, live & stored)


_ADAPTERS: list[Variant] = [
    *(dict(DTYPE=dtype, SUMS=dtype, MATRIX="fp32") for dtype in ("fp32", "fp16", "bf16")),
    *variants(DTYPE=["fp16", "bf16"], SUMS=["fp32"], MATRIX=["fp32"]),
]
_HALVES: list[Variant] = [dict(DTYPE=dtype, SUMS=dtype, MATRIX=dtype) for dtype in ("fp16", "bf16")]
_FEW = variants([dict(BLOCK_M=16, BLOCK_N=128, BLOCK_K=16, RANK_UNIT=1)], ALIGNED=[True, False])
_MANY = dict(BLOCK_M=64, BLOCK_N=64, BLOCK_K=16, RANK_UNIT=8, ALIGNED=True)
_DEEP = dict(BLOCK_M=128, BLOCK_N=128, BLOCK_K=32, RANK_UNIT=8, ALIGNED=True, num_warps=8, num_stages=3)
KERNEL = Kernel(
    add_low_rank,
    arguments=dict(
        lows="*fp32%16?", splits="i32", split_stride="i32",
        matrices="*MATRIX%16?", topk_weights="*fp32", column_factors="*fp32", out="*SUMS%16?",
        **parts.ROUTING, rank="i32", width="i32%8?", out_stride="i32%8?", adds="i32",
    ),
    variants=[
        *variants(_ADAPTERS, [*_FEW, _MANY], TRANSPOSED=[False, True]),
        *variants(_HALVES, [*_FEW, _MANY], TRANSPOSED=[True]),
        *variants([_DEEP], DTYPE=["bf16"], SUMS=["bf16"], MATRIX=["bf16", "fp32"], TRANSPOSED=[True]),
    ],
    keys=["DTYPE", "SUMS", "MATRIX", "TRANSPOSED", "ALIGNED", "BLOCK_M"],
    grid=[parts.grid("width")],
    launch_arguments=["max_tiles"],
    options=dict(num_warps=4, num_stages=1),
)  # fmt: skip
