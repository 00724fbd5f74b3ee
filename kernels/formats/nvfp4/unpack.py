"""See ../decoders.py. A level times its scale is exact in float16, and global_scale multiplies the sum."""

from typing import Any

import triton
import triton.language as tl

from kernels.formats import windows
from kernels.formats.half_pairs import halves, multiply_add, pick_bytes
from kernels.formats.integers import unpack as integers
from kernels.formats.minifloats import E2M1_UNIT, E4M3_UNIT, has_e2m1_tail, store_e2m1_run, unpack_e2m1
from kernels.formats.tails import load_planes, own_planes
from kernels.formats.windows import BOTH

_GAIN_BITS = tl.constexpr(15)  # scales are times 2 to this, the most that keeps them within float16
HEADROOM, CODE_KINDS = tl.constexpr(2.0 ** (24 + _GAIN_BITS.value) / E2M1_UNIT.value / E4M3_UNIT.value), tl.constexpr(1)
row_in_slot, own_tails, load_constants, unpack = integers.row_in_slot, own_planes, windows.no_constants, unpack_e2m1


def decodes(row: Any) -> bool:
    return has_e2m1_tail(row, 32)


@triton.jit
def group_scaling(words, tail, constants, groups_left, FORMAT: tl.constexpr, PTX: tl.constexpr):
    scales = [pick_bytes(tail[0], 0, 0x4040 + quarter * 0x101, PTX) * 128 for quarter in (0, 1, 2, 3)]
    return [multiply_add(scale, (15 + _GAIN_BITS << 10) * BOTH, 0, PTX) for scale in scales]


@triton.jit
def dequantize(source, out, live, column, strips, width, FORMAT: tl.constexpr):
    _, words, tails, parameters = source
    tail, global_scale = load_planes(tails, column, live, FORMAT), tl.load(parameters, live)
    for quarter in range(4):
        scale = halves((tail[0] >> 8 * quarter & 255) << 7, False)[0].to(tl.float32) * E4M3_UNIT
        store_e2m1_run(out, words, quarter, scale * global_scale, live, width, 4)
