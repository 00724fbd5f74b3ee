"""See ../decoders.py."""

from typing import Any

import triton
import triton.language as tl

from kernels.formats.half_pairs import multiply_add, pick_bytes
from kernels.formats.layout import FLOAT16, SCALE_TYPE_FIELD, STRIP, WORD_STRIDE, tail_words, words_per_group
from kernels.formats.windows import half_word_tails, has_integer_levels, level, no_constants, scales, shifted, windows

HEADROOM, CODE_KINDS = tl.constexpr(32768.0), tl.constexpr(1)  # its scales are at most 1 in magnitude


def decodes(row: Any) -> bool:
    return has_integer_levels(row) and row.words in (8, 16) and row.scale_bits in (0, 16, 32) and not row.spare_bits


@triton.jit
def _from_16_bits(bits, dtype):
    """The low 16 bits, as the float16 or bfloat16 that they are."""
    as_float16 = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return tl.where(dtype == FLOAT16, as_float16, (bits << 16).to(tl.float32, bitcast=True))


@triton.jit
def row_in_slot(slot, weights, FORMAT: tl.constexpr):
    IN_HALF: tl.constexpr = 32 // words_per_group(FORMAT)  # rows in half a word
    register, half = slot // 2, slot % 2
    return register // IN_HALF * (2 * IN_HALF) + half * IN_HALF + register % IN_HALF


@triton.jit
def own_tails(tails, column_set, four, FORMAT: tl.constexpr):
    if tail_words(FORMAT) == STRIP:
        return tails + (column_set * 4 + four)
    else:
        return half_word_tails(tails, column_set, four, FORMAT)


@triton.jit
def load_constants(weights, parameters, thread, four, strips, FORMAT: tl.constexpr):
    if tail_words(FORMAT):
        return 1.0 / tl.load(parameters), tl.load(weights + SCALE_TYPE_FIELD), thread & 3
    else:
        return no_constants(weights, parameters, thread, four, strips, FORMAT)


@triton.jit
def group_scaling(words, tail, constants, groups_left, FORMAT: tl.constexpr, PTX: tl.constexpr):
    if tail_words(FORMAT):
        normaliser, scale_type, group = constants
        if tail_words(FORMAT) == STRIP:
            scale = tail.to(tl.float32, bitcast=True)
        else:
            scale = _from_16_bits(tail.to(tl.int32), scale_type)
        scale = tl.where(group < groups_left, scale * normaliser, 0.0)  # another strip's might overflow
    else:
        scale = constants[0]
    return scales(scale, words_per_group(FORMAT) // 2, HEADROOM, PTX)


@triton.jit
def unpack(words, tail, constants, scaling, FORMAT: tl.constexpr, CODES: tl.constexpr, PTX: tl.constexpr):
    BITS: tl.constexpr = words_per_group(FORMAT) // 2
    scale, offset = scaling
    registers = ()
    for i in tl.static_range(len(words)):
        if BITS == 4:
            for j in tl.static_range(4):
                bits = shifted(words[i], 8) if j >= 2 else words[i]
                registers += (windows(bits, j % 2 * 4, j % 2 * 4, 4, scale, offset, PTX),)
        else:
            for j in tl.static_range(2):
                registers += (multiply_add(pick_bytes(words[i], 0, 0x4240 + j * 0x101, PTX), scale, offset, PTX),)
    return registers


@triton.jit
def dequantize(source, out, live, column, strips, width, FORMAT: tl.constexpr):
    weights, words, tails, parameters = source
    if tail_words(FORMAT) == 0:
        scale = tl.load(parameters, live)
    elif tail_words(FORMAT) == STRIP:
        scale = tl.load(tails + column % STRIP, live).to(tl.float32, bitcast=True)
    else:
        bits = tl.load(tails + column % STRIP // 2, live) >> (column % 2 * 16)
        scale = _from_16_bits(bits, tl.load(weights + SCALE_TYPE_FIELD))
    BITS: tl.constexpr = words_per_group(FORMAT) // 2
    for first in range(0, words_per_group(FORMAT), 4):
        packed = [tl.load(words + (first + i) * WORD_STRIDE, live) for i in (0, 1, 2, 3)]
        for row in tl.static_range(128 // BITS):
            value = level(packed[row * BITS // 32], row * BITS % 32, BITS) * scale
            tl.store(out + (first * (32 // BITS) + row) * width, value, live)
