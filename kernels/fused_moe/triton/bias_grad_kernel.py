"""Sums each expert's sorted rows, in a fixed order."""

import triton
import triton.language as tl

from kernels.codegen.declaration import Kernel, variants
from kernels.common.gpu.device_functions import follow_previous_kernel, present


@triton.jit
def bias_grad(
    source,  # [sorted rows, width]
    topk_weights,  # [pairs], or null for no weighting
    out,  # [experts, width]
    order, row_starts, width,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    follow_previous_kernel(HOPPER)
    expert, column = tl.program_id(1), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    end = tl.load(row_starts + expert + 1)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(tl.load(row_starts + expert), end, BLOCK_M):
        row = first + tl.arange(0, BLOCK_M)[:, None]
        values = tl.load(source + row.to(tl.int64) * width + column, (row < end) & (column < width), other=0.0)
        weighted = (row < end) & present(topk_weights)
        total += values.to(tl.float32) * tl.load(topk_weights + tl.load(order + row, weighted), weighted, other=1.0)
    tl.store(out + expert.to(tl.int64) * width + column, tl.sum(total, 0), column < width)


KERNEL = Kernel(
    bias_grad,
    arguments=dict(
        source="*DTYPE%16", topk_weights="*fp32", out="*DTYPE%16", order="*i32", row_starts="*i32", width="i32%8?",
    ),
    variants=variants(DTYPE=["fp32", "fp16", "bf16"], ALIGNED=[True, False], BLOCK_M=[64], BLOCK_N=[64], num_warps=[4]),
    keys=["DTYPE", "ALIGNED"],
    grid=["CeilDiv(width, BLOCK_N)", "experts"],
    launch_arguments=["experts"],
)  # fmt: skip
