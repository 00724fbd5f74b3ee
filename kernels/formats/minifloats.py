"""What the formats of small floats share. Their rows come in the order of wint4's and wint8's.

Such a float becomes a float16, too small by a power of two, once its exponent ends where that of float16 does. One
multiply-add does that for two: it shifts them, and adds ones that carry each sign up to the top.
"""

from typing import Any

import triton
import triton.language as tl

from kernels.formats.half_pairs import halves, multiply_add, pick_bytes
from kernels.formats.layout import GROUP, WORD_STRIDE
from kernels.formats.windows import BOTH, shifted

E2M1_UNIT, E4M3_UNIT = tl.constexpr(2.0**14), tl.constexpr(2.0**8)  # such a float16 times this is the level


def has_e2m1_tail(row: Any, scale_bits: int) -> bool:
    return (
        row.words == 8
        and row.planes == (row.scale_bits,) == (scale_bits,)
        and not (row.rotation or row.record_scale_bits)
    )


@triton.jit
def _as_halves(fields, SHIFT: tl.constexpr, SIGN: tl.constexpr, LOWEST: tl.constexpr):
    """Once shifted left, each half has its float in bits LOWEST to SIGN, and zeros above."""
    moved = fields * (1 << SHIFT) + (0x8000 - (1 << SIGN)) * BOTH
    return moved & (0x8000 + (1 << SIGN) - (1 << LOWEST)) * BOTH - (1 << 32)


@triton.jit
def e2m1_pairs(word):
    """Codes 0 and 4, 1 and 5, 2 and 6, and 3 and 7."""
    even, odd = word & 0x0F0F0F0F, shifted(word, 4) & 0x0F0F0F0F
    return _as_halves(even, 9, 12, 9), _as_halves(odd, 9, 12, 9), _as_halves(even, 1, 12, 9), _as_halves(odd, 1, 12, 9)


@triton.jit
def e4m3_pairs(word, PTX: tl.constexpr):
    """Bytes 0 and 2, and 1 and 3."""
    return _as_halves(word & 0x00FF00FF, 7, 14, 7), _as_halves(pick_bytes(word, 0, 0x4341, PTX), 7, 14, 7)


@triton.jit
def unpack_e2m1(words, tail, constants, scaling, FORMAT: tl.constexpr, CODES: tl.constexpr, PTX: tl.constexpr):
    """`scaling` has a float16 pair for each run of rows that share a scale."""
    registers = ()
    for i in tl.static_range(8):
        pairs = e2m1_pairs(words[i])
        for j in tl.static_range(4):
            registers += (multiply_add(pairs[j], scaling[i * len(scaling) // 8], 0, PTX),)
    return registers


@triton.jit
def store_pairs(out, pairs, step, live, width, UNIT: tl.constexpr):
    """The rows of one word."""
    for j in tl.static_range(len(pairs)):
        low, high = halves(pairs[j], False)
        tl.store(out + j * width, low.to(tl.float32) * UNIT * step, live)
        tl.store(out + (j + len(pairs)) * width, high.to(tl.float32) * UNIT * step, live)


@triton.jit
def store_e2m1_run(out, words, run, step, live, width, RUNS: tl.constexpr):
    """One of a group's runs of rows that share a scale."""
    packed = ()
    for i in tl.static_range(8 // RUNS):
        packed += (tl.load(words + (run * (8 // RUNS) + i) * WORD_STRIDE, live),)
    for i in tl.static_range(8 // RUNS):
        store_pairs(out + (run * (GROUP // RUNS) + 8 * i) * width, e2m1_pairs(packed[i]), step, live, width, E2M1_UNIT)
