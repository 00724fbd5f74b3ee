"""up_kernel.py for large batches. A tile's two halves are the gate and its partner or, with no gate, neighbours."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from kernels.common.gpu.device_functions import follow_previous_kernel, present
from kernels.fused_moe.triton.epilogue import epilogue
from kernels.fused_moe.triton.grouped import tile_range
from kernels.fused_moe.triton.hopper import pipeline
from kernels.fused_moe.triton.hopper.pipeline import BLOCK_N, HALF_M, HALF_N, in_run
from kernels.fused_moe.triton.hopper.product import along_columns, describe, rows_of


@gluon.jit
def _halves(block, width, GATED: gl.constexpr):
    """The first column of the weights that each half takes, and the end of the columns that it may have."""
    if GATED:
        return (block * HALF_N, width + block * HALF_N), (width, 2 * width)
    else:
        return (block * BLOCK_N, block * BLOCK_N + HALF_N), (width, width)


@gluon.jit
def _load_weights(problem, tile, w_map, expert, k, weights, barrier):
    columns, _ = _halves(tile[4], problem[1][7], problem[4])
    halves = weights._reinterpret(weights.dtype, (2, w_map.block_shape[1], HALF_N), weights.layout)
    for i in gl.static_range(2):
        corner = (columns[i], k) if weights.shape[0] == BLOCK_N else (k, columns[i])
        pipeline.load(w_map, (expert, corner[0], corner[1]), halves.index(i), barrier)


@gluon.jit
def _load_sorted(problem, tile, source_map, w_map, expert, steps, ring, position):
    _, rows, first_row = tile[:3]
    for step in range(steps):
        top, bottom, weights, barrier = pipeline.claim(ring, position + step, pipeline.STAGE_BYTES)
        k = step * top.shape[1]
        _load_weights(problem, tile, w_map, expert, k, weights, barrier)
        pipeline.load(source_map, in_run(first_row, rows, 0, k), top, barrier)
        pipeline.load(source_map, in_run(first_row, rows, HALF_M, k), bottom, barrier)
        async_copy.mbarrier_arrive(barrier, increment_count=False)


@gluon.jit
def _load(problem, tile, ring, position):
    x, sorted_x_map, w_map, order, first_expert, top_k, depth, _ = problem[1]
    lows_map, factor_map, low_steps = problem[5]
    steps, rows, first_row, expert = tile[0] - low_steps, tile[1], tile[2], tile[3] - first_expert
    BLOCK_K: gl.constexpr = ring[0].shape[2]
    if present(x):
        LAYOUT: gl.constexpr = gl.BlockedLayout([1, BLOCK_K // 8], [4, 8], [4, 1], [1, 0])
        row, k_range = gl.arange(0, HALF_M, gl.SliceLayout(1, LAYOUT)), gl.arange(0, BLOCK_K, gl.SliceLayout(0, LAYOUT))
        pairs = [gl.load(order + first_row + i * HALF_M + row, i * HALF_M + row < rows, other=0) for i in (0, 1)]
        tokens = [x + (pair // top_k).to(gl.int64)[:, None] * depth + k_range[None, :] for pair in pairs]
        for step in range(steps):
            top, bottom, weights, barrier = pipeline.claim(ring, position + step, pipeline.RIGHT_BYTES)
            k = step * BLOCK_K
            _load_weights(problem, tile, w_map, expert, k, weights, barrier)
            inside = (k_range < depth - k)[None, :]
            async_copy.async_copy_global_to_shared(top, tokens[0] + k, (row < rows)[:, None] & inside)
            async_copy.async_copy_global_to_shared(bottom, tokens[1] + k, (row < rows - HALF_M)[:, None] & inside)
            async_copy.mbarrier_arrive(barrier, increment_count=False)
    else:
        _load_sorted(problem, tile, sorted_x_map, w_map, expert, steps, ring, position)
    _load_sorted(problem, tile, lows_map, factor_map, tile[3], low_steps, ring, position + steps)


@gluon.jit
def _keep_gate(layer, place, column, gate, up):
    """Its partner is held, and stored later."""
    kept_map, corner, staging = place
    pipeline.store(kept_map, corner, gate, staging)


@gluon.jit
def _finish_half(problem, tile, HALF: gl.constexpr, first, gate, up, staging):
    bias, activation = problem[2][3:]
    preactivation, kept_maps, _ = problem[3]
    _, rows, first_row, expert = tile[:4]
    column = first + gl.arange(0, HALF_N, gl.SliceLayout(0, gate.type.layout))[None, :]
    place = kept_maps[0], in_run(first_row, rows, HALF * HALF_M, first), staging
    layer = bias, preactivation, problem[1][7], problem[4], activation
    return epilogue(layer, expert, column, gate, up, _keep_gate, place)


@gluon.jit
def _finish(problem, tile, HALF: gl.constexpr, halves, staging):
    _, _, w_map, order, _, top_k, _, width = problem[1]
    x_scales, w_scales, expert_stride = problem[2][:3]
    GATED: gl.constexpr = problem[4]
    _, rows, first_row, expert, block = tile[:5]
    columns, ends = _halves(block, width, GATED)
    if w_map.dtype.primitive_bitwidth == 8:
        row = rows_of(halves[0], HALF)
        x_scale = gl.load(x_scales + gl.load(order + first_row + row, row < rows, other=0) // top_k)[:, None]
        w_scales += expert * (expert_stride // 4)
        halves = [halves[i] * x_scale * along_columns(w_scales, columns[i], ends[i], halves[i]) for i in (0, 1)]
    if GATED:
        halves = _finish_half(problem, tile, HALF, columns[0], halves[0], halves[1], staging)
    else:
        halves = [_finish_half(problem, tile, HALF, columns[i], halves[i], halves[i], staging)[0] for i in (0, 1)]
    return pipeline.rounded(problem, tile, HALF, halves, staging)


@gluon.jit
def _store(problem, tile, HALF: gl.constexpr, held, part, staging):
    """`held` is the activation and the gate's partner or, with no gate, two activations."""
    preactivation, kept_maps, hidden_map = problem[3]
    GATED: gl.constexpr = problem[4]
    _, rows, first_row, _, block = tile[:5]
    columns, _ = _halves(block, problem[1][7], GATED)
    corner = in_run(first_row, rows, HALF * HALF_M, columns[0])
    if part == 0:
        pipeline.store(hidden_map, corner, held[0], staging)
    elif not GATED:
        pipeline.store(hidden_map, in_run(first_row, rows, HALF * HALF_M, columns[1]), held[1], staging)
    elif present(preactivation):
        pipeline.store(kept_maps[1], corner, held[1], staging)
    return held


@gluon.jit
def large_up(
    x,  # null to read sorted_x_map instead, where Plan::spread has put the tokens
    sorted_x_map, x_scales, w_map, w_scales, bias, preactivation, kept_gate_map, kept_up_map, hidden_map, tiles,
    tile_starts, order, counter, first_expert, end_expert, top_k, expert_stride, depth, width, activation,
    parameter_a, parameter_b, lows_map, factor_map, low_steps, GATED: gl.constexpr, BAND: gl.constexpr,
):  # fmt: skip
    EIGHT_BITS: gl.constexpr = w_map.dtype.primitive_bitwidth == 8
    follow_previous_kernel(True)
    first_tile, tile_count = tile_range(tile_starts, first_expert, end_expert, 0)
    blocks, steps = gl.cdiv(width, HALF_N if GATED else BLOCK_N), gl.cdiv(depth, w_map.block_shape[1])
    schedule = (tiles, tile_starts, first_tile, blocks, steps + low_steps, gl.to_tensor(BAND))
    inputs = (x, sorted_x_map, w_map, order, first_expert, top_k, depth // 64 * 64 if EIGHT_BITS else depth, width)
    finishing = (x_scales, w_scales, expert_stride, bias, (activation, parameter_a, parameter_b))
    outputs = (preactivation, (kept_gate_map, kept_up_map), hidden_map)
    pipeline.run(
        describe, _load, _finish, _store,
        (schedule, inputs, finishing, outputs, GATED, (lows_map, factor_map, low_steps)), tile_count * blocks, counter,
        w_map.dtype, hidden_map.dtype, FLIP_LEFT=False, FLIP_RIGHT=EIGHT_BITS, GATHER=True,
    )  # fmt: skip
