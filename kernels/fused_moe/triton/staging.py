"""Activations as decode_product_kernel.py reads them: float16, in its order, in steps with a scale each.

The scale is a power of two that puts the largest value near the top of float16, so bfloat16 keeps its range and, down
to 2^-28 of that value, every bit. If WHOLE_ROWS, a row's steps share one scale. Rows that meet rotated weights are
rotated too, in float32.
"""

import triton
import triton.language as tl

from kernels.codegen.declaration import Variant
from kernels.formats import rotation
from kernels.formats.decoders import row_in_slot
from kernels.formats.layout import GROUP

STEP = tl.constexpr(256)
# What a program takes: a step, or whole rows. It keeps HELD blocks of a row in registers, and makes the rest twice.
PROGRAMS: list[Variant] = [
    dict(num_warps=2, BLOCK_N=256, HELD=1, WHOLE_ROWS=False),
    *(dict(num_warps=n, BLOCK_N=max(2048, 256 * n), HELD=1, WHOLE_ROWS=True, only_arch=90) for n in (4, 8, 16, 32)),
]


@triton.jit
def staging_order(weights, format, BLOCK_N: tl.constexpr):
    """For each place in a block of staged steps, the row of the weights that it meets."""
    register, group = tl.arange(0, BLOCK_N // 8)[:, None, None], tl.arange(0, 4)[None, :, None]
    row = row_in_slot(register % 32 * 2 + tl.arange(0, 2)[None, None, :], weights, format, 0)
    return (register // 32 * STEP + group * GROUP + row).reshape(BLOCK_N)


@triton.jit
def row_and_column(width, WHOLE_ROWS: tl.constexpr):
    """The number of this program's row or run of rows, and its first column."""
    steps = 1 if WHOLE_ROWS else tl.cdiv(width, STEP)
    return tl.program_id(0) // steps, tl.program_id(0) % steps * STEP


@triton.jit
def _magnitudes(values):
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _store(staged, staged_scales, first, steps, values, exponent, weight, form):
    rows_met, rotated = form
    place, step = first + tl.arange(0, values.shape[0]), first // STEP + tl.arange(0, values.shape[0] // STEP)
    tl.store(staged_scales + step, (exponent << 23).to(tl.float32, bitcast=True) * weight, step < steps)
    factor = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    if rotated:  # noqa: SIM108
        scaled = rotation.rotate(values, factor).to(tl.float16)
    else:
        scaled = (values * factor).to(tl.float16)
    tl.store(staged + place, tl.gather(scaled, rows_met, 0), place < steps * STEP)


@triton.jit
def store_staged(
    values_at: tl.constexpr, source, staged, staged_scales, row, weight, first, width, form, HELD: tl.constexpr,
    WHOLE_ROWS: tl.constexpr,
):  # fmt: skip
    """Stage a share of a row, times `weight`. values_at(source, columns) gives float32, and zeros past `width`.

    `form` is what the weights ask for: their `staging_order`, and whether they are rotated.
    """
    rows_met, rotated = form
    BLOCK_N: tl.constexpr = rows_met.shape[0]
    steps, block = tl.cdiv(width, STEP), tl.arange(0, BLOCK_N)
    held = (values_at(source, first + block),)
    largest = _magnitudes(held[0])
    for i in tl.static_range(1, HELD):
        values = tl.zeros_like(held[0])
        if i * BLOCK_N < width:
            values = values_at(source, i * BLOCK_N + block)
            largest = tl.maximum(largest, _magnitudes(values))
        held += (values,)
    if WHOLE_ROWS:
        for later in range(HELD * BLOCK_N, width, BLOCK_N):
            largest = tl.maximum(largest, _magnitudes(values_at(source, later + block)))
    exponent = tl.maximum((tl.max(largest) >> 23) - 14, 1) + tl.where(rotated, rotation.GROWTH_BITS, 0)
    staged, staged_scales = staged + row.to(tl.int64) * steps * STEP, staged_scales + row.to(tl.int64) * steps
    for i in tl.static_range(HELD):
        if i == 0 or i * BLOCK_N < width:
            _store(staged, staged_scales, first + i * BLOCK_N, steps, held[i], exponent, weight, form)
    if WHOLE_ROWS:
        for later in range(HELD * BLOCK_N, width, BLOCK_N):
            _store(staged, staged_scales, later, steps, values_at(source, later + block), exponent, weight, form)
