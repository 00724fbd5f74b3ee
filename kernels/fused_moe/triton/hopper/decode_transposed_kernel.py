"""Sorted rows times the transposes of their experts' quantised weights: an input's gradient, with nothing expanded.

A program takes one step of the weights' rows, and goes along their columns. The sums run across threads, so unlike in
../decoding.py the unpacked weights pass through shared memory.
"""

import triton
import triton.language as tl

from kernels.codegen.declaration import Kernel, variants
from kernels.common.gpu.device_functions import follow_previous_kernel, present
from kernels.formats import rotation
from kernels.formats.decoders import WEIGHT_ONLY, decoder, unit
from kernels.formats.layout import GROUP, STRIP, WORD_STRIDE, words_per_group
from kernels.fused_moe.triton import decoding
from kernels.fused_moe.triton.decoding import WARPS
from kernels.fused_moe.triton.pairs import read_tile
from kernels.fused_moe.triton.thin.parts import dot, low_rank_product, open_matrix


@triton.jit
def _right_operand(registers, scale, DTYPE: tl.constexpr, PTX: tl.constexpr):
    """A quarter of a step as [columns, 64]. Each group has two runs of 8 slots, which spreads them over the banks."""
    # Axes: warp and column set, group, column, half, the register's highest bit, its others.
    weights = decoding.joined(registers, PTX).reshape(WARPS * 32, 4, 16).to(tl.float32) * scale[:, :, None]
    return weights.to(DTYPE).reshape(WARPS * 8, 4, 4, 2, 2, 4).permute(0, 2, 4, 1, 5, 3).reshape(WARPS * STRIP, 64)


@triton.jit
def _by_group(sums):
    """The 16 slots of each group in a quarter's sums. Each thread holds some of all, so nothing moves."""
    even, odd = sums.reshape(sums.shape[0], 2, 2, 2, 8).permute(0, 1, 4, 2, 3).reshape(sums.shape[0], 16, 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    return first, second, third, fourth


@triton.jit
def _slots_to_rows(weights, QUARTER: tl.constexpr, FORMAT: tl.constexpr):
    """[16, GROUP]: what a slot's sum adds to each row of its group."""
    slot, row = 16 * QUARTER + tl.arange(0, 16)[:, None], tl.arange(0, GROUP)[None, :]
    if rotation.is_rotated(FORMAT):
        return rotation.inverse(row, slot, 0.125).to(tl.float32)
    else:
        return tl.where(decoder(FORMAT).row_in_slot(slot, weights, FORMAT) == row, 1.0, 0.0)


@triton.jit
def decode_transposed(
    source,  # [sorted rows, strips * STRIP]
    weights,  # [experts, expert_words]
    out,  # [sorted rows, groups * GROUP]
    exact_out,  # the same in float32, which is filled instead unless it is null
    lows,  # [sorted rows, rank]; their product with an adapter's factor is added
    factor,  # [experts, groups * GROUP, rank], where the rank may be 0
    rank, tiles, expert_words, tails_offset, columns_offset, groups, strips,
    FORMAT: tl.constexpr, BLOCK_M: tl.constexpr, PTX: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = out.dtype.element_ty
    steps = tl.cdiv(groups, 4)
    step = tl.program_id(0) % steps
    follow_previous_kernel(HOPPER)
    expert, first_row, rows = read_tile(tiles, tl.program_id(0) // steps, tiles, 0, 0)
    if rows == 0:
        return
    live, row = tl.arange(0, BLOCK_M)[:, None] < rows, (first_row + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
    column, width = tl.arange(0, WARPS * STRIP)[None, :], strips * STRIP
    weights += expert.to(tl.int64) * expert_words
    thread, four = tl.arange(0, WARPS * 32)[:, None], tl.arange(0, 4)[None, :]
    sizes, codes = (groups, strips, tails_offset, columns_offset), decoding.code_kind(weights, FORMAT)
    zeros = tl.zeros((BLOCK_M, 64), tl.float32)
    totals = zeros, zeros, zeros, zeros
    for CODES in tl.static_range(decoder(FORMAT).CODE_KINDS):
        if codes == CODES:
            for strip in range(0, strips, WARPS):
                words, tails, parameters = decoding.open_columns(weights, sizes, strip, thread, four, FORMAT)
                packed = ()
                for i in tl.static_range(words_per_group(FORMAT)):
                    packed += (tl.load(words + (step * words_per_group(FORMAT) + i) * WORD_STRIDE),)
                tail, scale = decoding.load_tail(tails, step, FORMAT), tl.load(parameters) * (1 / unit(FORMAT))
                constants = decoder(FORMAT).load_constants(weights, parameters, thread, four, strips, FORMAT)
                scaling = decoder(FORMAT).group_scaling(packed, tail, constants, groups - 4 * step, FORMAT, PTX)
                registers = decoder(FORMAT).unpack(packed, tail, constants, scaling, FORMAT, CODES, PTX)
                place = strip * STRIP + column
                left, sums = tl.load(source + row * width + place, live & (place < width), other=0.0), ()
                for i in tl.static_range(4):
                    sums += (tl.dot(left, _right_operand(registers[8 * i : 8 * i + 8], scale, DTYPE, PTX), totals[i]),)
                totals = sums

    quarters = [(_by_group(totals[i]), _slots_to_rows(weights, i, FORMAT).to(DTYPE)) for i in (0, 1, 2, 3)]
    for group in tl.static_range(4):
        values, channel = zeros, (4 * step + group) * GROUP + tl.arange(0, GROUP)[None, :]
        if rank > 0:
            factors = factor + (expert.to(tl.int64) * groups * GROUP + channel) * rank
            matrix = open_matrix(factors, channel < groups * GROUP, 1, rank, 16)
            values = low_rank_product(lows + row * rank, live, matrix, rank, DTYPE)
        for i in tl.static_range(4):
            values = dot(quarters[i][0][group], quarters[i][1], values, DTYPE, 2)
        place = row * (groups * GROUP) + channel
        if present(exact_out):
            tl.store(exact_out + place, values, live & (4 * step + group < groups))
        else:
            tl.store(out + place, values, live & (4 * step + group < groups))


KERNEL = Kernel(
    decode_transposed,
    arguments=dict(
        source="*DTYPE%16", weights="*i32%16", out="*DTYPE%16", exact_out="*fp32%16", lows="*fp32%16",
        factor="*fp32%16", rank="i32%8", tiles="*i32%16",
        expert_words="i32%32", tails_offset="i32%32", columns_offset="i32%32", groups="i32", strips="i32",
    ),
    variants=variants(
        [dict(FORMAT=format, num_stages=3 if words_per_group(format) <= 8 else 2) for format in WEIGHT_ONLY],
        [dict(DTYPE="bf16", BLOCK_M=64, PTX=True, num_warps=4, only_arch=90)],
    ),
    keys=["FORMAT"],
    grid=["max_tiles * CeilDiv(groups, 4)"],
    launch_arguments=["max_tiles"],
    options=dict(enable_fp_fusion=False),
)  # fmt: skip
