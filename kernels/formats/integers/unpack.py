"""See ../decoders.py."""

from typing import Any

import triton
import triton.language as tl

from kernels.formats.half_pairs import multiply_add, pick_bytes, twice
from kernels.formats.layout import FLOAT16, FLOAT32, ROWS, SCALE_TYPE_FIELD, WORD_STRIDE, words_per_group
from kernels.formats.tails import load_normaliser, load_planes, normalised, own_planes
from kernels.formats.windows import BOTH, has_plain_fields, level, no_constants, scales, shifted, windows

HEADROOM, CODE_KINDS = tl.constexpr(32768.0), tl.constexpr(1)  # its scales are at most 1 in magnitude
own_tails = own_planes


def decodes(row: Any) -> bool:
    tails = [(16, row.words), (32, row.words), (64, row.words), (0, 0), (16, 0), (32, 0)]
    known = (row.scale_bits, row.zero_point_bits) in tails and not row.spare_bits
    return has_plain_fields(row) and row.words in (8, 16) and known


@triton.constexpr_function
def _scale_bits(format: int) -> int:
    return ROWS[format].scale_bits


@triton.constexpr_function
def _has_zero_points(format: int) -> bool:
    return bool(ROWS[format].zero_point_bits)


@triton.jit
def _from_16_bits(bits, dtype):
    """The low 16 bits, as the float16 or bfloat16 that they are."""
    as_float16 = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return tl.where(dtype == FLOAT16, as_float16, (bits << 16).to(tl.float32, bitcast=True))


@triton.jit
def _scale(tail, half, dtype, FORMAT: tl.constexpr):
    if _scale_bits(FORMAT) == 16:
        return _from_16_bits(tail[0].to(tl.int32), dtype)
    elif _scale_bits(FORMAT) == 32:
        return tl.where(
            dtype == FLOAT32, tail[0].to(tl.float32, bitcast=True), _from_16_bits(tail[0] >> 16 * half, dtype)
        )
    else:
        return tl.where(half == 0, tail[0], tail[1]).to(tl.float32, bitcast=True)


@triton.jit
def _zero_point(tail, half, BITS: tl.constexpr):
    return tail[len(tail) - 1].to(tl.int32) >> BITS * half & (1 << BITS) - 1


@triton.jit
def row_in_slot(slot, weights, FORMAT: tl.constexpr):
    IN_HALF: tl.constexpr = 32 // words_per_group(FORMAT)  # rows in half a word
    register, half = slot // 2, slot % 2
    return register // IN_HALF * (2 * IN_HALF) + half * IN_HALF + register % IN_HALF


@triton.jit
def load_constants(weights, parameters, thread, four, strips, FORMAT: tl.constexpr):
    if _scale_bits(FORMAT):
        return load_normaliser(weights, parameters, thread, four, strips, FORMAT), tl.load(weights + SCALE_TYPE_FIELD)
    else:
        return no_constants(weights, parameters, thread, four, strips, FORMAT)


@triton.jit
def group_scaling(words, tail, constants, groups_left, FORMAT: tl.constexpr, PTX: tl.constexpr):
    """For each half, its scale and what is added. The compiler merges two that are the same."""
    BITS: tl.constexpr = words_per_group(FORMAT) // 2
    halves = ()
    for half in tl.static_range(2):
        if _scale_bits(FORMAT):
            normaliser, scale_type = constants
            scale = normalised(_scale(tail, half, scale_type, FORMAT), normaliser, groups_left)
        else:
            scale = constants[0]
        if _has_zero_points(FORMAT):
            halves += ((twice(scale * HEADROOM, PTX), (_zero_point(tail, half, BITS) | 0x8000) * BOTH),)
        else:
            halves += (scales(scale, BITS, HEADROOM, PTX),)
    return halves


@triton.jit
def _centred(windows, AT: tl.constexpr, scale, minus_zero_point, PTX: tl.constexpr):
    """In two steps, because a zero point times the scale would be rounded, and that would bias the whole group."""
    return multiply_add(multiply_add(windows, (15 - AT << 10) * BOTH, minus_zero_point, PTX), scale, 0, PTX)


@triton.jit
def unpack(words, tail, constants, scaling, FORMAT: tl.constexpr, CODES: tl.constexpr, PTX: tl.constexpr):
    BITS: tl.constexpr = words_per_group(FORMAT) // 2
    registers = ()
    for i in tl.static_range(len(words)):
        scale, offset = scaling[i // BITS]
        for j in tl.static_range(16 // BITS):
            if BITS == 4:
                bits = shifted(words[i], 8) if j >= 2 else words[i]
                if _has_zero_points(FORMAT):
                    registers += (_centred(bits & (15 << j % 2 * 4) * BOTH, j % 2 * 4, scale, offset, PTX),)
                else:
                    registers += (windows(bits, j % 2 * 4, j % 2 * 4, 4, scale, offset, PTX),)
            else:
                bits = pick_bytes(words[i], 0, 0x4240 + j * 0x101, PTX)
                if _has_zero_points(FORMAT):
                    registers += (_centred(bits, 0, scale, offset, PTX),)
                else:
                    registers += (multiply_add(bits, scale, offset, PTX),)
    return registers


@triton.jit
def dequantize(source, out, live, column, strips, width, FORMAT: tl.constexpr):
    weights, words, tails, parameters = source
    BITS: tl.constexpr = words_per_group(FORMAT) // 2
    tail, scale_type = load_planes(tails, column, live, FORMAT), tl.load(weights + SCALE_TYPE_FIELD)
    column_scale = tl.load(parameters, live)
    for first in range(0, words_per_group(FORMAT), 4):
        packed, half = [tl.load(words + (first + i) * WORD_STRIDE, live) for i in (0, 1, 2, 3)], first // BITS
        scale = _scale(tail, half, scale_type, FORMAT) if _scale_bits(FORMAT) else column_scale
        if _has_zero_points(FORMAT):
            zero_point = (_zero_point(tail, half, BITS) - (1 << BITS - 1)).to(tl.float32)
        for row in tl.static_range(128 // BITS):
            value = level(packed[row * BITS // 32], row * BITS % 32, BITS)
            if _has_zero_points(FORMAT):
                value -= zero_point
            tl.store(out + (first * (32 // BITS) + row) * width, value * scale, live)
