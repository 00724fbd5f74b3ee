"""The rotation of each group's rows: fixed signs, then Sylvester's Hadamard matrix over 8, which keeps lengths."""

import triton
import triton.language as tl

from kernels.codegen.tables import formats
from kernels.formats.layout import GROUP, ROWS

GROWTH_BITS = tl.constexpr(3)  # a rotated value is at most 8 times the largest before
_SIGNS = tl.constexpr(formats.TRELLIS_SIGNS)
_ROTATED_FORMATS = tl.constexpr(sum(1 << id for id, row in ROWS.items() if row.rotation))


@triton.constexpr_function
def is_rotated(format: int) -> bool:
    return bool(ROWS[format].rotation)


@triton.jit
def has_rotation(format):
    """`is_rotated`, for a format that is known only at run time."""
    return (_ROTATED_FORMATS >> format) & 1 != 0


@triton.jit
def _is_negated(row):
    """In two steps, of which a thread's eight rows share the first, and the second is a constant."""
    return (tl.cast(_SIGNS, tl.uint64) >> (row & 56).to(tl.uint64)).to(tl.int32) >> (row & 7) & 1 != 0


@triton.jit
def rotate(values, factor):
    """Whole groups of float32 values, times `factor`. A butterfly is a sum, which is how threads trade values."""
    signed = values * tl.where(_is_negated(tl.arange(0, values.shape[0])), factor * -0.125, factor * 0.125)
    cube = signed.reshape(values.shape[0] // GROUP, 2, 2, 2, 2, 2, 2)
    row = tl.arange(0, GROUP).reshape(1, 2, 2, 2, 2, 2, 2)
    for bit in tl.static_range(6):
        both = tl.sum(cube, 6 - bit, keep_dims=True)
        cube = tl.where(row & 1 << bit != 0, tl.fma(cube, -2.0, both), both)
    return cube.reshape(values.shape[0])


@triton.jit
def inverse(row, rotated_row, SIZE: tl.constexpr):
    """Elements of the matrix that undoes the rotation, in float16, and scaled to be SIZE or -SIZE."""
    common = row & rotated_row
    common ^= common >> 3
    is_odd = (common ^ common >> 1 ^ common >> 2) & 1 != 0
    return tl.where(is_odd != _is_negated(row), -SIZE, SIZE).to(tl.float16)
