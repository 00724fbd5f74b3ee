"""Sums the terms that hidden_grad_kernel.py leaves, in a fixed order, into the routing weights' gradient."""

import triton
import triton.language as tl

from kernels.codegen.declaration import Kernel
from kernels.common.gpu.device_functions import follow_previous_kernel


@triton.jit
def routing_grad(
    dots,  # [sorted rows, terms]
    rows,  # [pairs]
    topk_weights_grad,  # [pairs]
    pairs, terms,
    BLOCK_M: tl.constexpr, TERMS: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    pair = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    row = tl.load(rows + pair, pair < pairs, other=-1).to(tl.int64)[:, None]
    follow_previous_kernel(HOPPER)
    total = tl.zeros((BLOCK_M, TERMS), tl.float32)
    for first in range(0, terms, TERMS):
        term = first + tl.arange(0, TERMS)[None, :]
        total += tl.load(dots + row * terms + term, (row >= 0) & (term < terms), other=0.0)
    tl.store(topk_weights_grad + pair, tl.sum(total, 1), pair < pairs)


KERNEL = Kernel(
    routing_grad,
    arguments=dict(dots="*fp32", rows="*i32", topk_weights_grad="*fp32", pairs="i32", terms="i32"),
    variants=[dict(BLOCK_M=128, TERMS=8, num_warps=4, only_arch=90)],
    keys=[],
    grid=["CeilDiv(pairs, BLOCK_M)"],
)
