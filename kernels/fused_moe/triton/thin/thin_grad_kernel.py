"""The gradient of a narrow matrix: the transpose of each expert's narrow rows times its wide ones, in a fixed order."""

import triton
import triton.language as tl

from kernels.codegen.declaration import Kernel, variants
from kernels.common.gpu.device_functions import follow_previous_kernel, present
from kernels.fused_moe.triton.pairs import looked_up, weight_of
from kernels.fused_moe.triton.thin import parts


@triton.jit
def thin_grad(
    source,  # [tokens or sorted rows, width]
    lows,  # [sorted rows, rank]
    topk_weights,  # [pairs], which multiply `lows`; or null
    out,  # [experts, rank, width], or the last two swapped if TRANSPOSED; or null
    low_sums,  # [experts, rank], for a bias; or null
    order,
    row_starts,  # if null, the `experts` are even shares of all `rows`, and there is no `order`
    rows, top_k, width, rank,
    TRANSPOSED: tl.constexpr, RANK_UNIT: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    follow_previous_kernel(HOPPER)
    rank, expert, share = rank // RANK_UNIT * RANK_UNIT, tl.program_id(2), tl.cdiv(rows, tl.num_programs(2))
    step = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    start = tl.load(row_starts + expert, present(row_starts), other=expert * share)
    end = tl.load(row_starts + expert + 1, present(row_starts), other=tl.minimum((expert + 1) * share, rows))
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(start, end, BLOCK_K):
        live, row = first + tl.arange(0, BLOCK_K) < end, tl.minimum(first + tl.arange(0, BLOCK_K), end - 1)
        narrow = tl.load(lows + row.to(tl.int64)[None, :] * rank + step, live[None, :] & (step < rank), other=0.0)
        if BLOCK_M == 16:  # the large tiles are a router's, which has no routing
            narrow *= weight_of(topk_weights, looked_up(order, row), live)[None, :]
            row = parts.source_rows(order, row, top_k)
        wide = tl.load(source + row.to(tl.int64)[:, None] * width + column, live[:, None] & (column < width), other=0.0)
        total = parts.dot(narrow, wide, total, wide.dtype)
    place = column.to(tl.int64) * rank + step if TRANSPOSED else step.to(tl.int64) * width + column
    tl.store(out + expert.to(tl.int64) * width * rank + place, total, (step < rank) & (column < width) & present(out))
    if present(low_sums) & (tl.program_id(1) == 0):
        sums = tl.zeros((BLOCK_M, 32), tl.float32)
        for first in range(start, end, 32):
            summed = first + tl.arange(0, 32)[None, :]
            sums += tl.load(lows + summed.to(tl.int64) * rank + step, (summed < end) & (step < rank), other=0.0)
        tl.store(low_sums + expert * rank + step, tl.sum(sums, 1, keep_dims=True), step < rank)


_THIN = variants(
    [
        *variants([dict(DTYPE="bf16", BLOCK_N=256, BLOCK_K=32, ALIGNED=True)], RANK_UNIT=[8, 1]),
        *variants([dict(BLOCK_N=64, BLOCK_K=32)], DTYPE=["fp32", "fp16"], ALIGNED=[True], RANK_UNIT=[8, 1]),
        *variants([dict(BLOCK_N=64, BLOCK_K=32)], DTYPE=["fp32", "fp16", "bf16"], ALIGNED=[False], RANK_UNIT=[1]),
    ],
    TRANSPOSED=[False, True], BLOCK_M=[16], num_warps=[4], num_stages=[4],
)  # fmt: skip
_LARGE = variants(
    [
        dict(DTYPE="bf16", BLOCK_M=128, BLOCK_N=256, BLOCK_K=64, num_warps=8, num_stages=3),
        dict(DTYPE="bf16", BLOCK_M=64, BLOCK_N=256, BLOCK_K=32, num_warps=4, num_stages=4),
        *variants([dict(BLOCK_M=64, BLOCK_N=64, BLOCK_K=32, num_warps=4, num_stages=3)], DTYPE=["fp32", "fp16"]),
    ],
    [dict(ALIGNED=True, RANK_UNIT=8, TRANSPOSED=True)],
)
KERNEL = Kernel(
    thin_grad,
    arguments=dict(
        source="*DTYPE%16?", lows="*fp32%16?", topk_weights="*fp32", out="*fp32%16?", low_sums="*fp32", order="*i32",
        row_starts="*i32", rows="i32", top_k="i32", width="i32%8?", rank="i32",
    ),
    variants=[*_THIN, *_LARGE],
    keys=["DTYPE", "TRANSPOSED", "ALIGNED", "RANK_UNIT", "BLOCK_M"],
    grid=["CeilDiv(rank, BLOCK_M)", "CeilDiv(width, BLOCK_N)", "experts"],
    launch_arguments=["experts"],
)  # fmt: skip
