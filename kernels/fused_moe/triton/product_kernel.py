"""Sorted rows times their experts' plain matrices, or the transposes: the second product and both input gradients."""

import triton
import triton.language as tl

from kernels.codegen.declaration import Kernel, variants
from kernels.common.gpu.device_functions import follow_previous_kernel, present
from kernels.fused_moe.triton import grouped
from kernels.fused_moe.triton.hopper import pipeline
from kernels.fused_moe.triton.hopper.product import large_product
from kernels.fused_moe.triton.pairs import looked_up, read_tile, weight_of


@triton.jit
def product(
    source,  # [sorted rows, depth]
    row_scales,  # [sorted rows], for 8-bit operands
    w,  # [end_expert - first_expert, depth, width], or the last two swapped if TRANSPOSED
    w_scales,  # [experts, width], for 8-bit operands; an expert's are as far from the next's as its matrix
    out,  # [sorted rows, width]
    exact_out,  # the same in float32, which a plain TRANSPOSED product fills instead unless it is null
    topk_weights,  # [pairs], which a float16 result is multiplied by; or null
    order, tiles, tile_starts, ids, wide_ids, experts, first_expert, end_expert, pairs, expert_stride, depth, width,
    FORMAT: tl.constexpr, TRANSPOSED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    BAND: tl.constexpr, SWAP: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    first_tile, tile_count = grouped.tile_range(tile_starts, first_expert, end_expert, pairs)
    blocks, depth = tl.cdiv(width, BLOCK_N), depth // 64 * 64 if FORMAT else depth  # that tells of its alignment
    if tl.program_id(0) >= tile_count * blocks:
        follow_previous_kernel(HOPPER)
        return
    tile, block = grouped.tile_and_block(tl.program_id(0), tile_count, blocks, BAND)
    expert, first_row, rows = read_tile(tiles, first_tile + tile, ids, wide_ids, experts)
    row, column = tl.arange(0, BLOCK_M)[:, None], block * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    k_range, sorted_row = tl.arange(0, BLOCK_K), (first_row + row).to(tl.int64)
    k_stride, column_stride = (1, depth) if TRANSPOSED else (width, 1)
    a = source + sorted_row * depth + k_range[None, :]
    b = w + (expert - first_expert) * expert_stride + column.to(tl.int64) * column_stride
    b += k_range[:, None] * k_stride
    follow_previous_kernel(HOPPER)
    if rows == 0:
        return
    if FORMAT:
        row_scale = tl.load(row_scales + sorted_row, row < rows)
        w_scale = tl.load(w_scales + expert * (expert_stride // 4) + column, column < width)
    if out.dtype.element_ty == tl.float16:
        weight = weight_of(topk_weights, looked_up(order, first_row + tl.minimum(row, rows - 1)), row < rows)
    total = grouped.multiply(a, row < rows, b, column < width, k_stride, depth, SWAP)
    if FORMAT:
        total = total.to(tl.float32) * row_scale * w_scale
    if out.dtype.element_ty == tl.float16:
        total *= weight
    if TRANSPOSED and not FORMAT and present(exact_out):
        tl.store(exact_out + sorted_row * width + column, total, (row < rows) & (column < width))
    else:
        tl.store(out + sorted_row * width + column, total, (row < rows) & (column < width))


_LARGE = dict(function=large_product, **pipeline.TILE)
_PLAIN = [
    *grouped.small_tiles((16, 128, 64, 4, 5), (32, 128, 64, 4, 5), (64, 128, 64, 4, 4)),
    *grouped.plain_variants(_LARGE),
]
_NARROW = grouped.small_tiles((16, 64, 128, 4, 5))  # for when the usual tiles would not fill the GPU
_BLOCK_K = "128 if FORMAT else 64"
_ROWS = f"OPERAND[1, 1, 64, {_BLOCK_K}]"
_WEIGHTS = f"OPERAND[1, 256 if TRANSPOSED else 64, ({_BLOCK_K}) if TRANSPOSED else 256]"
KERNEL = Kernel(
    product,
    arguments=dict(
        source="*OPERAND%16", source_map=_ROWS, row_scales="*fp32", w="*OPERAND%16?", w_map=_WEIGHTS,
        w_scales="*fp32%16", out="*DTYPE%16", out_map="DTYPE[1, 1, 64, 128]", exact_out="*fp32%16",
        topk_weights="*fp32", order="*i32",
        tiles="*i32%16", tile_starts="*i32", counter="*i32", ids="*i32", wide_ids="i32", experts="i32",
        first_expert="i32", end_expert="i32", pairs="i32", expert_stride="i64%64?", depth="i32%8?", width="i32%8?",
        lows_map=_ROWS, factor_map=_WEIGHTS, low_steps="i32",
    ),
    variants=[
        *variants(_PLAIN, TRANSPOSED=[False, True], NARROW=[False]),
        *variants(_NARROW, TRANSPOSED=[False], NARROW=[True]),
        *variants(grouped.eight_bit_variants(_LARGE), TRANSPOSED=[True], NARROW=[False]),
    ],
    keys=["FORMAT", "DTYPE", "TRANSPOSED", "ALIGNED", "BLOCK_M", "NARROW"],
    grid=[grouped.grid("max_tiles * CeilDiv(width, BLOCK_N)")],
    launch_arguments=["max_tiles"],
)  # fmt: skip
