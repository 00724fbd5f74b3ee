"""weight_grad_kernel.py for sm_90."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kernels.common.gpu.device_functions import follow_previous_kernel
from kernels.fused_moe.triton.grouped import tile_and_block
from kernels.fused_moe.triton.hopper import pipeline
from kernels.fused_moe.triton.hopper.pipeline import BLOCK_N, HALF_M, HALF_N, in_run

BLOCK_K = gl.constexpr(64)


@gluon.jit
def _describe(problem, work):
    row_starts, height, tiles, blocks, band = problem[0]
    expert = work // (tiles * blocks)
    tile, block = tile_and_block(work % (tiles * blocks), tiles, blocks, band)
    first_row = gl.load(row_starts + expert)
    rows, top = gl.load(row_starts + expert + 1) - first_row, tile * 2 * HALF_M
    steps = gl.maximum(gl.cdiv(rows, BLOCK_K), 1)  # an expert with no rows multiplies zeros once
    return steps, height - top, first_row, rows, expert, top, block * BLOCK_N


@gluon.jit
def _load(problem, tile, ring, position):
    _, left_map, right_map, _ = problem
    steps, _, first_row, rows, _, top, column = tile
    for step in range(steps):
        upper, lower, right, barrier = pipeline.claim(ring, position + step, pipeline.STAGE_BYTES)
        pipeline.load(right_map, in_run(first_row, rows, step * BLOCK_K, column), right, barrier)
        pipeline.load(left_map, in_run(first_row, rows, step * BLOCK_K, top), upper, barrier)
        pipeline.load(left_map, in_run(first_row, rows, step * BLOCK_K, top + HALF_M), lower, barrier)


@gluon.jit
def _store(problem, tile, HALF: gl.constexpr, held, part, staging):
    expert, top, column = tile[4:7]
    for i in gl.static_range(2):
        if part == i:
            pipeline.store(problem[3], (expert, top + HALF * HALF_M, column + i * HALF_N), held[i], staging)
    return held


@gluon.jit
def large_weight_grad(left_map, right_map, out_map, row_starts, counter, height, width, BAND: gl.constexpr):
    tiles, blocks = gl.cdiv(height, 2 * HALF_M), gl.cdiv(width, BLOCK_N)
    problem = ((row_starts, height, tiles, blocks, gl.to_tensor(BAND)), left_map, right_map, out_map)
    follow_previous_kernel(True)
    pipeline.run(
        _describe, _load, pipeline.rounded, _store, problem, out_map.shape[0] * tiles * blocks, counter,
        out_map.dtype, out_map.dtype, FLIP_LEFT=True, FLIP_RIGHT=False, GATHER=False,
    )  # fmt: skip
