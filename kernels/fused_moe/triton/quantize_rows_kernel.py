"""Quantises rows to 8 bits with a scale each, as fused_moe.h defines it. One program a row."""

import triton
import triton.language as tl

from kernels.codegen.declaration import Kernel, variants
from kernels.common.gpu.device_functions import follow_previous_kernel, present
from kernels.formats.decoders import EIGHT_BITS
from kernels.fused_moe.triton.pairs import expert_of, looked_up

ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves no fraction


@triton.jit
def _load(source, smooth_scale, smoothed, column, width):
    values = tl.load(source + column, column < width, other=0.0).to(tl.float32)
    return values * tl.load(smooth_scale + column, (column < width) & smoothed, other=1.0)


@triton.jit
def quantize_rows(
    source,  # [rows, width]
    smooth_scale,  # [experts, width] or null
    out,  # [rows, width]
    out_scales,  # [rows]
    order,  # the pair in each row, if rows are sorted
    ids,  # null if rows are tokens
    wide_ids, experts, width,
    BLOCK_N: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    pair = looked_up(order, row)
    expert = expert_of(ids, pair, present(ids) & (pair >= 0), wide_ids, experts)
    follow_previous_kernel(HOPPER)
    if present(ids) & (expert < 0):
        return
    smoothed, start = present(smooth_scale), row.to(tl.int64) * width
    smooth_scale += expert.to(tl.int64) * width
    bits = tl.zeros((BLOCK_N,), tl.int32)  # as integers, NaN is the largest magnitude
    for first in range(0, width, BLOCK_N):
        values = _load(source + start, smooth_scale, smoothed, first + tl.arange(0, BLOCK_N), width)
        bits = tl.maximum(bits, values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    LARGEST: tl.constexpr = 127.0 if out.dtype.element_ty.is_int() else 448.0
    scale = tl.div_rn(tl.max(bits).to(tl.float32, bitcast=True), LARGEST)
    tl.store(out_scales + row, scale)
    usable = (scale > 0) & (scale < float("inf"))
    # One correction by the remainder rounds as a division would, in a third of its instructions.
    lift = tl.where(scale < 2.0**-60, 2.0**64, 1.0)
    divisor = scale * lift
    reciprocal = tl.div_rn(1.0, divisor)
    for first in range(0, width, BLOCK_N):
        column = first + tl.arange(0, BLOCK_N)
        values = _load(source + start, smooth_scale, smoothed, column, width) * lift
        levels = values * reciprocal
        levels = tl.fma(tl.fma(-levels, divisor, values), reciprocal, levels)
        levels = tl.where(usable, tl.clamp(levels, -LARGEST, LARGEST), 0.0)
        if out.dtype.element_ty.is_int():
            levels = (levels + ROUNDER).to(tl.int32, bitcast=True)
        tl.store(out + start + column, levels.to(out.dtype.element_ty), column < width)


KERNEL = Kernel(
    quantize_rows,
    arguments=dict(
        source="*DTYPE%16?", smooth_scale="*fp32%16?", out="*OPERAND%16", out_scales="*fp32", order="*i32", ids="*i32",
        wide_ids="i32", experts="i32", width="i32%64",
    ),
    variants=variants(
        [dict(FEW=False, BLOCK_N=512, num_warps=1), dict(FEW=True, BLOCK_N=4096, num_warps=16)],
        EIGHT_BITS, DTYPE=["fp32", "fp16", "bf16"], ALIGNED=[True, False],
    ),
    keys=["FORMAT", "DTYPE", "ALIGNED", "FEW"],
    grid=["rows"],
    launch_arguments=["rows"],
)  # fmt: skip
