"""Sums the weighted results of each token's pairs, in a fixed order, and adds the weighted biases."""

import triton
import triton.language as tl

from kernels.codegen.declaration import Kernel, variants
from kernels.common.gpu.device_functions import follow_previous_kernel, present
from kernels.fused_moe.triton.pairs import expert_of, weight_of


@triton.jit
def _terms(term, token, rows, part_weights, ids, wide_ids, experts, top_k, splits):
    """For each term of a token's sum, its row of `parts` (negative if there is none) and its weight."""
    pair = token * top_k + term // splits
    inside = term < top_k * splits  # the mask of all the loads, so that they travel together
    live = expert_of(ids, pair, inside, wide_ids, experts) >= 0
    row = tl.where(present(rows), tl.load(rows + pair, inside & present(rows), other=0), pair)
    weight = weight_of(part_weights, pair, inside)
    return tl.where(live, row * splits + term % splits, -1), tl.where(live, weight, 0.0)


@triton.jit
def _sum_terms(parts, row, weight, column, part_width, width):
    values = tl.load(parts + row.to(tl.int64) * part_width + column, (row >= 0) & (column < width), other=0.0)
    return tl.sum(values.to(tl.float32) * weight, 0)


@triton.jit
def combine(
    parts,  # [sorted rows, splits, part_width]
    rows,  # [pairs] each pair's sorted row; null with no sort
    bias,  # [experts, width] or null
    topk_weights,  # [pairs], for the biases
    part_weights,  # the same for `parts`, or null if those need none
    y,  # [tokens, width]
    adds_to_y,
    ids, wide_ids, experts, top_k, splits, part_width, width,
    pieces,  # programs to a token; each looks up all its terms, which costs more than summing a block
    SPLIT: tl.constexpr, TERMS: tl.constexpr, BLOCK_N: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    token, splits, term = tl.program_id(0) // pieces, splits if SPLIT else 1, tl.arange(0, TERMS)[:, None]
    first_rows, first_weights = _terms(term, token, rows, part_weights, ids, wide_ids, experts, top_k, splits)
    follow_previous_kernel(HOPPER)
    for first in range(tl.program_id(0) % pieces * BLOCK_N, width, pieces * BLOCK_N):
        column = tl.multiple_of(first, BLOCK_N) + tl.arange(0, BLOCK_N)
        total = _sum_terms(parts, first_rows, first_weights, column, part_width, width)
        for later in range(TERMS, top_k * splits, TERMS):
            row, weight = _terms(later + term, token, rows, part_weights, ids, wide_ids, experts, top_k, splits)
            total += _sum_terms(parts, row, weight, column, part_width, width)
        if present(bias):
            for pair in range(token * top_k, (token + 1) * top_k):
                expert = expert_of(ids, tl.cast(pair, tl.int32), token >= 0, wide_ids, experts).to(tl.int64)
                biases = tl.load(bias + expert * width + column, (expert >= 0) & (column < width), other=0.0)
                total += biases.to(tl.float32) * tl.load(topk_weights + pair, expert >= 0, other=0.0)
        place = y + token.to(tl.int64) * width + column
        if adds_to_y:
            total += tl.load(place, column < width, other=0.0).to(tl.float32)
        tl.store(place, total, column < width)


KERNEL = Kernel(
    combine,
    arguments=dict(
        parts="*PARTS%16", rows="*i32", bias="*DTYPE%16?", topk_weights="*fp32", part_weights="*fp32", y="*DTYPE%16?",
        adds_to_y="i32", ids="*i32", wide_ids="i32", experts="i32", top_k="i32", splits="i32", part_width="i32%8?",
        width="i32%8?", pieces="i32",
    ),
    variants=[
        *variants(
            [dict(DTYPE=dtype, PARTS=dtype) for dtype in ("fp32", "fp16", "bf16")],
            [dict(ALIGNED=True, TERMS=8, num_warps=2), dict(ALIGNED=False, TERMS=4, num_warps=4)],
            SPLIT=[False], BLOCK_N=[512],
        ),
        *variants(
            [dict(SPLIT=False, TERMS=8, BLOCK_N=512, num_warps=4), dict(SPLIT=True, TERMS=16, BLOCK_N=32, num_warps=1)],
            DTYPE=["fp16", "bf16"], PARTS=["fp32"], ALIGNED=[True],
        ),
    ],
    keys=["DTYPE", "PARTS", "ALIGNED", "SPLIT"],
    grid=["tokens * pieces"],
    launch_arguments=["tokens"],
)  # fmt: skip
