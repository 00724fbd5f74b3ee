"""The gradient of a narrow matrix: the transpose of each expert's wide rows times its narrow ones, in a fixed order."""

import triton
import triton.language as tl

from kernels.codegen.declaration import Kernel, variants
from kernels.common.gpu.device_functions import follow_previous_kernel, present
from kernels.fused_moe.triton.pairs import looked_up, weight_of
from kernels.fused_moe.triton.thin import parts


@triton.jit
def _store(out, offset, values, mask, narrow, source):
    if narrow:
        tl.store(out.to(source.dtype) + offset, values, mask & present(out))
    else:
        tl.store(out + offset, values, mask & present(out))


@triton.jit
def thin_grad(
    source,  # [tokens or sorted rows, width]
    lows,  # [sorted rows, rank]
    topk_weights,  # [pairs], which multiply `lows`; or null
    out,  # [experts, width * rank], by the two strides; in the source's dtype if `narrow_out`; or null
    low_sums,  # [rank] in out's dtype, for one expert's bias; or null
    order,
    row_starts,  # if null, one expert has all `rows`
    rows, top_k, width, rank, rank_stride, column_stride, narrow_out,
    BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    follow_previous_kernel(HOPPER)
    expert, column = tl.program_id(2), tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    step = tl.program_id(1) * parts.RANK_STEP + tl.arange(0, parts.RANK_STEP)
    end = tl.load(row_starts + expert + 1, present(row_starts), other=rows)
    total, sums = tl.zeros((BLOCK_M, parts.RANK_STEP), tl.float32), tl.zeros((BLOCK_K, parts.RANK_STEP), tl.float32)
    for first in range(tl.load(row_starts + expert, present(row_starts), other=0), end, BLOCK_K):
        live = (first + tl.arange(0, BLOCK_K) < end)[:, None]
        row = tl.minimum(first + tl.arange(0, BLOCK_K), end - 1)[:, None]
        wide = tl.load(source + parts.source_rows(order, row, top_k) * width + column, live & (column < width), 0.0)
        narrow = tl.load(lows + row.to(tl.int64) * rank + step, live & (step < rank), other=0.0)
        narrow *= weight_of(topk_weights, looked_up(order, row), live)
        total, sums = parts.dot(wide.T, narrow, total, source), sums + narrow
    offset = (expert.to(tl.int64) * width) * rank + column.to(tl.int64)[:, None] * column_stride + step * rank_stride
    _store(out, offset, total, (column < width)[:, None] & (step < rank), narrow_out, source)
    _store(low_sums, step, tl.sum(sums, 0), (step < rank) & (tl.program_id(0) == 0), narrow_out, source)


KERNEL = Kernel(
    thin_grad,
    arguments=dict(
        source="*DTYPE%16?", lows="*fp32", topk_weights="*fp32", out="*fp32", low_sums="*fp32", order="*i32",
        row_starts="*i32", rows="i32", top_k="i32", width="i32%8?", rank="i32", rank_stride="i32",
        column_stride="i32", narrow_out="i32",
    ),
    variants=variants(
        DTYPE=["fp32", "fp16", "bf16"], ALIGNED=[True, False], BLOCK_M=[64], BLOCK_K=[32], num_warps=[4], num_stages=[3]
    ),
    keys=["DTYPE", "ALIGNED"],
    grid=["CeilDiv(width, BLOCK_M)", f"CeilDiv(rank, {parts.RANK_STEP.value})", "experts"],
    launch_arguments=["experts"],
)  # fmt: skip
