"""Wide rows times a narrow matrix: a router's logits, or the first half of an adapter in either direction."""

import triton
import triton.language as tl

from kernels.codegen.declaration import Kernel, variants
from kernels.common.gpu.device_functions import follow_previous_kernel, present
from kernels.fused_moe.triton.thin import parts


@triton.jit
def shrink(
    source,  # [tokens or sorted rows, depth]
    matrices,  # [experts, depth, rank], or the last two swapped if TRANSPOSED
    bias,  # [rank] or null
    out,  # [sorted rows, rank]
    order, tiles, ids, wide_ids, experts, tile_rows, top_k, depth, rank, scale,
    TRANSPOSED: tl.constexpr, RANK_UNIT: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    follow_previous_kernel(HOPPER)
    expert, first_row, rows = parts.find_rows(tiles, ids, wide_ids, experts, tile_rows, BLOCK_M)
    if rows <= 0:
        return
    rank = rank // RANK_UNIT * RANK_UNIT  # that tells of its alignment
    row, k_range = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_K)
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    k_stride, column_stride = (1, depth) if TRANSPOSED else (rank, 1)
    a = source + parts.source_rows(order, first_row + tl.minimum(row, rows - 1), top_k) * depth + k_range[None, :]
    b = matrices + expert * depth * rank + k_range[:, None] * k_stride + column.to(tl.int64) * column_stride
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(0, depth, BLOCK_K):
        inside = k_range < depth - k
        left = tl.load(a + k, (row < rows) & inside[None, :], other=0.0)
        right = tl.load(b + tl.cast(k, tl.int64) * k_stride, inside[:, None] & (column < rank), other=0.0)
        total = parts.dot(left, right, total, source)
    total = total * scale + tl.load(bias + column, (column < rank) & present(bias), other=0.0).to(tl.float32)
    tl.store(out + (first_row + row).to(tl.int64) * rank + column, total, (row < rows) & (column < rank))


_FLOAT32 = variants(DTYPE=["fp32", "fp16", "bf16"], MATRIX=["fp32"])
_ANY = [*_FLOAT32, *(dict(DTYPE=dtype, MATRIX=dtype) for dtype in ("fp16", "bf16"))]
_USUAL = dict(BLOCK_M=32, BLOCK_N=16, BLOCK_K=64, num_warps=2, num_stages=6)
_LARGE = dict(BLOCK_M=64, BLOCK_N=64, BLOCK_K=32, num_warps=4, num_stages=4)  # for a router with many tokens
_SCALAR = _USUAL | dict(ALIGNED=False, RANK_UNIT=1, BLOCK_K=32)
KERNEL = Kernel(
    shrink,
    arguments=dict(
        source="*DTYPE%16?", matrices="*MATRIX%16?", bias="*MATRIX", out="*fp32", **parts.ROUTING, top_k="i32",
        depth="i32%8?", rank="i32", scale="fp32",
    ),
    variants=[
        *variants(_ANY, [_USUAL, _LARGE], TRANSPOSED=[False], ALIGNED=[True], RANK_UNIT=[8]),
        *variants(_ANY, [_USUAL | dict(ALIGNED=True, RANK_UNIT=1), _SCALAR], TRANSPOSED=[False]),
        *variants(_FLOAT32, [_USUAL | dict(ALIGNED=True, RANK_UNIT=1), _SCALAR], TRANSPOSED=[True]),
    ],
    keys=["DTYPE", "MATRIX", "TRANSPOSED", "ALIGNED", "RANK_UNIT", "BLOCK_M"],
    grid=[parts.ROW_PROGRAMS, "CeilDiv(rank, BLOCK_N)"],
    launch_arguments=["max_tiles"],
)  # fmt: skip
