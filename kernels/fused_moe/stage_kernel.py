"""Stages 16-bit rows for a product with quantised weights. One program a step."""

import triton
import triton.language as tl

from kernels.codegen.declaration import Kernel, variants
from kernels.common.device_functions import follow_previous_kernel
from kernels.fused_moe.pairs import looked_up
from kernels.fused_moe.staging import STEP, staging_order, store_step


@triton.jit
def stage(
    source,  # [rows, width]
    order,  # the staged row that each goes to; null for the same
    staged,  # [rows, steps * STEP]
    staged_scales,  # [rows, steps]
    weights, format, width,
    HOPPER: tl.constexpr,
):  # fmt: skip
    steps = tl.cdiv(width, STEP)
    row, step = tl.program_id(0) // steps, tl.program_id(0) % steps
    follow_previous_kernel(HOPPER)
    target = looked_up(order, row)
    if target >= 0:
        column = step * STEP + tl.arange(0, STEP)
        values = tl.load(source + row.to(tl.int64) * width + column, column < width, other=0.0).to(tl.float32)
        store_step(staged, staged_scales, target.to(tl.int64) * steps + step, values, staging_order(weights, format))


KERNEL = Kernel(
    stage,
    arguments=dict(
        source="*DTYPE%16", order="*i32", staged="*fp16%16", staged_scales="*fp32", weights="*i32", format="i32",
        width="i32%64",
    ),
    variants=variants(DTYPE=["fp16", "bf16"], num_warps=[2]),
    keys=["DTYPE"],
    grid=["rows * CeilDiv(width, 256)"],
    launch_arguments=["rows"],
)  # fmt: skip
