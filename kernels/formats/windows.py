"""Unpacks one column's group of 64 weights into 32 registers of two float16 each, without leaving the thread.

A window of bits, masked where it lies, is a float16 subnormal: window * 2^(bit - 24). One packed multiply-add then
applies the group's scale and subtracts the zero point. Ten mantissa bits hold several windows, so few shifts are
needed. The result is level * L * unit(format). Slot 2 * register + half holds the row that `row_in_slot` gives.
"""

import triton
import triton.language as tl

from kernels.formats.half_pairs import exact_code, float_code, multiply_add, pick_bytes, twice
from kernels.formats.layout import FLOAT_CODES, INTEGER_CODES, WINT2, WINT2_5, WINT2_75, WINT4, WINT8

BOTH = tl.constexpr(0x10001)


@triton.constexpr_function
def headroom(format: int) -> float:
    """The largest power of two that keeps L times it within float16."""
    return 4.0 if format == WINT2_5.value else 4096.0 if format < WINT4.value else 32768.0


@triton.constexpr_function
def unit(format: int) -> float:
    return headroom(format) * 2.0**-24


@triton.jit
def row_in_slot(slot, FORMAT: tl.constexpr):
    register, half = slot // 2, slot % 2
    if FORMAT == WINT2:
        return register // 8 * 16 + half * 8 + register % 8
    elif FORMAT == WINT2_5:
        last = tl.where(half == 0, register + 31, tl.where(register == 31, 63, register + 28))
        return tl.where(register < 28, register // 7 * 14 + half * 7 + register % 7, last)
    elif FORMAT == WINT4:
        return register // 4 * 8 + half * 4 + register % 4
    elif FORMAT == WINT8:
        return register // 2 * 4 + half * 2 + register % 2
    else:
        last = tl.where(half == 0, register + 30, 93 - register)
        return tl.where(register < 30, register // 6 * 12 + half * 6 + register % 6, last)


@triton.jit
def _scales(scale, BITS: tl.constexpr, FORMAT: tl.constexpr, PTX: tl.constexpr):
    """L * headroom as a float16 pair, and minus the zero point of a BITS-wide window times that."""
    scale = twice(scale.to(tl.float32) * headroom(FORMAT), PTX)
    return scale, _times(scale, (0x8000 | 1 << BITS - 1) * BOTH - (1 << 32), PTX)


@triton.jit
def _times(pair, FACTOR_BITS: tl.constexpr, PTX: tl.constexpr):
    return multiply_add(pair, FACTOR_BITS, 0, PTX)


@triton.jit
def _windows(bits, LOW: tl.constexpr, HIGH: tl.constexpr, BITS: tl.constexpr, scale, offset, PTX: tl.constexpr):
    """The weights whose windows start at bit LOW of the low half and at bit HIGH of the high half."""
    if LOW + HIGH > 0:
        scale = _times(scale, (15 - LOW) << 10 | (15 - HIGH) << 26, PTX)  # 2^-LOW and 2^-HIGH; computed once a group
    return multiply_add(bits & (((1 << BITS) - 1) * (1 << LOW | 1 << HIGH + 16)), scale, offset, PTX)


@triton.jit
def _shifted(word, BITS: tl.constexpr):
    return (word.to(tl.uint32, bitcast=True) >> BITS).to(tl.int32, bitcast=True)


@triton.jit
def unpack_wint2(words, scale, code_scale, code_zp, CODES: tl.constexpr, PTX: tl.constexpr):
    scale, offset = _scales(scale, 6, WINT2, PTX)
    AT: tl.constexpr = 1 if CODES == FLOAT_CODES else 0
    registers = ()
    for i in tl.static_range(8):
        word = words[i // 2]  # bytes i % 2 and i % 2 + 2 share registers
        if CODES == INTEGER_CODES:
            codes = pick_bytes(word, 0, 0x4240 + i % 2 * 0x101, PTX) * code_scale + code_zp
        else:
            low, high = pick_bytes(word, 0, 0x4440 + i % 2, PTX), pick_bytes(word, 0, 0x4442 + i % 2, PTX)
            if CODES == FLOAT_CODES:
                low, high = float_code(low, code_scale, code_zp, PTX), float_code(high, code_scale, code_zp, PTX)
            else:
                low, high = exact_code(low, code_scale, code_zp), exact_code(high, code_scale, code_zp)
            codes = pick_bytes(low, high, 0x5410, PTX)
        for j in tl.static_range(4):
            bits = _shifted(codes, 6) if j < 2 else codes
            registers += (_windows(bits, AT + 3 - j % 2 * 3, AT + 3 - j % 2 * 3, 6, scale, offset, PTX),)
    return registers


@triton.jit
def unpack_wint2_5(words, PTX: tl.constexpr):
    last = words[4]
    scale, offset = _scales((last >> 16) & 0x1FFF, 3, WINT2_5, PTX)
    registers = ()
    for i in tl.static_range(4):
        for j in tl.static_range(3):
            registers += (_windows(_shifted(words[i], 9), 4 - 2 * j, 4 - 2 * j, 3, scale, offset, PTX),)
        for j in tl.static_range(4):
            registers += (_windows(words[i], 6 - 2 * j, 6 - 2 * j, 3, scale, offset, PTX),)
    # Rows 59 to 62 stay in the low half; rows 56 to 58, then row 63, come beside them.
    both = pick_bytes(last, last, 0x3110, PTX)
    for j in tl.static_range(3):
        registers += (_windows(both, 6 - 2 * j, 5 - 2 * j, 3, scale, offset, PTX),)
    return registers + (_windows(pick_bytes(last, last, 0x3310, PTX), 0, 5, 3, scale, offset, PTX),)  # noqa: RUF005


@triton.jit
def unpack_wint2_75(words, tail, PTX: tl.constexpr):
    """`tail` has the group's last two bytes in its low half."""
    scale, offset = _scales((tail >> 8) & 15, 4, WINT2_75, PTX)
    registers = ()
    for i in tl.static_range(10):
        bits = _shifted(words[i // 2], 8) if i % 2 else words[i // 2]
        for j in tl.static_range(3):
            registers += (_windows(bits, 4 - 2 * j, 4 - 2 * j, 4, scale, offset, PTX),)
    registers += (_windows(pick_bytes(tail, tail, 0x1100, PTX), 4, 4, 4, scale, offset, PTX),)
    return registers + (_windows(pick_bytes(tail, tail, 0x0000, PTX), 2, 0, 4, scale, offset, PTX),)  # noqa: RUF005


@triton.jit
def unpack_integers(words, scale, FORMAT: tl.constexpr, PTX: tl.constexpr):
    """wint4 or wint8. `scale` is at most 1 in magnitude."""
    scale, offset = _scales(scale, 4 if FORMAT < WINT8 else 8, FORMAT, PTX)
    registers = ()
    for i in tl.static_range(len(words)):
        if FORMAT < WINT8:
            for j in tl.static_range(4):
                bits = _shifted(words[i], 8) if j >= 2 else words[i]
                registers += (_windows(bits, j % 2 * 4, j % 2 * 4, 4, scale, offset, PTX),)
        else:
            for j in tl.static_range(2):
                registers += (multiply_add(pick_bytes(words[i], 0, 0x4240 + j * 0x101, PTX), scale, offset, PTX),)
    return registers
