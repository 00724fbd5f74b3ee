"""Copies each token to the sorted rows of its pairs, reading it once."""

import triton
import triton.language as tl

from kernels.codegen.declaration import Kernel, variants
from kernels.common.gpu.device_functions import follow_previous_kernel


@triton.jit
def spread(
    source,  # [tokens, width]
    rows,  # [pairs]
    out,  # [sorted rows, width]
    top_k, width,
    BLOCK_N: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    blocks = tl.cdiv(width, BLOCK_N)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    follow_previous_kernel(HOPPER)
    values = tl.load(source + token * width + column, column < width)
    for slot in range(top_k):
        row = tl.load(rows + token * top_k + slot).to(tl.int64)
        tl.store(out + row * width + column, values, (column < width) & (row >= 0))


KERNEL = Kernel(
    spread,
    arguments=dict(source="*DTYPE%16?", rows="*i32", out="*DTYPE%16", top_k="i32", width="i32%8?"),
    variants=variants(DTYPE=["fp32", "fp16", "bf16"], ALIGNED=[True, False], BLOCK_N=[512], num_warps=[2]),
    keys=["DTYPE", "ALIGNED"],
    grid=["tokens * CeilDiv(width, BLOCK_N)"],
    launch_arguments=["tokens"],
)
