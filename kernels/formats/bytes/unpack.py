"""See ../decoders.py."""

from typing import Any

import triton
import triton.language as tl

from kernels.formats.layout import GROUP, HEADER_WORDS, ROWS, STRIP


def decodes(row: Any) -> bool:
    return row.words == 16 and not (row.tail_bytes or row.rotation)


@triton.constexpr_function
def _level_type(format: int) -> tl.dtype:
    return {"i8": tl.int8, "fp8e4nv": tl.float8e4nv}[ROWS[format].operand]


@triton.jit
def dequantize(weights, out, first_row, column, depth, strips, width, FORMAT: tl.constexpr):
    """Four groups from `first_row` on, for the gradients."""
    levels = (weights + HEADER_WORDS).to(tl.pointer_type(_level_type(FORMAT)))
    scales = (levels + strips.to(tl.int64) * STRIP * depth).to(tl.pointer_type(tl.float32))
    scale = tl.load(scales + column, column < width)
    for first in range(first_row, tl.minimum(first_row + 4 * GROUP, depth), 32):
        row = first + tl.arange(0, 32)[:, None]
        values = tl.load(levels + column.to(tl.int64) * depth + row, column < width).to(tl.float32)
        tl.store(out + row.to(tl.int64) * width + column, values * scale, column < width)
