"""What the formats share for unpacking a column's group of 64 weights into 32 registers, without leaving the thread.

A window of bits, masked where it lies, is a float16 subnormal: window * 2^(bit - 24). One packed multiply-add then
applies the group's scale L and subtracts the zero point. Ten mantissa bits hold several windows, so few shifts are
needed. The result is level * L * HEADROOM * 2^-24, where a format's HEADROOM is the largest power of two that keeps
L times it within float16. Slot 2 * register + half holds the row that the format's `row_in_slot` gives.
"""

from typing import Any

import triton
import triton.language as tl

from kernels.formats.half_pairs import multiply_add, twice
from kernels.formats.layout import WORD_STRIDE, words_per_group

BOTH = tl.constexpr(0x10001)


def has_plain_fields(row: Any) -> bool:
    """Whether a weight is a field of bits times a scale of its own column."""
    return not (row.record_scale_bits or row.rotation or row.window_bits)


def has_windows(row: Any) -> bool:
    return has_plain_fields(row) and not row.zero_point_bits


@triton.jit
def no_constants(weights, parameters, thread, four, strips, FORMAT: tl.constexpr):
    return ((four * 0 + 1).to(tl.float32),)


@triton.jit
def scales(scale, BITS: tl.constexpr, HEADROOM: tl.constexpr, PTX: tl.constexpr):
    """L * HEADROOM as a float16 pair, and minus the zero point of a BITS-wide window times that."""
    scale = twice(scale.to(tl.float32) * HEADROOM, PTX)
    return scale, _times(scale, (0x8000 | 1 << BITS - 1) * BOTH - (1 << 32), PTX)


@triton.jit
def _times(pair, FACTOR_BITS: tl.constexpr, PTX: tl.constexpr):
    return multiply_add(pair, FACTOR_BITS, 0, PTX)


@triton.jit
def windows(bits, LOW: tl.constexpr, HIGH: tl.constexpr, BITS: tl.constexpr, scale, offset, PTX: tl.constexpr):
    """The weights whose windows start at bit LOW of the low half and at bit HIGH of the high half."""
    if LOW + HIGH > 0:
        scale = _times(scale, (15 - LOW) << 10 | (15 - HIGH) << 26, PTX)  # 2^-LOW and 2^-HIGH; computed once a group
    return multiply_add(bits & (((1 << BITS) - 1) * (1 << LOW | 1 << HIGH + 16)), scale, offset, PTX)


@triton.jit
def shifted(word, BITS: tl.constexpr):
    return (word.to(tl.uint32, bitcast=True) >> BITS).to(tl.int32, bitcast=True)


@triton.jit
def load_words(words, live, FORMAT: tl.constexpr):
    packed = ()
    for i in tl.static_range(words_per_group(FORMAT)):
        packed += (tl.load(words + i * WORD_STRIDE, live),)
    return packed


@triton.jit
def next_word(packed):
    """The first word, and the rest moved up. Loops use it, as compiling takes the square of the number of stores."""
    return packed[0], packed[1:] + packed[:1]


@triton.jit
def level(word, FIRST: tl.constexpr, BITS: tl.constexpr):
    """A window's signed value. It is put under an exponent that makes its first bit worth 1, to save a conversion."""
    AT: tl.constexpr = FIRST % 16
    bits = (word >> FIRST - AT) & ((1 << BITS) - 1 << AT) | (150 - AT) << 23
    return bits.to(tl.float32, bitcast=True) - (2.0 ** (23 - AT) + (1 << BITS - 1))
