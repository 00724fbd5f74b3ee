"""Sums each token's weighted expert outputs, in a fixed order, and adds the weighted biases."""

import triton
import triton.language as tl

from kernels.codegen.declaration import Kernel, variants
from kernels.common.device_functions import follow_previous_kernel, present
from kernels.fused_moe.pairs import expert_of

MAX_TOP_K = tl.constexpr(32)


@triton.jit
def combine(
    parts,  # [pairs, splits, part_width]
    bias,  # [experts, width] or null
    topk_weights,  # [pairs]
    y,  # [tokens, width]
    ids, wide_ids, experts, top_k, splits, part_width, width,
    TERMS: tl.constexpr, BLOCK_N: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    blocks = tl.cdiv(width, BLOCK_N)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    slots = tl.arange(0, MAX_TOP_K)
    chosen = expert_of(ids, token * top_k + slots, slots < top_k, wide_ids, experts) >= 0
    live_slots = tl.sum(chosen.to(tl.int64) << slots.to(tl.int64))
    reciprocal = tl.cdiv(1 << 16, splits)  # divides exactly for so few terms
    follow_previous_kernel(HOPPER)
    parts += token * top_k * splits * part_width + column
    total = tl.zeros((BLOCK_N,), tl.float32)
    for first in range(0, top_k * splits, TERMS):
        for i in tl.static_range(TERMS):  # unrolled, so that the loads are in flight together
            live = (live_slots >> ((first + i) * reciprocal >> 16)) & 1 != 0
            total += tl.load(parts + (first + i) * part_width, live & (column < width), other=0.0).to(tl.float32)
    if present(bias):
        for slot in range(top_k):
            pair = token * top_k + slot
            expert = expert_of(ids, pair, slot >= 0, wide_ids, experts)
            biases = tl.load(bias + expert.to(tl.int64) * width + column, (expert >= 0) & (column < width), other=0.0)
            total += biases.to(tl.float32) * tl.load(topk_weights + pair, expert >= 0, other=0.0)
    tl.store(y + token * width + column, total, column < width)


KERNEL = Kernel(
    combine,
    arguments=dict(
        parts="*PARTS%16", bias="*DTYPE%16?", topk_weights="*fp32", y="*DTYPE%16?", ids="*i32", wide_ids="i32",
        experts="i32", top_k="i32", splits="i32", part_width="i32%8?", width="i32%8?",
    ),
    variants=[
        *variants(
            [dict(DTYPE=dtype, PARTS=dtype) for dtype in ("fp32", "fp16", "bf16")],
            [dict(ALIGNED=True, TERMS=8, BLOCK_N=256), dict(ALIGNED=False, TERMS=4, BLOCK_N=64)],
            num_warps=[1],
        ),
        *variants([dict(PARTS="fp32", ALIGNED=True, TERMS=24, BLOCK_N=128, num_warps=1)], DTYPE=["fp16", "bf16"]),
    ],
    keys=["DTYPE", "PARTS", "ALIGNED"],
    grid=["tokens * CeilDiv(width, BLOCK_N)"],
    launch_arguments=["tokens"],
)  # fmt: skip
