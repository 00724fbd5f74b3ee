"""product_kernel.py for large batches."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kernels.common.device_functions import follow_previous_kernel
from kernels.fused_moe.grouped import split_columns, tile_and_block, tile_range
from kernels.fused_moe.hopper import pipeline
from kernels.fused_moe.hopper.pipeline import BLOCK_N, HALF_M, HALF_N, in_run


@gluon.jit
def describe(problem, work):
    """For a problem that starts with this tuple: the tile's steps, rows, first row, expert and block of columns."""
    tiles, tile_count, blocks, steps, BAND = problem[0]
    tile, block = tile_and_block(work, tile_count, blocks, BAND)
    entry = tiles + 4 * tile
    return steps, gl.load(entry + 2), gl.load(entry + 1), gl.load(entry), block


@gluon.jit
def _load(problem, tile, ring, position):
    _, source_map, w_map, _, first_expert = problem
    steps, rows, first_row, expert, block = tile
    for step in range(steps):
        top, bottom, weights, barrier = pipeline.claim(ring, position + step, 2 * pipeline.HALF_BYTES + pipeline.WEIGHT_BYTES)
        k = step * top.shape[1]
        corner = (block * BLOCK_N, k) if weights.shape[0] == BLOCK_N else (k, block * BLOCK_N)
        pipeline.load(w_map, (expert - first_expert, corner[0], corner[1]), weights, barrier)
        pipeline.load(source_map, in_run(source_map, first_row, rows, 0, k), top, barrier)
        pipeline.load(source_map, in_run(source_map, first_row, rows, HALF_M, k), bottom, barrier)


@gluon.jit
def _finish(problem, tile, HALF: gl.constexpr, total, staging):
    out_map = problem[3]
    _, rows, first_row, _, block = tile
    halves = split_columns(total.to(staging.dtype))
    for i in gl.static_range(2):
        corner = in_run(out_map, first_row, rows, HALF * HALF_M, block * BLOCK_N + i * HALF_N)
        pipeline.store(out_map, corner, halves[i], staging)


@gluon.jit
def large_product(
    source_map, w_map, out_map, tiles, tile_starts, first_expert, end_expert, depth, width,
    TRANSPOSED: gl.constexpr, BAND: gl.constexpr,
):  # fmt: skip
    first_tile, tile_count = tile_range(tile_starts, first_expert, end_expert, 0)
    blocks = gl.cdiv(width, BLOCK_N)
    schedule = (tiles + 4 * first_tile, tile_count, blocks, gl.cdiv(depth, source_map.block_shape[2]), gl.to_tensor(BAND))
    follow_previous_kernel(True)
    pipeline.run(
        describe, _load, _finish, (schedule, source_map, w_map, out_map, first_expert), tile_count * blocks,
        w_map.dtype, out_map.dtype, FLIP_LEFT=False, FLIP_RIGHT=TRANSPOSED, GATHER=False,
    )  # fmt: skip
