"""The second product on plain weights: multiplies sorted rows, weights them and puts each in its pair's row."""

import triton
import triton.language as tl

from kernels.codegen.declaration import Kernel
from kernels.common.device_functions import follow_previous_kernel, present
from kernels.fused_moe.grouped import TILES, dot, grid, load_depth, split_columns, tile_and_block, tile_range
from kernels.fused_moe.pairs import pair_in, read_tile


@triton.jit
def down(
    hidden,  # [sorted rows, depth]
    hidden_map,  # the same
    w,  # [end_expert - first_expert, depth, width]
    w_map,  # the same
    topk_weights,  # [pairs]
    out,  # [pairs, width]
    tiles, tile_starts, order, ids, wide_ids, experts, first_expert, end_expert, pairs, depth, width,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BAND: tl.constexpr,
    TMA: tl.constexpr, FLATTEN: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    follow_previous_kernel(HOPPER)
    first_tile, tile_count = tile_range(tile_starts, first_expert, end_expert, pairs)
    blocks = tl.cdiv(width, BLOCK_N)
    for work in tl.range(tl.program_id(0), tile_count * blocks, tl.num_programs(0), flatten=FLATTEN):
        tile, block = tile_and_block(work, tile_count, blocks, BAND)
        expert, first_row, rows = read_tile(tiles, first_tile + tile, ids, wide_ids, experts)
        expert = tl.maximum(expert, 0)
        row, k_range, column = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_K), block * BLOCK_N + tl.arange(0, BLOCK_N)
        a = hidden + (first_row + tl.where(row < rows, row, 0)).to(tl.int64)[:, None] * depth + k_range[None, :]
        b = w + (expert - first_expert).to(tl.int64) * depth * width + k_range[:, None] * width + column[None, :]
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k in range(0, depth, BLOCK_K):
            if TMA:
                weights = w_map.load([expert - first_expert, k, block * BLOCK_N]).reshape(BLOCK_K, BLOCK_N)
                total = dot(hidden_map.load([first_row, k]), weights, total)
            else:
                inside = (k_range < depth - k)[:, None] & (column < width)[None, :]
                weights = tl.load(b + k.to(tl.int64) * width, inside, other=0.0)
                total = dot(load_depth(a + k, k, depth, 1), weights, total)

        pair = pair_in(order, first_row + tl.where(row < rows, row, 0))
        total *= tl.load(topk_weights + pair, present(topk_weights), other=1.0)[:, None]
        target = out + pair.to(tl.int64)[:, None] * width
        # In halves, so that the shared memory that transposes them fits beside the pipeline's.
        halves = split_columns(total.to(out.dtype.element_ty))
        for i in tl.static_range(2):
            part = block * BLOCK_N + i * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[None, :]
            tl.store(target + part, halves[i], (row < rows)[:, None] & (part < width))


KERNEL = Kernel(
    down,
    arguments=dict(
        hidden="*DTYPE%16", hidden_map="DTYPE[BLOCK_M, BLOCK_K]", w="*DTYPE%16?", w_map="DTYPE[1, BLOCK_K, BLOCK_N]",
        topk_weights="*fp32", out="*DTYPE%16", tiles="*i32%16", tile_starts="*i32", order="*i32", ids="*i32",
        wide_ids="i32", experts="i32", first_expert="i32", end_expert="i32", pairs="i32", depth="i32%8?",
        width="i32%8?",
    ),
    variants=TILES,
    keys=["DTYPE", "ALIGNED", "BLOCK_M"],
    grid=[grid("CeilDiv(width, BLOCK_N)")],
    launch_arguments=["max_tiles"],
)  # fmt: skip
