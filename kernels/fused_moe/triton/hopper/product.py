"""product_kernel.py for large batches."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kernels.common.gpu.device_functions import follow_previous_kernel, present
from kernels.fused_moe.triton.grouped import tile_and_block, tile_range
from kernels.fused_moe.triton.hopper import pipeline
from kernels.fused_moe.triton.hopper.pipeline import BLOCK_N, HALF_M, HALF_N, in_run


@gluon.jit
def describe(problem, work):
    """For a problem that starts with this tuple: the tile's steps, rows, first row, expert and block of columns."""
    tiles, tile_starts, first_tile, blocks, steps, band = problem[0]
    # Bands never span two experts, so each brings one matrix from memory.
    expert = gl.load(tiles + 4 * (first_tile + work // blocks))
    start = gl.load(tile_starts + expert)
    count = gl.load(tile_starts + expert + 1) - start
    tile, block = tile_and_block(
        work - (start - first_tile) * blocks, count, blocks, gl.cdiv(count, gl.cdiv(count, band))
    )
    # The tiles share the rows evenly. A short one would run ahead, and its weights leave L2 before the others came.
    # Only where three halves hold the rows does the second tile leave one idle.
    first_row, last = gl.load(tiles + 4 * start + 1), tiles + 4 * (start + count - 1)
    rows = gl.load(last + 1) + gl.load(last + 2) - first_row
    each = gl.where(rows <= 3 * HALF_M, 2 * HALF_M, gl.cdiv(rows, count))
    return steps, gl.minimum(each, rows - tile * each), first_row + tile * each, expert, block


@gluon.jit
def along_columns(values, first, end, like):
    """values[first:end], as float32, against each row of a half tile."""
    column = first + gl.arange(0, HALF_N, gl.SliceLayout(0, like.type.layout))
    return gl.load(values + column, column < end).to(gl.float32)[None, :]


@gluon.jit
def rows_of(like, HALF: gl.constexpr):
    return HALF * HALF_M + gl.arange(0, HALF_M, gl.SliceLayout(1, like.type.layout))


@gluon.jit
def _load_steps(source_map, w_map, expert, steps, tile, ring, position):
    _, rows, first_row, _, block = tile
    for step in range(steps):
        top, bottom, weights, barrier = pipeline.claim(ring, position + step, pipeline.STAGE_BYTES)
        k = step * top.shape[1]
        corner = (block * BLOCK_N, k) if weights.shape[0] == BLOCK_N else (k, block * BLOCK_N)
        pipeline.load(w_map, (expert, corner[0], corner[1]), weights, barrier)
        pipeline.load(source_map, in_run(first_row, rows, 0, k), top, barrier)
        pipeline.load(source_map, in_run(first_row, rows, HALF_M, k), bottom, barrier)


@gluon.jit
def load_operands(problem, tile, ring, position):
    """An adapter's second half makes the last steps. The copy engine fills them up with zeros."""
    source_map, w_map, first_expert, lows_map, factor_map, low_steps = problem[1]
    _load_steps(source_map, w_map, tile[3] - first_expert, tile[0] - low_steps, tile, ring, position)
    _load_steps(lows_map, factor_map, tile[3], low_steps, tile, ring, position + tile[0] - low_steps)


@gluon.jit
def _finish(problem, tile, HALF: gl.constexpr, halves, staging):
    _, row_scales, w_scales, expert_stride, width, topk_weights, order = problem[2]
    _, rows, first_row, expert, block = tile[:5]
    if problem[1][1].dtype.primitive_bitwidth == 8:
        row, w_scales = rows_of(halves[0], HALF), w_scales + expert * (expert_stride // 4)
        row_scale, column = gl.load(row_scales + first_row + row, row < rows)[:, None], block * BLOCK_N
        halves = [
            halves[i] * row_scale * along_columns(w_scales, column + i * HALF_N, width, halves[i]) for i in (0, 1)
        ]
    if staging.dtype == gl.float16 and present(topk_weights):
        row = rows_of(halves[0], HALF)
        weight = gl.load(topk_weights + gl.load(order + first_row + row, row < rows, other=0))[:, None]
        halves = [half * weight for half in halves]
    return pipeline.rounded(problem, tile, HALF, halves, staging)


@gluon.jit
def _store(problem, tile, HALF: gl.constexpr, held, part, staging):
    _, rows, first_row, _, block = tile[:5]
    for i in gl.static_range(2):
        if part == i:
            corner = in_run(first_row, rows, HALF * HALF_M, block * BLOCK_N + i * HALF_N)
            pipeline.store(problem[2][0], corner, held[i], staging)
    return held


@gluon.jit
def large_product(
    source_map, row_scales, w_map, w_scales, out_map, topk_weights, order, tiles, tile_starts, counter, first_expert,
    end_expert, expert_stride, depth, width, lows_map, factor_map, low_steps, TRANSPOSED: gl.constexpr,
    BAND: gl.constexpr,
):  # fmt: skip
    first_tile, tile_count = tile_range(tile_starts, first_expert, end_expert, 0)
    blocks, steps = gl.cdiv(width, BLOCK_N), gl.cdiv(depth, source_map.block_shape[3]) + low_steps
    schedule = (tiles, tile_starts, first_tile, blocks, steps, gl.to_tensor(BAND))
    epilogue = (out_map, row_scales, w_scales, expert_stride, width, topk_weights, order)
    problem = (schedule, (source_map, w_map, first_expert, lows_map, factor_map, low_steps), epilogue)
    follow_previous_kernel(True)
    pipeline.run(
        describe, load_operands, _finish, _store, problem, tile_count * blocks, counter, w_map.dtype, out_map.dtype,
        FLIP_LEFT=False, FLIP_RIGHT=TRANSPOSED, GATHER=False,
    )  # fmt: skip
