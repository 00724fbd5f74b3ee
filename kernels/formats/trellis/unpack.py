"""See ../decoders.py. A window's hash, masked, is already two float16: levels times 2^-20, some of them subnormal."""

from typing import Any

import numpy as np
import triton
import triton.language as tl

from kernels.codegen.tables import formats
from kernels.formats import rotation, windows
from kernels.formats.half_pairs import funnel, halves, leading_zeros, lifted, multiply_add
from kernels.formats.layout import GROUP, ROWS, STRIP, WORD_STRIDE, first_word, words_per_group
from kernels.formats.tails import own_planes
from kernels.formats.windows import BOTH

_LEVEL_UNIT = tl.constexpr(2.0**20)  # a masked half times this is its level
_GAIN_UNIT = tl.constexpr(2.0**10)  # gains are times this, the most that keeps them within float16
HEADROOM, CODE_KINDS = tl.constexpr(2.0**24 * _GAIN_UNIT.value / _LEVEL_UNIT.value), tl.constexpr(1)
own_tails, load_constants = own_planes, windows.no_constants

_LEVEL_BITS = tl.constexpr(formats.TRELLIS_LEVEL_MASK * BOTH.value)
_LAST_GAIN_BIT = tl.constexpr(1 << 32 - len(formats.TRELLIS_GAINS))  # once set, it limits the leading zeros
# A byte for each gain: bits 7 to 14 of its float16, which has no others.
_GAIN_HALVES = (np.float16(formats.TRELLIS_GAINS) * np.float16(_GAIN_UNIT.value)).view(np.uint16)
_GAIN_BYTES = tl.constexpr(int.from_bytes((_GAIN_HALVES >> 7).astype(np.uint8).tobytes(), "little"))


def decodes(row: Any) -> bool:
    gains_fit = not (_GAIN_HALVES & 127).any()
    return gains_fit and row.rotation == GROUP.value and 0 < row.window_bits <= 16 and not row.tail_bytes


@triton.constexpr_function
def _window_bits(format: int) -> int:
    return ROWS[format].window_bits


@triton.constexpr_function
def _multiplier(format: int) -> int:
    return ROWS[format].multiplier


@triton.jit
def _window(word, following, START: tl.constexpr, FORMAT: tl.constexpr, PTX: tl.constexpr):
    """In two instructions or fewer. The shift that brings one window to the bottom may bring another to the top."""
    BITS: tl.constexpr = _window_bits(FORMAT)
    word, following = word.to(tl.uint32, bitcast=True), following.to(tl.uint32, bitcast=True)
    if START + BITS == 32:
        return word & (1 << BITS) - 1
    elif START + BITS > 32:
        return funnel(word, following, START + BITS - 32, PTX) & (1 << BITS) - 1
    elif START > 0 and START < BITS and (32 - BITS) % words_per_group(FORMAT) == 0:
        return funnel(word, following, START, PTX) >> 32 - BITS
    else:
        return lifted(word, START, PTX) >> 32 - BITS


@triton.jit
def _levels(window, FORMAT: tl.constexpr):
    return (window * _multiplier(FORMAT) & _LEVEL_BITS).to(tl.int32, bitcast=True)


@triton.jit
def _gain(word, PTX: tl.constexpr):
    """A group's, from its first word, in both halves."""
    zeros = leading_zeros(word.to(tl.uint32, bitcast=True) | _LAST_GAIN_BIT, PTX)
    return ((tl.cast(_GAIN_BYTES, tl.uint64) >> (8 * zeros).to(tl.uint64)).to(tl.int32) & 255) * (BOTH << 7)


@triton.jit
def row_in_slot(slot, weights, FORMAT: tl.constexpr):
    return slot


@triton.jit
def group_scaling(words, tail, constants, groups_left, FORMAT: tl.constexpr, PTX: tl.constexpr):
    return _gain(words[0], PTX)


@triton.jit
def unpack(words, tail, constants, scaling, FORMAT: tl.constexpr, CODES: tl.constexpr, PTX: tl.constexpr):
    WORDS: tl.constexpr = len(words)
    registers = ()
    for start in tl.static_range(0, 32 * WORDS, WORDS):
        window = _window(words[start // 32], words[(start // 32 + 1) % WORDS], start % 32, FORMAT, PTX)
        registers += (multiply_add(_levels(window, FORMAT), scaling, 0, PTX),)  # exact: 7 significant bits by 4
    return registers


@triton.jit
def dequantize(words, scales, out, first_group, column, groups, width, FORMAT: tl.constexpr, PTX: tl.constexpr):
    """Four groups from `first_group` on. The tensor cores turn them back, exactly: all sums are integers below 2^15."""
    WORDS: tl.constexpr = words_per_group(FORMAT)
    row, j = tl.arange(0, GROUP)[:, None], tl.arange(0, GROUP // 2)
    for_even = rotation.inverse(row, 2 * j[None, :], _LEVEL_UNIT / _GAIN_UNIT)
    for_odd = tl.where(row % 2 == 0, for_even, -for_even)
    start, scale = j[:, None] * WORDS, tl.load(scales + column, column < width) * 0.125
    strip = tl.minimum(column // STRIP, (width - 1) // STRIP)  # spare columns repeat the last, and need no masks
    for group in range(first_group, tl.minimum(first_group + 4, groups)):
        place = first_word(strip * groups + group, column % STRIP // 4, FORMAT) + column % 4
        stream = words.to(tl.pointer_type(tl.uint32)) + tl.max_contiguous(tl.multiple_of(place, (1, 4)), (1, 4))
        word = tl.load(stream + start // 32 * WORD_STRIDE)
        following = tl.load(stream + (start // 32 + 1) % WORDS * WORD_STRIDE)
        even, odd = halves(_levels(funnel(word, following, start % 32, PTX) >> 32 - _window_bits(FORMAT), FORMAT), PTX)
        gain = halves(_gain(tl.load(stream), PTX), PTX)[0].to(tl.float32)
        values = tl.dot(for_odd, odd, tl.dot(for_even, even)) * gain * scale
        tl.store(out + (tl.cast(group, tl.int64) * GROUP * width + column) + row * width, values, column < width)
