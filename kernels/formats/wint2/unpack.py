"""See ../decoders.py."""

from typing import Any

import triton
import triton.language as tl

from kernels.formats.half_pairs import pick_bytes
from kernels.formats.layout import GROUP, PERMUTED_FIELD, STRIP
from kernels.formats.windows import BOTH, has_windows, level, load_words, next_word, scales, shifted, windows

HEADROOM, CODE_KINDS = tl.constexpr(4096.0), tl.constexpr(3)
INTEGER_CODES, FLOAT_CODES = map(tl.constexpr, range(2))  # as CodeKind in layout.h


def decodes(row: Any) -> bool:
    return has_windows(row) and (row.words, row.scale_bits) == (4, 4)


@triton.jit
def _exact_code(byte, code_scale, code_zp):
    """wint2's code as the format defines it. The kernel must be compiled without fused multiply-add."""
    return tl.floor((byte.to(tl.float32) * code_scale + code_zp) + 0.5).to(tl.int32)


@triton.jit
def _float_code(byte, code_scale, code_zp, PTX: tl.constexpr):
    """For CodeKind::kFloat, _exact_code in bits 1 to 15, without the slow conversions.

    The byte's bits are the subnormal byte * 2^-149, so the product and the sum come out times 2^-36 and round as they
    should. Adding (1.5 * 2^22 + 0.5) * 2^-36, rounding down, then leaves the code at the bottom of the mantissa.
    """
    if PTX:
        return tl.inline_asm_elementwise(
            "{ .reg .f32 t; mov.b32 t, $1; mul.rn.f32 t, t, $2; add.rn.f32 t, t, $3; add.rm.f32 t, t, 0f38C00001;"
            " mov.b32 $0, t; }",
            "=r,r,f,f",
            [byte, code_scale * 1.0384593717069655e34, code_zp * 1.4551915228366852e-11],  # 2^113, 2^-36
            tl.int32,
            True,
            1,
        )
    else:
        return _exact_code(byte, code_scale, code_zp) << 1


@triton.jit
def _permuted_row(position):
    return 8 * (position % 16 // 2) + 2 * (position // 16) + position % 2


@triton.jit
def row_in_slot(slot, weights, FORMAT: tl.constexpr):
    register, half = slot // 2, slot % 2
    position = register // 8 * 16 + half * 8 + register % 8
    return tl.where(tl.load(weights + PERMUTED_FIELD) != 0, _permuted_row(position), position)


@triton.jit
def own_tails(tails, column_set, four, FORMAT: tl.constexpr):
    return (tails + (column_set >> 1),)


@triton.jit
def load_constants(weights, parameters, thread, four, strips, FORMAT: tl.constexpr):
    nibble = ((thread & 4) + four) * 4
    return tl.load(parameters + strips * STRIP), tl.load(parameters + 2 * strips * STRIP), nibble


@triton.jit
def group_scaling(words, tail, constants, groups_left, FORMAT: tl.constexpr, PTX: tl.constexpr):
    _, _, nibble = constants
    return scales((tail[0] >> nibble) & 15, 6, HEADROOM, PTX)


@triton.jit
def unpack(words, tail, constants, scaling, FORMAT: tl.constexpr, CODES: tl.constexpr, PTX: tl.constexpr):
    code_scale, code_zp, _ = constants
    if CODES == INTEGER_CODES:
        code_scale, code_zp = code_scale.to(tl.int32), code_zp.to(tl.int32) * BOTH
    scale, offset = scaling
    AT: tl.constexpr = 1 if CODES == FLOAT_CODES else 0
    registers = ()
    for i in tl.static_range(8):
        word = words[i // 2]  # bytes i % 2 and i % 2 + 2 share registers
        if CODES == INTEGER_CODES:
            codes = pick_bytes(word, 0, 0x4240 + i % 2 * 0x101, PTX) * code_scale + code_zp
        else:
            low, high = pick_bytes(word, 0, 0x4440 + i % 2, PTX), pick_bytes(word, 0, 0x4442 + i % 2, PTX)
            if CODES == FLOAT_CODES:
                low, high = _float_code(low, code_scale, code_zp, PTX), _float_code(high, code_scale, code_zp, PTX)
            else:
                low, high = _exact_code(low, code_scale, code_zp), _exact_code(high, code_scale, code_zp)
            codes = pick_bytes(low, high, 0x5410, PTX)
        for j in tl.static_range(4):
            bits = shifted(codes, 6) if j < 2 else codes
            registers += (windows(bits, AT + 3 - j % 2 * 3, AT + 3 - j % 2 * 3, 6, scale, offset, PTX),)
    return registers


@triton.jit
def dequantize(source, out, live, column, strips, width, FORMAT: tl.constexpr):
    weights, words, tails, parameters = source
    packed = load_words(words, live, FORMAT)
    scale = (tl.load(tails + column % STRIP // 8, live) >> (column % 8 * 4)) & 15
    code_scale = tl.load(parameters + strips * STRIP, live, other=0.0)
    code_zp = tl.load(parameters + 2 * strips * STRIP, live, other=0.0)
    permuted = tl.load(weights + PERMUTED_FIELD) != 0
    step = scale.to(tl.float32) * tl.load(parameters, live, other=0.0)
    for first in range(0, GROUP, 16):
        word, packed = next_word(packed)
        for i in tl.static_range(16):
            if i % 4 == 0:
                code = _exact_code((word >> 2 * i) & 0xFF, code_scale, code_zp)
            row = tl.where(permuted, _permuted_row(i) + first // 8, first + i)
            tl.store(out + row * width, level(code, 9 - i % 4 * 3, 6) * step, live)
