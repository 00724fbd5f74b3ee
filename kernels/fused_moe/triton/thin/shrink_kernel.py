"""Wide rows times a narrow matrix: a router's logits, or the first half of an adapter in either direction."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from kernels.codegen.declaration import Kernel, Variant, variants
from kernels.common.gpu.device_functions import follow_previous_kernel, present
from kernels.fused_moe.triton.thin import parts


@triton.jit
def shrink(
    source,  # [tokens or sorted rows, depth]
    matrices,  # [experts, depth, rank], or the last two swapped if TRANSPOSED
    bias,  # [rank] or null
    out,  # [splits, sorted rows, rank]
    rounded_out,  # the same in the source's dtype, or null
    order, tiles, ids, wide_ids, experts, tile_rows, top_k, depth, rank, scale,
    split_depth, split_stride,  # of the parts in which the sums are left
    early,  # the inputs are older than the previous kernel, so this runs beside it, and so may the next one's start
    ROUTER: tl.constexpr, TRANSPOSED: tl.constexpr, RANK_UNIT: tl.constexpr, TERMS: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SLICES: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    if early == 0:
        follow_previous_kernel(HOPPER)
    elif HOPPER:
        gdc_launch_dependents()
    # That tells of their alignment.
    rank, split_stride = rank // RANK_UNIT * RANK_UNIT, split_stride // RANK_UNIT * RANK_UNIT
    split = tl.program_id(1)
    expert, first_row, rows, column = parts.find_work(tiles, ids, wide_ids, experts, tile_rows, rank, BLOCK_M, BLOCK_N)
    if rows <= 0:
        follow_previous_kernel(HOPPER)
        return
    # The sums are transposed, since the left operand is the one that can be converted in registers.
    row, k_range = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_K)[None, :]
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    if SLICES > 1:  # a small tile has too little for several warps, so each takes its own slice of a step
        k_range += tl.arange(0, SLICES)[:, None, None] * BLOCK_K
        total = tl.zeros((SLICES, BLOCK_N, BLOCK_M), tl.float32)
    k_stride, column_stride = (1, depth) if TRANSPOSED else (rank, 1)
    matrices += expert * depth * rank
    in_matrix = column[:, None] * column_stride + k_range * k_stride
    source_rows = parts.source_rows(order, first_row + tl.minimum(tl.arange(0, BLOCK_M), rows - 1), top_k)
    source += source_rows[:, None] * depth + k_range
    for k in range(split * split_depth, tl.minimum((split + 1) * split_depth, depth), SLICES * BLOCK_K):
        left = tl.load(matrices + k * k_stride + in_matrix, (column < rank)[:, None] & (k_range < depth - k), other=0.0)
        right = tl.load(source + k, (k_range < depth - k) & (row < rows), other=0.0)
        total = parts.dot(left, tl.trans(right), total, right.dtype, TERMS)
    if SLICES > 1:
        total = tl.sum(total, 0)
    offset = tl.load(bias + column, (column < rank) & (present(bias) & (split == 0)), other=0.0).to(tl.float32)
    values, start = total.T * scale + offset[None, :], split * split_stride + first_row.to(tl.int64) * rank
    place, stored = row * rank + column[None, :], (row < rows) & (column < rank)[None, :]
    follow_previous_kernel(HOPPER)
    tl.store(out + start + place, values, stored)
    if not ROUTER and present(rounded_out):
        tl.store(rounded_out + start + place, values, stored)


def _tile(rows: int, columns: int, depth: int, warps: int, stages: int, sliced: bool = False) -> Variant:
    sizes = dict(BLOCK_M=rows, BLOCK_N=columns, BLOCK_K=depth, SLICES=warps if sliced else 1)
    return dict(**sizes, num_warps=warps, num_stages=stages, ALIGNED=True)


def _variants(types: list[Variant], *choices: list[Variant]) -> list[Variant]:
    """Products in float32 take more registers and compile slowly, so they go in short steps."""
    quick = [each for each in types if each["DTYPE"] == "bf16" or each["MATRIX"] == "fp16"]
    slow = variants([each for each in types if each not in quick], *choices, BLOCK_K=[32])
    return [*variants(quick, *choices), *slow]


_FLOAT32 = variants(DTYPE=["fp32", "fp16", "bf16"], MATRIX=["fp32"])
_HALVES: list[Variant] = [dict(DTYPE=dtype, MATRIX=dtype) for dtype in ("fp16", "bf16")]
_SCALAR = {**_tile(16, 16, 32, 2, 3), "ALIGNED": False, "RANK_UNIT": 1}
_FEW_LOGITS = variants([_tile(16, 16, 64, 2, 5)], RANK_UNIT=[8, 1])
_ROUTERS = [
    *_variants([*_FLOAT32, *_HALVES], [*_FEW_LOGITS, {**_tile(64, 64, 64, 4, 4), "RANK_UNIT": 8}, _SCALAR]),
    *variants(_HALVES, [_tile(128, 128, 64, 4, 3)], RANK_UNIT=[8]),
]
_FORMS: list[Variant] = [*variants(TRANSPOSED=[False], RANK_UNIT=[8, 1]), dict(TRANSPOSED=True, RANK_UNIT=1)]
# Few rows have too few sums for a factor's roundings to even out, so they take it in two terms.
_FEW_ROWS = {**_tile(8, 16, 64, 4, 4, sliced=True), "TERMS": 2}
_MANY_ROWS = variants([_tile(64, 16, 64, 4, 3, sliced=True), _tile(128, 16, 64, 4, 3)], TERMS=[1])
_ADAPTERS = [
    *_variants(_FLOAT32, [_FEW_ROWS, *_MANY_ROWS], _FORMS),
    *variants(_FLOAT32, [_SCALAR], TRANSPOSED=[False, True], TERMS=[2]),
]
KERNEL = Kernel(
    shrink,
    arguments=dict(
        source="*DTYPE%16?", matrices="*MATRIX%16?", bias="*MATRIX", out="*fp32%16?", rounded_out="*DTYPE%16?",
        **parts.ROUTING, top_k="i32", depth="i32%8?", rank="i32", scale="fp32", split_depth="i32%8?",
        split_stride="i64", early="i32",
    ),
    variants=[*variants(_ROUTERS, TRANSPOSED=[False], TERMS=[3], ROUTER=[True]), *variants(_ADAPTERS, ROUTER=[False])],
    keys=["DTYPE", "MATRIX", "ROUTER", "TRANSPOSED", "ALIGNED", "RANK_UNIT", "BLOCK_M"],
    grid=[parts.grid("rank"), "CeilDiv(depth, split_depth)"],
    launch_arguments=["max_tiles"],
)  # fmt: skip
