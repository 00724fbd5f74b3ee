"""See ../decoders.py. A window's hash, masked, is already two float16: levels times 2^-20, some of them subnormal."""

from typing import Any

import numpy as np
import triton
import triton.language as tl

from kernels.codegen.tables import formats
from kernels.formats import rotation, windows
from kernels.formats.half_pairs import funnel, halves, leading_zeros, lifted, multiply_add
from kernels.formats.layout import GROUP, ROWS, STRIP, WORD_STRIDE, first_word, words_per_group
from kernels.formats.windows import BOTH

_GAIN_UNIT = 2.0**10  # the most that keeps a gain within float16
HEADROOM, CODE_KINDS = tl.constexpr(2.0**4 * _GAIN_UNIT), tl.constexpr(1)
own_tails, load_constants = windows.half_word_tails, windows.no_constants

_LEVEL_BITS = tl.constexpr(formats.TRELLIS_LEVEL_MASK * BOTH.value)
_LAST_GAIN = tl.constexpr(len(formats.TRELLIS_GAINS) - 1)
# A byte for each gain: bits 7 to 14 of its float16, which has no others.
_GAIN_BYTES = tl.constexpr(
    sum(
        int(np.float16(gain * _GAIN_UNIT).view(np.uint16)) >> 7 << 8 * i for i, gain in enumerate(formats.TRELLIS_GAINS)
    )
)


def decodes(row: Any) -> bool:
    return row.rotation == GROUP.value and 0 < row.window_bits <= 16 and not row.tail_bytes


@triton.constexpr_function
def _window_bits(format: int) -> int:
    return ROWS[format].window_bits


@triton.constexpr_function
def _multiplier(format: int) -> int:
    return ROWS[format].multiplier


@triton.jit
def _pair(window, gain, FORMAT: tl.constexpr, PTX: tl.constexpr):
    """Exact, since a level has 7 significant bits and a gain 4."""
    levels = window * _multiplier(FORMAT) & _LEVEL_BITS
    return multiply_add(levels.to(tl.int32, bitcast=True), gain, 0, PTX)


@triton.jit
def _gain(word, PTX: tl.constexpr):
    """A group's, from its first word, in both halves."""
    zeros = leading_zeros(word.to(tl.uint32, bitcast=True) | 1 << 31 - _LAST_GAIN, PTX)
    return ((_GAIN_BYTES >> (8 * zeros).to(tl.uint64)).to(tl.int32) & 255) * (BOTH << 7)


@triton.jit
def row_in_slot(slot, weights, FORMAT: tl.constexpr):
    return slot


@triton.jit
def group_scaling(words, tail, constants, groups_left, FORMAT: tl.constexpr, PTX: tl.constexpr):
    return _gain(words[0], PTX)


@triton.jit
def unpack(words, tail, constants, scaling, FORMAT: tl.constexpr, CODES: tl.constexpr, PTX: tl.constexpr):
    BITS: tl.constexpr = _window_bits(FORMAT)
    STRIDE: tl.constexpr = len(words)
    words = [word.to(tl.uint32, bitcast=True) for word in words]
    registers = ()
    for j in tl.static_range(32):
        word, following = words[j * STRIDE // 32], words[(j * STRIDE // 32 + 1) % STRIDE]
        if j * STRIDE % 32 + BITS == 32:
            window = word & (1 << BITS) - 1
        elif j * STRIDE % 32 + BITS < 32:
            window = lifted(word, j * STRIDE % 32, PTX) >> 32 - BITS
        else:
            window = funnel(word, following, j * STRIDE % 32, PTX) >> 32 - BITS
        registers += (_pair(window, scaling, FORMAT, PTX),)
    return registers


@triton.jit
def dequantize(words, scales, out, first_group, column, groups, width, FORMAT: tl.constexpr, PTX: tl.constexpr):
    """Four groups from `first_group` on. The tensor cores turn them back, exactly: all sums are integers below 2^21."""
    WORDS: tl.constexpr = words_per_group(FORMAT)
    row, j = tl.arange(0, GROUP)[:, None], tl.arange(0, GROUP // 2)
    UNIT: tl.constexpr = 2.0**24 / HEADROOM
    even = (rotation.inverse_signs(row, 2 * j[None, :]) * UNIT).to(tl.float16)
    odd = (rotation.inverse_signs(row, 2 * j[None, :] + 1) * UNIT).to(tl.float16)
    start, scale = j[:, None] * WORDS, tl.load(scales + column, column < width) * 0.125
    strip = tl.minimum(column // STRIP, (width - 1) // STRIP)  # spare columns repeat the last, and need no masks
    for group in range(first_group, tl.minimum(first_group + 4, groups)):
        place = first_word(strip * groups + group, column % STRIP // 4, FORMAT) + column % 4
        stream = words.to(tl.pointer_type(tl.uint32)) + tl.max_contiguous(tl.multiple_of(place, (1, 4)), (1, 4))
        high, low = (
            tl.load(stream + start // 32 * WORD_STRIDE),
            tl.load(stream + (start // 32 + 1) % WORDS * WORD_STRIDE),
        )
        window = funnel(high, low, start % 32, PTX) >> 32 - _window_bits(FORMAT)
        first, second = halves(_pair(window, _gain(tl.load(stream), PTX), FORMAT, PTX), PTX)
        values = tl.dot(odd, second, tl.dot(even, first)) * scale
        tl.store(out + (tl.cast(group, tl.int64) * GROUP * width + column) + row * width, values, column < width)
