"""The first product on plain weights: gathers tokens, multiplies, adds the bias and activates."""

import triton
import triton.language as tl

from kernels.activations import activate
from kernels.codegen.declaration import Kernel, variants
from kernels.common.gpu.device_functions import follow_previous_kernel
from kernels.fused_moe.triton import grouped
from kernels.fused_moe.triton.epilogue import epilogue, keep_by_pointer
from kernels.fused_moe.triton.grouped import split_columns
from kernels.fused_moe.triton.hopper import pipeline
from kernels.fused_moe.triton.hopper.up import large_up
from kernels.fused_moe.triton.pairs import looked_up, read_tile


@triton.jit
def up(
    x,  # [tokens, depth]
    x_scales,  # [tokens], for 8-bit operands
    w,  # [end_expert - first_expert, depth, width, or twice that if GATED]; in 8 bits, the last two are swapped
    w_scales,  # as in product_kernel.py
    bias,  # [experts, as w] or null
    preactivation,  # [sorted rows, as w] or null
    hidden,  # [sorted rows, width]
    tiles, tile_starts, order, ids, wide_ids, experts, first_expert, end_expert, pairs, top_k, expert_stride, depth,
    width, activation, parameter_a, parameter_b,
    FORMAT: tl.constexpr, GATED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    BAND: tl.constexpr, SWAP: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    depth = depth // 64 * 64 if FORMAT else depth  # that tells of its alignment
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
    token = (looked_up(order, first_row + tl.where(row < rows, row, 0)) // top_k).to(tl.int64)[:, None]
    w_column, stored = n // OUT_N * width + block * OUT_N + n % OUT_N, block * OUT_N + n % OUT_N < width
    k_stride, column_stride = (1, depth) if FORMAT else (w_width, 1)
    a = x + token * depth + k_range[None, :]
    b = (
        w
        + (expert - first_expert) * expert_stride
        + k_range[:, None] * k_stride
        + w_column.to(tl.int64) * column_stride
    )
    if FORMAT:
        x_scale = tl.load(x_scales + token)
        w_scale = tl.load(w_scales + expert * (expert_stride // 4) + w_column, stored)
    gate = grouped.multiply(a, (row < rows)[:, None], b, stored, k_stride, depth, SWAP)
    if FORMAT:
        gate = gate.to(tl.float32) * x_scale * w_scale
    gate, up = split_columns(gate) if GATED else (gate, gate)

    column = block * OUT_N + tl.arange(0, OUT_N)[None, :]
    sorted_row, live = (first_row + row).to(tl.int64)[:, None], (row < rows)[:, None] & (column < width)
    layer = bias, preactivation, width, GATED, (activation, parameter_a, parameter_b)
    values, _ = epilogue(layer, expert, column, gate, up, keep_by_pointer, (sorted_row, live))
    tl.store(hidden + sorted_row * width + column, values, live)


_LARGE = dict(function=large_up, **pipeline.TILE)
_USUAL = [
    *grouped.small_tiles((16, 128, 64, 4, 5)),
    *grouped.plain_variants(_LARGE),
    *grouped.eight_bit_variants(_LARGE),
]
# Memory serves longer pieces of a row faster, and a gated tile reads two.
_WIDE = grouped.small_tiles((16, 256, 64, 8, 5), (32, 256, 64, 8, 3), (64, 256, 64, 8, 4))
_ROWS, _WEIGHTS = "OPERAND[1, 1, 64, 128 if FORMAT else 64]", "OPERAND[1, 128 if FORMAT else 64, 128]"
_RESULTS = "DTYPE[1, 1, 64, 128]"
KERNEL = Kernel(
    up,
    arguments=dict(
        x="*OPERAND%16?", sorted_x_map=_ROWS, x_scales="*fp32", w="*OPERAND%16?", w_map=_WEIGHTS,
        w_scales="*fp32%16", bias="*DTYPE%16?", preactivation="*DTYPE%16?", kept_gate_map=_RESULTS,
        kept_up_map=_RESULTS, hidden="*DTYPE%16", hidden_map=_RESULTS, tiles="*i32%16", tile_starts="*i32",
        order="*i32", counter="*i32", ids="*i32", wide_ids="i32", experts="i32", first_expert="i32", end_expert="i32",
        pairs="i32", top_k="i32", expert_stride="i64%64?", depth="i32%8?", width="i32%8?", **activate.ARGUMENTS,
        lows_map=_ROWS, factor_map=_WEIGHTS, low_steps="i32",
    ),
    variants=variants([*variants(_WIDE, WIDE=[True]), *variants(_USUAL, WIDE=[False])], GATED=[True, False]),
    keys=["FORMAT", "DTYPE", "GATED", "ALIGNED", "BLOCK_M", "WIDE"],
    grid=[grouped.grid("max_tiles * CeilDiv(width, BLOCK_N / (1 + GATED))")],
    launch_arguments=["max_tiles"],
)  # fmt: skip
