"""Sums the weighted results of each token's pairs, in a fixed order, and adds the weighted biases."""

import triton
import triton.language as tl

from kernels.codegen.declaration import Kernel, variants
from kernels.common.device_functions import follow_previous_kernel, present
from kernels.fused_moe.pairs import expert_of


@triton.jit
def _terms(term, token, rows, topk_weights, ids, wide_ids, experts, top_k, splits):
    """For each term of a token's sum, its row of `parts` (negative if there is none) and its weight."""
    pair = token * top_k + term // splits
    inside = term < top_k * splits  # the mask of all the loads, so that they travel together
    live = expert_of(ids, pair, inside, wide_ids, experts) >= 0
    row = tl.where(present(rows), tl.load(rows + pair, inside & present(rows), other=0), pair)
    weight = tl.load(topk_weights + pair, inside & present(topk_weights), other=1.0)
    return tl.where(live, row * splits + term % splits, -1), tl.where(live, weight, 0.0)


@triton.jit
def combine(
    parts,  # [pairs or sorted rows, splits, part_width]
    rows,  # [pairs] each pair's sorted row; null if parts has a row a pair
    bias,  # [experts, width] or null
    topk_weights,  # [pairs], or null for no weighting
    y,  # [tokens, width]
    ids, wide_ids, experts, top_k, splits, part_width, width,
    TERMS: tl.constexpr, BLOCK_N: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    blocks = tl.cdiv(width, BLOCK_N)
    token = tl.program_id(0) // blocks
    column = tl.program_id(0) % blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    term = tl.arange(0, TERMS)[:, None]
    row, weight = _terms(term, token, rows, topk_weights, ids, wide_ids, experts, top_k, splits)
    follow_previous_kernel(HOPPER)
    total = tl.zeros((BLOCK_N,), tl.float32)
    for end in range(TERMS, top_k * splits + TERMS, TERMS):
        values = tl.load(parts + row.to(tl.int64) * part_width + column, (row >= 0) & (column < width), other=0.0)
        total += tl.sum(values.to(tl.float32) * weight, 0)
        if end < top_k * splits:
            row, weight = _terms(end + term, token, rows, topk_weights, ids, wide_ids, experts, top_k, splits)
    if present(bias):
        for pair in range(token * top_k, (token + 1) * top_k):
            expert = expert_of(ids, tl.cast(pair, tl.int32), token >= 0, wide_ids, experts)
            biases = tl.load(bias + expert.to(tl.int64) * width + column, (expert >= 0) & (column < width), other=0.0)
            total += biases.to(tl.float32) * tl.load(topk_weights + pair, expert >= 0, other=0.0)
    tl.store(y + token.to(tl.int64) * width + column, total, column < width)


KERNEL = Kernel(
    combine,
    arguments=dict(
        parts="*PARTS%16", rows="*i32", bias="*DTYPE%16?", topk_weights="*fp32", y="*DTYPE%16?", ids="*i32",
        wide_ids="i32", experts="i32", top_k="i32", splits="i32", part_width="i32%8?", width="i32%8?",
    ),
    variants=[
        *variants(
            [dict(DTYPE=dtype, PARTS=dtype) for dtype in ("fp32", "fp16", "bf16")],
            [dict(ALIGNED=True, TERMS=8, BLOCK_N=1024), dict(ALIGNED=False, TERMS=4, BLOCK_N=256)],
            SPLIT=[False], num_warps=[4],
        ),
        *variants(
            [dict(SPLIT=False, TERMS=8, BLOCK_N=512, num_warps=4), dict(SPLIT=True, TERMS=16, BLOCK_N=32, num_warps=1)],
            DTYPE=["fp16", "bf16"], PARTS=["fp32"], ALIGNED=[True],
        ),
    ],
    keys=["DTYPE", "PARTS", "ALIGNED", "SPLIT"],
    grid=["tokens * CeilDiv(width, BLOCK_N)"],
    launch_arguments=["tokens"],
)  # fmt: skip
