"""See ../decoders.py."""

from typing import Any

import triton
import triton.language as tl

from kernels.formats.half_pairs import twice
from kernels.formats.integers import unpack as integers
from kernels.formats.minifloats import E2M1_UNIT, has_e2m1_tail, store_e2m1_run, unpack_e2m1
from kernels.formats.tails import load_normaliser, load_planes, normalised, own_planes

_SCALE_UNIT = tl.constexpr(2.0**15)  # scales are times this, the most that keeps them within float16
HEADROOM, CODE_KINDS = tl.constexpr(2.0**24 * _SCALE_UNIT.value / E2M1_UNIT.value), tl.constexpr(1)
row_in_slot, own_tails, load_constants, unpack = integers.row_in_slot, own_planes, load_normaliser, unpack_e2m1


def decodes(row: Any) -> bool:
    return has_e2m1_tail(row, 16)


@triton.jit
def _scale(tail, half):
    """Byte 0 is a subnormal float32."""
    return tl.maximum((tail[0].to(tl.int32) >> 8 * half & 255) << 23, 1 << 22).to(tl.float32, bitcast=True)


@triton.jit
def group_scaling(words, tail, constants, groups_left, FORMAT: tl.constexpr, PTX: tl.constexpr):
    return [twice(normalised(_scale(tail, half), constants, groups_left) * _SCALE_UNIT, PTX) for half in (0, 1)]


@triton.jit
def dequantize(source, out, live, column, strips, width, FORMAT: tl.constexpr):
    _, words, tails, _ = source
    tail = load_planes(tails, column, live, FORMAT)
    for half in range(2):
        store_e2m1_run(out, words, half, _scale(tail, half), live, width, 2)
