"""Finishes a first product with quantised weights: sums its splits, adds the bias and activates. One program a step."""

import triton
import triton.language as tl

from kernels.codegen.declaration import Kernel, variants
from kernels.common.device_functions import follow_previous_kernel, present
from kernels.fused_moe import activations
from kernels.fused_moe.pairs import expert_of, looked_up
from kernels.fused_moe.staging import STEP, staging_order, store_step

MAX_SPLITS = tl.constexpr(4)


@triton.jit
def _sum_splits(parts, split_stride, splits, mask):
    total = tl.load(parts, mask, other=0.0)
    for split in tl.static_range(1, MAX_SPLITS):  # unrolled, so that all the loads are in flight together
        total += tl.load(parts + split * split_stride, mask & (split < splits), other=0.0)
    return total


@triton.jit
def activate(
    parts,  # [pairs, splits, part_width]
    bias,  # [experts, width, or twice that if gated] or null
    preactivation,  # [sorted rows, as bias] or null
    hidden,  # [sorted rows, width]; or null, and then the result is staged for `weights`
    rows,  # [pairs] each pair's sorted row; null with no sort
    staged, staged_scales, weights, format,
    ids, wide_ids, experts, splits, part_width, width, gated, activation,
    HOPPER: tl.constexpr,
):  # fmt: skip
    steps = tl.cdiv(width, STEP)
    pair, step = tl.program_id(0) // steps, tl.program_id(0) % steps
    row = looked_up(rows, pair).to(tl.int64)
    expert = expert_of(ids, pair, pair >= 0, wide_ids, experts)
    rows_met = tl.arange(0, STEP) if present(hidden) else staging_order(weights, format)
    follow_previous_kernel(HOPPER)
    if expert < 0:
        return
    column = step * STEP + tl.arange(0, STEP)
    inside = column < width
    inside_up = inside & (gated != 0)
    parts += pair.to(tl.int64) * splits * part_width + column
    gate = _sum_splits(parts, part_width, splits, inside)
    up = _sum_splits(parts + width, part_width, splits, inside_up)
    if present(bias):
        bias_row = bias + expert.to(tl.int64) * (1 + gated) * width + column
        gate += tl.load(bias_row, inside, other=0.0).to(tl.float32)
        up += tl.load(bias_row + width, inside_up, other=0.0).to(tl.float32)
    if present(preactivation):
        kept = preactivation + row * (1 + gated) * width + column
        tl.store(kept, gate, inside)
        tl.store(kept + width, up, inside_up)
    values = activations.activate(activation, gate, tl.where(gated != 0, up, 1.0))
    if present(hidden):
        tl.store(hidden + row * width + column, values, inside)
    else:
        store_step(staged, staged_scales, pair.to(tl.int64) * steps + step, values, rows_met)


KERNEL = Kernel(
    activate,
    arguments=dict(
        parts="*fp32%16", bias="*DTYPE%16", preactivation="*DTYPE%16", hidden="*DTYPE%16", rows="*i32",
        staged="*fp16%16", staged_scales="*fp32", weights="*i32", format="i32", ids="*i32", wide_ids="i32",
        experts="i32", splits="i32", part_width="i32%32", width="i32%8", gated="i32", activation="i32",
    ),
    variants=variants(DTYPE=["fp16", "bf16"], num_warps=[2]),
    keys=["DTYPE"],
    grid=["pairs * CeilDiv(width, 256)"],
    launch_arguments=["pairs"],
)  # fmt: skip
