"""Single instructions that Triton cannot spell, most on two float16 values in an int32.

Each has a plain twin, chosen by PTX = False, because the interpreter cannot run inline assembly.
"""

import triton
import triton.language as tl


@triton.jit
def halves(pair, PTX: tl.constexpr):
    """The low and the high float16. ptxas drops the move when the two go back into one register."""
    if PTX:
        return tl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [pair], (tl.float16, tl.float16), True, 1)
    else:
        pair = tl.cast(pair, tl.int32)
        return pair.to(tl.int16).to(tl.float16, bitcast=True), (pair >> 16).to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def opaque(values, PTX: tl.constexpr):
    """The same float16 values. Triton picks a dot's layout by what it sees before it; this hides the unpacking."""
    if PTX:
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], tl.float16, False, 2)
    else:
        return values


@triton.jit
def _bits(value):
    return value.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32)


@triton.jit
def twice(value, PTX: tl.constexpr):
    """A float32, rounded, in both halves."""
    if PTX:
        return tl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $1, $1;", "=r,f", [value], tl.int32, True, 1)
    else:
        return _bits(value) | (_bits(value) << 16)


@triton.jit
def multiply_add(a, b, c, PTX: tl.constexpr):
    if PTX:
        return tl.inline_asm_elementwise("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.int32, True, 1)
    else:
        a_low, a_high = halves(a, False)
        b_low, b_high = halves(b, False)
        c_low, c_high = halves(c, False)
        low = a_low.to(tl.float32) * b_low.to(tl.float32) + c_low.to(tl.float32)
        high = a_high.to(tl.float32) * b_high.to(tl.float32) + c_high.to(tl.float32)
        return _bits(low) | (_bits(high) << 16)


@triton.jit
def pick_bytes(a, b, SELECTOR: tl.constexpr, PTX: tl.constexpr):
    """Byte i of the result is the byte that hex digit i of SELECTOR names: 0 to 3 of a, 4 to 7 of b."""
    if PTX:
        return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, SELECTOR], tl.int32, True, 1)
    else:
        result = tl.zeros_like(a)
        for i in tl.static_range(4):
            source = b if (SELECTOR >> 4 * i) & 4 else a
            result |= ((source >> 8 * ((SELECTOR >> 4 * i) & 3)) & 0xFF) << 8 * i
        return result


@triton.jit
def funnel(high, low, bits, PTX: tl.constexpr):
    """The 32 bits that start `bits` below the top of `high`, and run on into `low`. Both are uint32."""
    if PTX:
        return tl.inline_asm_elementwise(
            "shf.l.wrap.b32 $0, $2, $1, $3;", "=r,r,r,r", [high, low, bits], tl.uint32, True, 1
        )
    else:
        return high << bits | low >> 1 >> 31 - bits


@triton.jit
def lifted(word, BITS: tl.constexpr, PTX: tl.constexpr):
    """A uint32 shifted left by the multiplier, which relieves the pipe that shifts and masks."""
    if PTX:
        return tl.inline_asm_elementwise("mul.lo.u32 $0, $1, $2;", "=r,r,r", [word, 1 << BITS], tl.uint32, True, 1)
    else:
        return word << BITS


@triton.jit
def leading_zeros(word, PTX: tl.constexpr):
    """Of a uint32 that is not zero."""
    if PTX:
        return tl.inline_asm_elementwise("bfind.shiftamt.u32 $0, $1;", "=r,r", [word], tl.int32, True, 1)
    else:
        return 1023 + 31 - (word.to(tl.float64).to(tl.int64, bitcast=True) >> 52).to(tl.int32)
