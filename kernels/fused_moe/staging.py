"""Activations as decode_product_kernel.py reads them: float16, in its order, in steps with a scale each.

The scale is a power of two that puts the step's largest value near the top of float16, so bfloat16 keeps its range
and, down to 2^-28 of that value, every bit.
"""

import triton
import triton.language as tl

from kernels.fused_moe import quantized_layout as layout
from kernels.fused_moe.quantized_layout import GROUP, WINT2, WINT2_5, WINT2_75, WINT4, WINT8
from kernels.fused_moe.unpack import row_in_slot

STEP = tl.constexpr(256)


@triton.jit
def staging_order(weights, format):
    """For each place in a staged step, the row of the weights that it meets."""
    place = tl.arange(0, STEP)
    slot = place // 8 * 2 + place % 2
    if format == WINT2:
        row = row_in_slot(slot, WINT2)
        row = tl.where(tl.load(weights + layout.PERMUTED_FIELD) != 0, layout.permuted_row(row), row)
    elif format == WINT2_5:
        row = row_in_slot(slot, WINT2_5)
    elif format == WINT2_75:
        row = row_in_slot(slot, WINT2_75)
    else:
        row = tl.where(format < WINT8, row_in_slot(slot, WINT4), row_in_slot(slot, WINT8))
    return place // 2 % 4 * GROUP + row


@triton.jit
def store_step(staged, staged_scales, step, values, rows):
    """Stage STEP float32 values as step number `step`, counted over all rows."""
    exponent = (tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF) >> 23) - 14
    exponent = tl.maximum(exponent, 1)
    tl.store(staged_scales + step, (exponent << 23).to(tl.float32, bitcast=True))
    scaled = (values * ((254 - exponent) << 23).to(tl.float32, bitcast=True)).to(tl.float16)
    tl.store(staged + step * STEP + tl.arange(0, STEP), tl.gather(scaled, rows, 0))
