"""Sorted rows times their experts' plain matrices, or the transposes: the second product and both input gradients."""

import triton
import triton.language as tl

from kernels.codegen.declaration import Kernel, variants
from kernels.common.device_functions import follow_previous_kernel
from kernels.fused_moe import grouped
from kernels.fused_moe.grouped import COPY_ENGINE, dot, load_rows, split_columns, store_rows, tile
from kernels.fused_moe.pairs import read_tile


@triton.jit
def product(
    source,  # [sorted rows, depth]
    source_map,  # the same, ragged
    w,  # [end_expert - first_expert, depth, width], or the last two swapped if TRANSPOSED
    w_map,  # the same
    out,  # [sorted rows, width]
    out_map,  # the same, ragged
    tiles, tile_starts, ids, wide_ids, experts, first_expert, end_expert, pairs, depth, width,
    TRANSPOSED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BAND: tl.constexpr,
    TMA: tl.constexpr, FLATTEN: tl.constexpr, WS: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    first_tile, tile_count = grouped.tile_range(tile_starts, first_expert, end_expert, pairs)
    blocks = tl.cdiv(width, BLOCK_N)
    follow_previous_kernel(HOPPER)
    for work in tl.range(
        tl.program_id(0), tile_count * blocks, tl.num_programs(0), flatten=FLATTEN, warp_specialize=WS
    ):
        tile, block = grouped.tile_and_block(work, tile_count, blocks, BAND)
        expert, first_row, rows = read_tile(tiles, first_tile + tile, ids, wide_ids, experts)
        expert, first_column = tl.maximum(expert, 0) - first_expert, block * BLOCK_N
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        if TMA:
            for k in range(0, depth, BLOCK_K):
                if TRANSPOSED:
                    weights = w_map.load([expert, first_column, k]).reshape(BLOCK_N, BLOCK_K).T
                else:
                    weights = w_map.load([expert, k, first_column]).reshape(BLOCK_K, BLOCK_N)
                total = dot(load_rows(source_map, first_row, rows, 0, k), weights, total)
            # In halves, so that the shared memory that they pass through fits beside the pipeline's.
            left, right = split_columns(total)
            store_rows(out_map, first_row, rows, first_column, left)
            store_rows(out_map, first_row, rows, first_column + BLOCK_N // 2, right)
        else:
            row, column = tl.arange(0, BLOCK_M)[:, None], first_column + tl.arange(0, BLOCK_N)[None, :]
            k_range, sorted_row = tl.arange(0, BLOCK_K), (first_row + row).to(tl.int64)
            k_stride, column_stride = (1, depth) if TRANSPOSED else (width, 1)
            a = source + sorted_row * depth + k_range[None, :]
            b = w + expert.to(tl.int64) * depth * width + column.to(tl.int64) * column_stride
            b += k_range[:, None] * k_stride
            for k in range(0, depth, BLOCK_K):
                inside = k_range < depth - k
                weights = tl.load(b + tl.cast(k, tl.int64) * k_stride, inside[:, None] & (column < width), other=0.0)
                total = dot(tl.load(a + k, (row < rows) & inside[None, :], other=0.0), weights, total)
            tl.store(out + sorted_row * width + column, total, (row < rows) & (column < width))


_TILES = [
    tile(16, 128, 64, warps=4, stages=5),
    tile(64, 128, 64, warps=4, stages=4),
    tile(128, 256, 64, warps=8, stages=4, loads=COPY_ENGINE),
    tile(128, 128, 64, warps=8, stages=3),
]
KERNEL = Kernel(
    product,
    arguments=dict(
        source="*DTYPE%16", source_map="DTYPE[1, BLOCK_M, BLOCK_K]", w="*DTYPE%16?",
        w_map="DTYPE[1, BLOCK_N if TRANSPOSED else BLOCK_K, BLOCK_K if TRANSPOSED else BLOCK_N]", out="*DTYPE%16",
        out_map="DTYPE[1, BLOCK_M, BLOCK_N // 2]", tiles="*i32%16", tile_starts="*i32", ids="*i32", wide_ids="i32",
        experts="i32", first_expert="i32", end_expert="i32", pairs="i32", depth="i32%8?", width="i32%8?",
    ),
    variants=variants([*variants(_TILES, grouped.SIXTEEN_BITS), *grouped.GENERAL_TILES], TRANSPOSED=[False, True], WS=[False]),
    keys=["DTYPE", "TRANSPOSED", "ALIGNED", "BLOCK_M"],
    grid=[grouped.grid("CeilDiv(width, BLOCK_N)")],
    launch_arguments=["max_tiles"],
)  # fmt: skip
