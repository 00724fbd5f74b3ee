"""Stages 16-bit rows for a product with quantised weights."""

import triton
import triton.language as tl

from kernels.codegen.declaration import Kernel, variants
from kernels.common.gpu.device_functions import follow_previous_kernel, present
from kernels.formats.rotation import has_rotation
from kernels.fused_moe.triton import staging
from kernels.fused_moe.triton.pairs import expert_of, looked_up, weight_of


@triton.jit
def _load(source, column):
    row, width = source
    return tl.load(row + column, column < width, other=0.0).to(tl.float32)


@triton.jit
def stage(
    source,  # [rows, width]
    order,  # null unless the rows are sorted
    topk_weights,  # [pairs], or null for no weighting
    staged,  # [rows, steps * STEP]
    staged_scales,  # [rows, steps]
    ids,  # null if rows are tokens
    wide_ids, experts, weights, format, width,
    WHOLE_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, HELD: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    row, first = staging.row_and_column(width, WHOLE_ROWS)
    follow_previous_kernel(HOPPER)
    pair = looked_up(order, row)
    if not present(ids) or expert_of(ids, pair, present(ids) & (pair >= 0), wide_ids, experts) >= 0:
        form = staging.staging_order(weights, format, BLOCK_N), has_rotation(format)
        values, weight = (source + row.to(tl.int64) * width, width), weight_of(topk_weights, pair, pair >= 0)
        staging.store_staged(_load, values, staged, staged_scales, row, weight, first, width, form, HELD, WHOLE_ROWS)


KERNEL = Kernel(
    stage,
    arguments=dict(
        source="*DTYPE%16", order="*i32", topk_weights="*fp32", staged="*fp16%16", staged_scales="*fp32",
        ids="*i32", wide_ids="i32", experts="i32", weights="*i32", format="i32", width="i32%64",
    ),
    variants=variants(staging.PROGRAMS, DTYPE=["fp16", "bf16"]),
    keys=["DTYPE", "num_warps"],
    grid=["rows * (WHOLE_ROWS ? 1 : CeilDiv(width, BLOCK_N))"],
    launch_arguments=["rows"],
)  # fmt: skip
