"""Each expert's weight gradient: the transpose of its rows of one sorted matrix times its rows of another."""

import triton
import triton.language as tl

from kernels.codegen.declaration import Kernel, variants
from kernels.common.gpu.device_functions import follow_previous_kernel
from kernels.fused_moe.triton import grouped
from kernels.fused_moe.triton.grouped import dot, tile
from kernels.fused_moe.triton.hopper import pipeline
from kernels.fused_moe.triton.hopper.weight_grad import large_weight_grad


@triton.jit
def weight_grad(
    left,  # [sorted rows, height]
    right,  # [sorted rows, width]
    out,  # [experts, height, width]
    row_starts, height, width,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BAND: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    follow_previous_kernel(HOPPER)
    tiles, blocks = tl.cdiv(height, BLOCK_M), tl.cdiv(width, BLOCK_N)
    expert = tl.program_id(0) // (tiles * blocks)
    tile, block = grouped.tile_and_block(tl.program_id(0) % (tiles * blocks), tiles, blocks, BAND)
    m, n = tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None], block * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    end = tl.load(row_starts + expert + 1)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(tl.load(row_starts + expert), end, BLOCK_K):
        row = first + tl.arange(0, BLOCK_K)
        a = tl.load(left + row.to(tl.int64)[None, :] * height + m, (row < end)[None, :] & (m < height), other=0.0)
        b = tl.load(right + row.to(tl.int64)[:, None] * width + n, (row < end)[:, None] & (n < width), other=0.0)
        total = dot(a, b, total)
    tl.store(out + (expert.to(tl.int64) * height + m) * width + n, total, (m < height) & (n < width))


KERNEL = Kernel(
    weight_grad,
    arguments=dict(
        left="*DTYPE%16", left_map="DTYPE[1, 1, 64, 64]", right="*DTYPE%16",
        right_map="DTYPE[1, 1, 64, 256]", out="*DTYPE%16", out_map="DTYPE[1, 64, 128]",
        row_starts="*i32", counter="*i32", height="i32%8?", width="i32%8?",
    ),
    variants=[
        *variants(
            [pipeline.TILE | dict(function=large_weight_grad, BAND=16), tile(128, 128, 32, warps=4, stages=4)],
            grouped.SIXTEEN_BITS,
        ),
        *variants([tile(64, 64, 32, warps=4, stages=3)], [dict(DTYPE="fp32", ALIGNED=True), *grouped.UNALIGNED]),
    ],
    keys=["DTYPE", "ALIGNED"],
    grid=[grouped.grid("experts * CeilDiv(height, BLOCK_M) * CeilDiv(width, BLOCK_N)")],
    launch_arguments=["experts"],
)  # fmt: skip
