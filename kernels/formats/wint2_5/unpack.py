"""See ../decoders.py."""

from typing import Any

import triton
import triton.language as tl

from kernels.formats import windows as shared
from kernels.formats.half_pairs import pick_bytes
from kernels.formats.tails import own_planes
from kernels.formats.windows import has_windows, level, load_words, next_word, scales, shifted, windows

HEADROOM, CODE_KINDS = tl.constexpr(4.0), tl.constexpr(1)
own_tails, load_constants = own_planes, shared.no_constants


def decodes(row: Any) -> bool:
    return has_windows(row) and (row.words, row.tail_bytes) == (5, 0)


@triton.jit
def row_in_slot(slot, weights, FORMAT: tl.constexpr):
    register, half = slot // 2, slot % 2
    last = tl.where(half == 0, register + 31, tl.where(register == 31, 63, register + 28))
    return tl.where(register < 28, register // 7 * 14 + half * 7 + register % 7, last)


@triton.jit
def group_scaling(words, tail, constants, groups_left, FORMAT: tl.constexpr, PTX: tl.constexpr):
    return scales((words[4] >> 16) & 0x1FFF, 3, HEADROOM, PTX)


@triton.jit
def unpack(words, tail, constants, scaling, FORMAT: tl.constexpr, CODES: tl.constexpr, PTX: tl.constexpr):
    last = words[4]
    scale, offset = scaling
    registers = ()
    for i in tl.static_range(4):
        for j in tl.static_range(3):
            registers += (windows(shifted(words[i], 9), 4 - 2 * j, 4 - 2 * j, 3, scale, offset, PTX),)
        for j in tl.static_range(4):
            registers += (windows(words[i], 6 - 2 * j, 6 - 2 * j, 3, scale, offset, PTX),)
    # Rows 59 to 62 stay in the low half; rows 56 to 58, then row 63, come beside them.
    both = pick_bytes(last, last, 0x3110, PTX)
    for j in tl.static_range(3):
        registers += (windows(both, 6 - 2 * j, 5 - 2 * j, 3, scale, offset, PTX),)
    return registers + (windows(pick_bytes(last, last, 0x3310, PTX), 0, 5, 3, scale, offset, PTX),)  # noqa: RUF005


@triton.constexpr_function
def _first_bit(row: int) -> int:
    return row // 7 * 16 + (13, 11, 9, 6, 4, 2, 0)[row % 7]


@triton.jit
def _store_rows(out, word, step, live, width, ROWS: tl.constexpr):
    for row in tl.static_range(ROWS):
        tl.store(out + row * width, level(word, _first_bit(row), 3) * step, live)


@triton.jit
def dequantize(source, out, live, column, strips, width, FORMAT: tl.constexpr):
    _, words, _, parameters = source
    packed = load_words(words, live, FORMAT)
    step = ((packed[4] >> 16) & 0x1FFF).to(tl.float32) * tl.load(parameters, live, other=0.0)
    for first in range(0, 56, 14):
        word, packed = next_word(packed)
        _store_rows(out + first * width, word, step, live, width, 14)
    _store_rows(out + 56 * width, packed[0], step, live, width, 8)
