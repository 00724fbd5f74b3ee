"""See ../decoders.py."""

from typing import Any

import triton
import triton.language as tl

from kernels.formats.half_pairs import multiply_add, twice
from kernels.formats.integers import unpack as integers
from kernels.formats.layout import WORD_STRIDE
from kernels.formats.minifloats import E4M3_UNIT, e4m3_pairs, store_pairs
from kernels.formats.tails import load_normaliser, load_planes, normalised, own_planes, plane_count

_SCALE_UNIT = tl.constexpr(2.0**15)  # scales are times this, the most that keeps the weights within float16
HEADROOM, CODE_KINDS = tl.constexpr(2.0**24 * _SCALE_UNIT.value / E4M3_UNIT.value), tl.constexpr(1)
row_in_slot, load_constants = integers.row_in_slot, load_normaliser


def decodes(row: Any) -> bool:
    return row.words == 16 and (row.record_scale_bits, row.planes) in ((32, ()), (0, (32,))) and not row.rotation


@triton.jit
def own_tails(tails, column_set, four, FORMAT: tl.constexpr):
    return own_planes(tails, column_set, four, FORMAT) if plane_count(FORMAT) else (tails,)


@triton.jit
def group_scaling(words, tail, constants, groups_left, FORMAT: tl.constexpr, PTX: tl.constexpr):
    return twice(normalised(tail[0].to(tl.float32, bitcast=True), constants, groups_left) * _SCALE_UNIT, PTX)


@triton.jit
def unpack(words, tail, constants, scaling, FORMAT: tl.constexpr, CODES: tl.constexpr, PTX: tl.constexpr):
    registers = ()
    for i in tl.static_range(16):
        even, odd = e4m3_pairs(words[i], PTX)
        registers += (multiply_add(even, scaling, 0, PTX), multiply_add(odd, scaling, 0, PTX))
    return registers


@triton.jit
def dequantize(source, out, live, column, strips, width, FORMAT: tl.constexpr):
    _, words, tails, _ = source
    bits = load_planes(tails, column, live, FORMAT)[0] if plane_count(FORMAT) else tl.load(tails, live)
    for first in range(0, 16, 4):
        packed = [tl.load(words + (first + i) * WORD_STRIDE, live) for i in (0, 1, 2, 3)]
        for i in tl.static_range(4):
            pairs = e4m3_pairs(packed[i], False)
            store_pairs(out + 4 * (first + i) * width, pairs, bits.to(tl.float32, bitcast=True), live, width, E4M3_UNIT)
