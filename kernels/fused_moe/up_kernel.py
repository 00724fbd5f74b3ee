"""The first product on plain weights: gathers tokens, multiplies, adds the bias and activates."""

import triton
import triton.language as tl

from kernels.codegen.declaration import Kernel, variants
from kernels.common.device_functions import follow_previous_kernel, present
from kernels.fused_moe.activations import activate
from kernels.fused_moe.grouped import TILES, dot, grid, load_depth, split_columns, tile_and_block, tile_range
from kernels.fused_moe.pairs import pair_in, read_tile


@triton.jit
def up(
    x,  # [tokens, depth]
    w,  # [end_expert - first_expert, depth, width, or twice that if GATED]
    w_map,  # the same
    bias,  # [experts, as w] or null
    preactivation,  # [pairs, as w] or null
    hidden,  # [sorted rows, width]
    tiles, tile_starts, order, ids, wide_ids, experts, first_expert, end_expert, pairs, top_k, depth, width, activation,
    GATED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BAND: tl.constexpr,
    TMA: tl.constexpr, FLATTEN: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    follow_previous_kernel(HOPPER)
    first_tile, tile_count = tile_range(tile_starts, first_expert, end_expert, pairs)
    OUT_N: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    blocks, w_width = tl.cdiv(width, OUT_N), width * (2 if GATED else 1)
    for work in tl.range(tl.program_id(0), tile_count * blocks, tl.num_programs(0), flatten=FLATTEN):
        tile, block = tile_and_block(work, tile_count, blocks, BAND)
        expert, first_row, rows = read_tile(tiles, first_tile + tile, ids, wide_ids, experts)
        expert = tl.maximum(expert, 0)
        row = tl.arange(0, BLOCK_M)
        pair = pair_in(order, first_row + tl.where(row < rows, row, 0))
        k_range = tl.arange(0, BLOCK_K)
        a = x + (pair // top_k).to(tl.int64)[:, None] * depth + k_range[None, :]
        if TMA and GATED:
            gate, up = tl.zeros((BLOCK_M, OUT_N), tl.float32), tl.zeros((BLOCK_M, OUT_N), tl.float32)
            for k in range(0, depth, BLOCK_K):
                rows_k = load_depth(a + k, k, depth, 1)
                gate = dot(rows_k, w_map.load([expert - first_expert, k, block * OUT_N]).reshape(BLOCK_K, OUT_N), gate)
                up = dot(rows_k, w_map.load([expert - first_expert, k, width + block * OUT_N]).reshape(BLOCK_K, OUT_N), up)
        else:
            n = tl.arange(0, BLOCK_N)
            w_column = n // OUT_N * width + block * OUT_N + n % OUT_N
            b = w + (expert - first_expert).to(tl.int64) * depth * w_width + k_range[:, None] * w_width + w_column[None, :]
            gate = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            for k in range(0, depth, BLOCK_K):
                if TMA:
                    weights = w_map.load([expert - first_expert, k, block * OUT_N]).reshape(BLOCK_K, OUT_N)
                else:
                    inside = (k_range < depth - k)[:, None] & (block * OUT_N + n % OUT_N < width)[None, :]
                    weights = tl.load(b + k.to(tl.int64) * w_width, inside, other=0.0)
                gate = dot(load_depth(a + k, k, depth, 1), weights, gate)
            if GATED:
                gate, up = split_columns(gate)

        column = block * OUT_N + tl.arange(0, OUT_N)[None, :]
        live = (row < rows)[:, None] & (column < width)
        if present(bias):
            bias_row = bias + expert.to(tl.int64) * w_width + column
            gate += tl.load(bias_row, column < width).to(tl.float32)
            if GATED:
                up += tl.load(bias_row + width, column < width).to(tl.float32)
        if present(preactivation):
            kept = preactivation + pair.to(tl.int64)[:, None] * w_width + column
            tl.store(kept, gate, live)
            if GATED:
                tl.store(kept + width, up, live)
        values = activate(activation, gate, up if GATED else 1.0)
        tl.store(hidden + (first_row + row).to(tl.int64)[:, None] * width + column, values, live)


KERNEL = Kernel(
    up,
    arguments=dict(
        x="*DTYPE%16?", w="*DTYPE%16?", w_map="DTYPE[1, BLOCK_K, MAP_N]", bias="*DTYPE%16?", preactivation="*DTYPE%16?",
        hidden="*DTYPE%16", tiles="*i32%16", tile_starts="*i32", order="*i32", ids="*i32", wide_ids="i32",
        experts="i32", first_expert="i32", end_expert="i32", pairs="i32", top_k="i32", depth="i32%8?", width="i32%8?",
        activation="i32",
    ),
    variants=[{**tile, "MAP_N": int(tile["BLOCK_N"]) // (2 if tile["GATED"] else 1)} for tile in variants(TILES, GATED=[True, False])],
    keys=["DTYPE", "GATED", "ALIGNED", "BLOCK_M"],
    grid=[grid("CeilDiv(width, MAP_N)")],
    launch_arguments=["max_tiles"],
)  # fmt: skip
