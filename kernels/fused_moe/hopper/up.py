"""up_kernel.py for large batches. A tile's two halves are the gate and its partner or, with no gate, neighbours."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from kernels.common.device_functions import follow_previous_kernel, present
from kernels.fused_moe.activations import activate
from kernels.fused_moe.grouped import split_columns, tile_range
from kernels.fused_moe.hopper import pipeline
from kernels.fused_moe.hopper.pipeline import BLOCK_N, HALF_M, HALF_N, in_run
from kernels.fused_moe.hopper.product import describe


@gluon.jit
def _halves(block, width, GATED: gl.constexpr):
    """The first column of the weights that each half takes, and the end of the columns that it may have."""
    if GATED:
        return (block * HALF_N, width + block * HALF_N), (width, 2 * width)
    else:
        return (block * BLOCK_N, block * BLOCK_N + HALF_N), (width, width)


@gluon.jit
def _load(problem, tile, ring, position):
    x, w_map, order, first_expert, top_k, depth, width = problem[1]
    GATED: gl.constexpr = problem[3]
    steps, rows, first_row, expert, block = tile
    BLOCK_K: gl.constexpr = ring[0].shape[2]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, BLOCK_K // 8], [4, 8], [4, 1], [1, 0])
    row, k_range = gl.arange(0, HALF_M, gl.SliceLayout(1, LAYOUT)), gl.arange(0, BLOCK_K, gl.SliceLayout(0, LAYOUT))
    tokens = ()
    for i in gl.static_range(2):
        pair = gl.load(order + first_row + i * HALF_M + row, i * HALF_M + row < rows, other=0)
        tokens += (x + (pair // top_k).to(gl.int64)[:, None] * depth + k_range[None, :],)
    columns, _ = _halves(block, width, GATED)
    for step in range(steps):
        top, bottom, weights, barrier = pipeline.claim(ring, position + step, pipeline.WEIGHT_BYTES)
        k = step * BLOCK_K
        halves = weights._reinterpret(weights.dtype, (2, BLOCK_K, HALF_N), weights.layout)
        for i in gl.static_range(2):
            pipeline.load(w_map, (expert - first_expert, k, columns[i]), halves.index(i), barrier)
        inside = (k_range < depth - k)[None, :]
        async_copy.async_copy_global_to_shared(top, tokens[0] + k, (row < rows)[:, None] & inside)
        async_copy.async_copy_global_to_shared(bottom, tokens[1] + k, (row < rows - HALF_M)[:, None] & inside)
        async_copy.mbarrier_arrive(barrier, increment_count=False)


@gluon.jit
def _finish(problem, tile, HALF: gl.constexpr, total, staging):
    bias, preactivation, hidden_map, order, width, activation = problem[2]
    GATED: gl.constexpr = problem[3]
    _, rows, first_row, expert, block = tile
    columns, ends = _halves(block, width, GATED)
    halves = split_columns(total)
    if present(bias):
        column = gl.arange(0, HALF_N, gl.SliceLayout(0, halves[0].type.layout))
        bias += expert.to(gl.int64) * ends[1]
        halves = [
            halves[i] + gl.load(bias + columns[i] + column, columns[i] + column < ends[i]).to(gl.float32)[None, :]
            for i in (0, 1)
        ]
    if present(preactivation):
        # Through shared memory, so that each thread stores 16 bytes of one pair's row.
        LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
        row = HALF * HALF_M + gl.arange(0, HALF_M, gl.SliceLayout(1, LAYOUT))
        kept = preactivation + gl.load(order + first_row + row, row < rows).to(gl.int64)[:, None] * ends[1]
        for i in gl.static_range(2):
            pipeline.stage_out(staging, halves[i])
            place = columns[i] + gl.arange(0, HALF_N, gl.SliceLayout(0, LAYOUT))[None, :]
            gl.store(kept + place, staging.load(LAYOUT), (row < rows)[:, None] & (place < ends[i]))
    for i in gl.static_range(1 if GATED else 2):
        values = activate(activation, halves[i], halves[1] if GATED else 1.0)
        pipeline.store(hidden_map, in_run(hidden_map, first_row, rows, HALF * HALF_M, columns[i]), values, staging)


@gluon.jit
def large_up(
    x, w_map, bias, preactivation, hidden_map, tiles, tile_starts, order, first_expert, end_expert, top_k, depth, width,
    activation, GATED: gl.constexpr, BAND: gl.constexpr,
):  # fmt: skip
    follow_previous_kernel(True)
    first_tile, tile_count = tile_range(tile_starts, first_expert, end_expert, 0)
    blocks = gl.cdiv(width, HALF_N if GATED else BLOCK_N)
    schedule = (tiles + 4 * first_tile, tile_count, blocks, gl.cdiv(depth, w_map.block_shape[1]), gl.to_tensor(BAND))
    inputs = (x, w_map, order, first_expert, top_k, depth, width)
    outputs = (bias, preactivation, hidden_map, order, width, activation)
    pipeline.run(
        describe, _load, _finish, (schedule, inputs, outputs, GATED), tile_count * blocks, w_map.dtype, hidden_map.dtype,
        FLIP_LEFT=False, FLIP_RIGHT=False, GATHER=True,
    )  # fmt: skip
