"""Each expert's weight gradient: the transpose of its rows of one sorted matrix times its rows of another."""

import triton
import triton.language as tl

from kernels.codegen.declaration import Kernel, variants
from kernels.common.device_functions import follow_previous_kernel
from kernels.fused_moe import grouped
from kernels.fused_moe.grouped import COPY_ENGINE, dot, load_rows, split_columns, tile


@triton.jit
def weight_grad(
    left,  # [sorted rows, height]
    left_map,  # the same, ragged
    right,  # [sorted rows, width]
    right_map,  # the same, ragged
    out,  # [experts, height, width]
    out_map,  # the same
    row_starts, height, width,
    run,  # tiles a program: more hide each other's stores, fewer balance uneven experts
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BAND: tl.constexpr,
    TMA: tl.constexpr, FLATTEN: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    follow_previous_kernel(HOPPER)
    expert = tl.program_id(1)
    first_row = tl.load(row_starts + expert)
    rows = tl.load(row_starts + expert + 1) - first_row
    steps = tl.maximum(tl.cdiv(rows, BLOCK_K), 1)  # an expert with no rows multiplies zeros once
    tiles, blocks = tl.cdiv(height, BLOCK_M), tl.cdiv(width, BLOCK_N)
    first_work = tl.program_id(0) * run
    for work in tl.range(first_work, tl.minimum(first_work + run, tiles * blocks), flatten=FLATTEN):
        tile, block = grouped.tile_and_block(work, tiles, blocks, BAND)
        top, first_column = tile * BLOCK_M, block * BLOCK_N
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        if TMA:
            for step in range(steps):
                a = load_rows(left_map, first_row, rows, step * BLOCK_K, top)
                total = dot(a.T, load_rows(right_map, first_row, rows, step * BLOCK_K, first_column), total)
            halves = split_columns(total.to(out_map.dtype))
            for i in tl.static_range(2):
                out_map.store([expert, top, first_column + i * (BLOCK_N // 2)], halves[i].reshape(out_map.block_shape))
        else:
            m, n = top + tl.arange(0, BLOCK_M)[:, None], first_column + tl.arange(0, BLOCK_N)[None, :]
            for step in range(steps):
                row = step * BLOCK_K + tl.arange(0, BLOCK_K)
                sorted_row = (first_row + row).to(tl.int64)
                a = tl.load(left + sorted_row[None, :] * height + m, (row < rows)[None, :] & (m < height), other=0.0)
                b = tl.load(right + sorted_row[:, None] * width + n, (row < rows)[:, None] & (n < width), other=0.0)
                total = dot(a, b, total)
            tl.store(out + (expert.to(tl.int64) * height + m) * width + n, total, (m < height) & (n < width))


KERNEL = Kernel(
    weight_grad,
    arguments=dict(
        left="*DTYPE%16", left_map="DTYPE[1, BLOCK_K, BLOCK_M]", right="*DTYPE%16",
        right_map="DTYPE[1, BLOCK_K, BLOCK_N]", out="*DTYPE%16", out_map="DTYPE[1, BLOCK_M, BLOCK_N // 2]",
        row_starts="*i32", height="i32%8?", width="i32%8?", run="i32",
    ),
    variants=[
        *variants(
            [tile(128, 256, 64, warps=8, stages=4, loads=COPY_ENGINE), tile(128, 128, 32, warps=4, stages=4)],
            grouped.SIXTEEN_BITS,
        ),
        *variants([tile(64, 64, 32, warps=4, stages=3)], [dict(DTYPE="fp32", ALIGNED=True), *grouped.UNALIGNED]),
    ],
    keys=["DTYPE", "ALIGNED"],
    grid=["CeilDiv(CeilDiv(height, BLOCK_M) * CeilDiv(width, BLOCK_N), run)", "experts"],
    launch_arguments=["experts"],
)  # fmt: skip
