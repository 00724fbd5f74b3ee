"""Finishes a first product with quantised weights: sums its splits, adds the bias and activates."""

import triton
import triton.language as tl

from kernels.activations.activate import ARGUMENTS
from kernels.codegen.declaration import Kernel, variants
from kernels.common.gpu.device_functions import follow_previous_kernel, prefetch, present
from kernels.formats.rotation import has_rotation
from kernels.fused_moe.triton import staging
from kernels.fused_moe.triton.epilogue import epilogue, keep_by_pointer, sum_splits
from kernels.fused_moe.triton.pairs import expert_of, looked_up, weight_of


@triton.jit
def _activated(source, column):
    parts, splits, part_width, layer, hidden, row, expert = source
    width, gated = layer[2:4]
    inside = column < width
    parts += row * splits * part_width + column
    gate = sum_splits(parts, part_width, splits, inside)
    up = sum_splits(parts + width, part_width, splits, inside & (gated != 0))
    values, _ = epilogue(layer, expert, column, gate, up, keep_by_pointer, (row, inside))
    if present(hidden):
        tl.store(hidden + row * width + column, values, inside)
    return values


@triton.jit
def _routing_of_row(routing, row, end_row):
    order, topk_weights, ids, wide_ids, experts = routing
    pair = looked_up(order, tl.minimum(row, end_row - 1))
    return expert_of(ids, pair, pair >= 0, wide_ids, experts), weight_of(topk_weights, pair, pair >= 0)


@triton.jit
def activate(
    parts,  # [sorted rows, splits, part_width]
    bias,  # [experts, width, or twice that if gated] or null
    preactivation,  # [sorted rows, as bias] or null
    hidden,  # [sorted rows, width] or null
    order,  # null with no sort
    topk_weights,  # [pairs], which the staged rows are multiplied by; or null
    staged,  # the same for `weights`, or null
    staged_scales, weights, format,
    ids, wide_ids, experts, splits, part_width, width, gated, activation, parameter_a, parameter_b, pairs, rows_each,
    WHOLE_ROWS: tl.constexpr,  # only if staging
    BLOCK_N: tl.constexpr, HELD: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    run, first = staging.row_and_column(width, WHOLE_ROWS)
    first_row, end_row = run * rows_each, tl.minimum((run + 1) * rows_each, pairs)
    rows_met = staging.staging_order(weights, format, BLOCK_N) if present(staged) else tl.arange(0, BLOCK_N)
    form = rows_met, has_rotation(format)
    routing = order, topk_weights, ids, wide_ids, experts
    expert, weight = _routing_of_row(routing, first_row, end_row)
    follow_previous_kernel(HOPPER)
    if HELD > 1 and rows_each > 1:  # the rows are taken in turn, but can travel together
        row_bytes = splits * part_width * (parts.dtype.element_ty.primitive_bitwidth // 8)
        rows = first_row + tl.arange(0, 128)
        prefetch(parts + rows.to(tl.int64) * splits * part_width, row_bytes, (rows < end_row) & (expert >= 0), HOPPER)
    layer = bias, preactivation, width, gated, (activation, parameter_a, parameter_b)
    for number in range(first_row, end_row):
        row, following = tl.cast(number, tl.int64), _routing_of_row(routing, number + 1, end_row)
        if expert >= 0:
            source = parts, splits, part_width, layer, hidden, row, expert
            if not WHOLE_ROWS and not present(staged):
                _activated(source, first + tl.arange(0, BLOCK_N))
            else:
                staging.store_staged(
                    _activated, source, staged, staged_scales, row, weight, first, width, form, HELD, WHOLE_ROWS
                )
        expert, weight = following


# With many rows, instructions set the pace. Small blocks spend few on columns past the end.
_MANY_ROWS = dict(num_warps=2, BLOCK_N=512, HELD=4, WHOLE_ROWS=True, maxnreg=80, only_arch=90)
KERNEL = Kernel(
    activate,
    arguments=dict(
        parts="*PARTS%16", bias="*DTYPE%16", preactivation="*DTYPE%16", hidden="*DTYPE%16", order="*i32",
        topk_weights="*fp32", staged="*fp16%16", staged_scales="*fp32", weights="*i32", format="i32", ids="*i32",
        wide_ids="i32", experts="i32", splits="i32", part_width="i32%32", width="i32%8", gated="i32", **ARGUMENTS,
        pairs="i32", rows_each="i32",
    ),
    variants=variants(
        [
            *variants(DTYPE=["fp16", "bf16"], PARTS=["fp32"]),
            *(dict(DTYPE=dtype, PARTS=dtype, only_arch=90) for dtype in ("fp16", "bf16")),  # of the Gluon kernel
        ],
        [*staging.PROGRAMS, _MANY_ROWS],
    ),
    keys=["DTYPE", "PARTS", "WHOLE_ROWS", "num_warps"],
    grid=["CeilDiv(pairs, rows_each) * (WHOLE_ROWS ? 1 : CeilDiv(width, BLOCK_N))"],
)  # fmt: skip
