"""The first product on plain weights: gathers tokens, multiplies, adds the bias and activates."""

import triton
import triton.language as tl

from kernels.codegen.declaration import Kernel, variants
from kernels.common.device_functions import follow_previous_kernel, prefetch, present
from kernels.fused_moe import grouped
from kernels.fused_moe.activations import activate
from kernels.fused_moe.grouped import dot, split_columns, tile
from kernels.fused_moe.hopper import pipeline
from kernels.fused_moe.hopper.up import large_up
from kernels.fused_moe.pairs import pair_in, read_tile


@triton.jit
def up(
    x,  # [tokens, depth]
    w,  # [end_expert - first_expert, depth, width, or twice that if GATED]
    bias,  # [experts, as w] or null
    preactivation,  # [pairs, as w] or null
    hidden,  # [sorted rows, width]
    tiles, tile_starts, order, ids, wide_ids, experts, first_expert, end_expert, pairs, top_k, depth, width, activation,
    next_weights, next_expert_bytes,
    ahead,  # bytes at the start of an expert's next_weights that its tile brings into L2
    GATED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BAND: tl.constexpr,
    HOPPER: tl.constexpr,
):  # fmt: skip
    follow_previous_kernel(HOPPER)
    first_tile, tile_count = grouped.tile_range(tile_starts, first_expert, end_expert, pairs)
    OUT_N: tl.constexpr = BLOCK_N // (1 + GATED)
    blocks, w_width = tl.cdiv(width, OUT_N), width * (1 + GATED)
    if tl.program_id(0) >= tile_count * blocks:
        return
    tile, block = grouped.tile_and_block(tl.program_id(0), tile_count, blocks, BAND)
    expert, first_row, rows = read_tile(tiles, first_tile + tile, ids, wide_ids, experts)
    if rows == 0:
        return
    row, k_range, n = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_N)[None, :]
    pair = pair_in(order, first_row + tl.where(row < rows, row, 0))
    a = x + (pair // top_k).to(tl.int64)[:, None] * depth + k_range[None, :]
    b = w + (expert - first_expert).to(tl.int64) * depth * w_width + k_range[:, None] * w_width
    b += n // OUT_N * width + block * OUT_N + n % OUT_N
    gate = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(0, depth, BLOCK_K):
        inside = k_range < depth - k
        stored = inside[:, None] & (block * OUT_N + n % OUT_N < width)
        weights = tl.load(b + tl.cast(k, tl.int64) * w_width, stored, other=0.0)
        gate = dot(tl.load(a + k, (row < rows)[:, None] & inside[None, :], other=0.0), weights, gate)
    if ahead > 0:
        # With a handful of programs, memory would idle until the second product got going.
        thread, size = tl.arange(0, 128), ahead // (16 * blocks) & -16
        start = next_weights + expert.to(tl.int64) * next_expert_bytes + (thread // 8 * blocks + block) * size
        prefetch(start, size, (thread % 8 == 0) & (size > 0), HOPPER)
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


_TILES = [
    tile(16, 128, 64, warps=4, stages=5),
    tile(64, 128, 64, warps=4, stages=4),
    dict(function=large_up, BAND=8, **pipeline.TILE),
    tile(128, 128, 64, warps=8, stages=3),
]
KERNEL = Kernel(
    up,
    arguments=dict(
        x="*DTYPE%16?", w="*DTYPE%16?", w_map="DTYPE[1, 64, 128]", bias="*DTYPE%16?",
        preactivation="*DTYPE%16?", hidden="*DTYPE%16", hidden_map="DTYPE[1, 64, 128]",
        tiles="*i32%16", tile_starts="*i32", order="*i32", ids="*i32", wide_ids="i32", experts="i32",
        first_expert="i32", end_expert="i32", pairs="i32", top_k="i32", depth="i32%8?", width="i32%8?",
        activation="i32", next_weights="*i8", next_expert_bytes="i64", ahead="i32",
    ),
    variants=variants([*variants(_TILES, grouped.SIXTEEN_BITS), *grouped.GENERAL_TILES], GATED=[True, False]),
    keys=["DTYPE", "GATED", "ALIGNED", "BLOCK_M"],
    grid=[grouped.grid("max_tiles * CeilDiv(width, BLOCK_N / (1 + GATED))")],
    launch_arguments=["max_tiles"],
)  # fmt: skip
