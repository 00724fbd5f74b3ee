"""See ../decoders.py."""

from typing import Any

import triton
import triton.language as tl

from kernels.formats import windows as shared
from kernels.formats.half_pairs import pick_bytes
from kernels.formats.layout import STRIP
from kernels.formats.tails import own_planes
from kernels.formats.windows import has_windows, level, load_words, next_word, scales, shifted, windows

HEADROOM, CODE_KINDS = tl.constexpr(4096.0), tl.constexpr(1)
own_tails, load_constants = own_planes, shared.no_constants


def decodes(row: Any) -> bool:
    return has_windows(row) and (row.words, row.spare_bits) == (5, 16)


@triton.jit
def row_in_slot(slot, weights, FORMAT: tl.constexpr):
    register, half = slot // 2, slot % 2
    last = tl.where(half == 0, register + 30, 93 - register)
    return tl.where(register < 30, register // 6 * 12 + half * 6 + register % 6, last)


@triton.jit
def group_scaling(words, tail, constants, groups_left, FORMAT: tl.constexpr, PTX: tl.constexpr):
    return scales((tail[0].to(tl.int32) >> 8) & 15, 4, HEADROOM, PTX)


@triton.jit
def unpack(words, tail, constants, scaling, FORMAT: tl.constexpr, CODES: tl.constexpr, PTX: tl.constexpr):
    tail = tail[0].to(tl.int32)
    scale, offset = scaling
    registers = ()
    for i in tl.static_range(10):
        bits = shifted(words[i // 2], 8) if i % 2 else words[i // 2]
        for j in tl.static_range(3):
            registers += (windows(bits, 4 - 2 * j, 4 - 2 * j, 4, scale, offset, PTX),)
    registers += (windows(pick_bytes(tail, tail, 0x1100, PTX), 4, 4, 4, scale, offset, PTX),)
    return registers + (windows(pick_bytes(tail, tail, 0x0000, PTX), 2, 0, 4, scale, offset, PTX),)  # noqa: RUF005


@triton.jit
def _store_rows(out, word, step, live, width, ROWS: tl.constexpr):
    for row in tl.static_range(ROWS):
        tl.store(out + row * width, level(word, row // 3 * 8 + 4 - row % 3 * 2, 4) * step, live)


@triton.jit
def dequantize(source, out, live, column, strips, width, FORMAT: tl.constexpr):
    _, words, tails, parameters = source
    packed = load_words(words, live, FORMAT)
    tail = tl.load(tails + column % STRIP // 2, live) >> (column % 2 * 16)
    step = ((tail >> 8) & 15).to(tl.float32) * tl.load(parameters, live, other=0.0)
    for first in range(0, 60, 12):
        word, packed = next_word(packed)
        _store_rows(out + first * width, word, step, live, width, 12)
    _store_rows(out + 60 * width, tail, step, live, width, 4)
