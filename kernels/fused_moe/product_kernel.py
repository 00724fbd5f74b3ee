"""Sorted rows times their experts' plain matrices, or the transposes: the second product and both input gradients."""

import triton
import triton.language as tl

from kernels.codegen.declaration import Kernel, variants
from kernels.common.device_functions import follow_previous_kernel
from kernels.fused_moe import grouped
from kernels.fused_moe.grouped import dot, tile
from kernels.fused_moe.hopper import pipeline
from kernels.fused_moe.hopper.product import large_product
from kernels.fused_moe.pairs import read_tile


@triton.jit
def product(
    source,  # [sorted rows, depth]
    w,  # [end_expert - first_expert, depth, width], or the last two swapped if TRANSPOSED
    out,  # [sorted rows, width]
    tiles, tile_starts, ids, wide_ids, experts, first_expert, end_expert, pairs, depth, width,
    TRANSPOSED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BAND: tl.constexpr,
    HOPPER: tl.constexpr,
):  # fmt: skip
    first_tile, tile_count = grouped.tile_range(tile_starts, first_expert, end_expert, pairs)
    blocks = tl.cdiv(width, BLOCK_N)
    if tl.program_id(0) >= tile_count * blocks:
        follow_previous_kernel(HOPPER)
        return
    tile, block = grouped.tile_and_block(tl.program_id(0), tile_count, blocks, BAND)
    expert, first_row, rows = read_tile(tiles, first_tile + tile, ids, wide_ids, experts)
    row, column = tl.arange(0, BLOCK_M)[:, None], block * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    k_range, sorted_row = tl.arange(0, BLOCK_K), (first_row + row).to(tl.int64)
    k_stride, column_stride = (1, depth) if TRANSPOSED else (width, 1)
    a = source + sorted_row * depth + k_range[None, :]
    b = w + (expert - first_expert).to(tl.int64) * depth * width + column.to(tl.int64) * column_stride
    b += k_range[:, None] * k_stride
    follow_previous_kernel(HOPPER)
    if rows == 0:
        return
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(0, depth, BLOCK_K):
        inside = k_range < depth - k
        weights = tl.load(b + tl.cast(k, tl.int64) * k_stride, inside[:, None] & (column < width), other=0.0)
        total = dot(tl.load(a + k, (row < rows) & inside[None, :], other=0.0), weights, total)
    tl.store(out + sorted_row * width + column, total, (row < rows) & (column < width))


_TILES = [
    tile(16, 128, 64, warps=4, stages=5),
    tile(64, 128, 64, warps=4, stages=4),
    dict(function=large_product, BAND=8, **pipeline.TILE),
    tile(128, 128, 64, warps=8, stages=3),
]
KERNEL = Kernel(
    product,
    arguments=dict(
        source="*DTYPE%16", source_map="DTYPE[1, 64, 64]", w="*DTYPE%16?",
        w_map="DTYPE[1, 256 if TRANSPOSED else 64, 64 if TRANSPOSED else 256]", out="*DTYPE%16",
        out_map="DTYPE[1, 64, 128]", tiles="*i32%16", tile_starts="*i32", ids="*i32", wide_ids="i32",
        experts="i32", first_expert="i32", end_expert="i32", pairs="i32", depth="i32%8?", width="i32%8?",
    ),
    variants=variants([*variants(_TILES, grouped.SIXTEEN_BITS), *grouped.GENERAL_TILES], TRANSPOSED=[False, True]),
    keys=["DTYPE", "TRANSPOSED", "ALIGNED", "BLOCK_M"],
    grid=[grouped.grid("max_tiles * CeilDiv(width, BLOCK_N)")],
    launch_arguments=["max_tiles"],
)  # fmt: skip
