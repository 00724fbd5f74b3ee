"""The product with w2's transpose and activate_grad_kernel.py in one, for large batches.

The activation's gradient never reaches memory, and is applied a few rows at a time while the next tile multiplies.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kernels.activations.activate import ARGUMENTS, activate_with_slopes
from kernels.codegen.declaration import Kernel, variants
from kernels.common.gpu.device_functions import follow_previous_kernel, present
from kernels.fused_moe.triton.grouped import tile_range
from kernels.fused_moe.triton.hopper import pipeline
from kernels.fused_moe.triton.hopper.pipeline import BLOCK_N, HALF_M, HALF_N, ONE_EACH
from kernels.fused_moe.triton.hopper.product import describe, load_operands

PIECE, PIECES = gl.constexpr(8), gl.constexpr(8)  # rows finished at a time: more would not fit in registers
ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
SWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))


@gluon.jit
def _locate(tile, HALF: gl.constexpr, piece, width):
    """A piece's rows within the tile, its columns, and which of its elements exist."""
    row = HALF * HALF_M + piece % PIECES * PIECE + gl.arange(0, PIECE, gl.SliceLayout(1, ROWS))
    column = tile[4] * BLOCK_N + piece // PIECES * HALF_N + gl.arange(0, HALF_N, gl.SliceLayout(0, ROWS))[None, :]
    return row, column, (row < tile[1])[:, None] & (column < gl.minimum(width, (tile[4] + 1) * BLOCK_N))


@gluon.jit
def _read_piece(problem, tile, HALF: gl.constexpr, piece):
    preactivation, width, gated = problem[2][:3]
    row, column, inside = _locate(tile, HALF, piece, width)
    stride = (1 + gated) * width
    kept = preactivation + tile[2].to(gl.int64) * stride + (row[:, None] * stride + column)
    return gl.load(kept, inside, other=0.0), gl.load(kept + width, inside & (gated != 0), other=1.0)


@gluon.jit
def _turn(half, staging):
    """Shared memory turns the sums from the tensor cores' layout into whole rows."""
    gl.thread_barrier()
    staging._reinterpret(staging.dtype, (HALF_M, HALF_N), SWIZZLED).store(half)
    gl.thread_barrier()


@gluon.jit
def _blank(half):
    piece = gl.zeros((PIECE, HALF_N), half.dtype, ROWS)
    return half, (piece, piece), gl.zeros((HALF_M,), gl.int32, ONE_EACH)


@gluon.jit
def _finish(problem, tile, HALF: gl.constexpr, halves, staging):
    """Holds the second half, the next piece's pre-activation and the rows' pairs."""
    order, row = problem[3][1], HALF * HALF_M + gl.arange(0, HALF_M, ONE_EACH)
    pairs = gl.load(order + tile[2] + row, row < tile[1], other=0)
    kept = _read_piece(problem, tile, HALF, gl.to_tensor(0))
    _turn(halves[0].to(staging.dtype), staging)
    return halves[1].to(staging.dtype), kept, pairs


@gluon.jit
def _resume(problem, tile, HALF: gl.constexpr, held, part, staging):
    """The first part fetches the routing weights, and each other finishes a piece."""
    second_half, kept, pairs = held
    _, width, gated, activation = problem[2]
    topk_weights, _, weights = problem[3]
    preactivation_grad, weighted_hidden, dots = problem[4]
    first_row, stride, terms = tile[2].to(gl.int64), (1 + gated) * width, gl.cdiv(width, HALF_N)
    piece, term = part - 1, 2 * tile[4] + (part > PIECES)
    if part == 0:
        weights.index(HALF).store(gl.load(topk_weights + pairs))
        gl.thread_barrier()
    elif term < terms:
        if piece == PIECES:
            _turn(second_half, staging)
        gate, up = kept[0].to(gl.float32), kept[1].to(gl.float32)
        kept = _read_piece(problem, tile, HALF, piece + 1)
        grad = staging._reinterpret(staging.dtype, (PIECES, PIECE, HALF_N), SWIZZLED).index(piece % PIECES)
        grad = grad.load(ROWS).to(gl.float32)
        weight = weights.index(HALF)._reinterpret(gl.float32, (PIECES, PIECE), PLAIN).index(piece % PIECES)
        weight = weight.load(gl.SliceLayout(1, ROWS))[:, None]
        value, gate_slope, up_slope = activate_with_slopes(activation, gate, up)
        row, column, inside = _locate(tile, HALF, piece, width)
        gl.store(dots + (first_row + row) * terms + term, gl.sum(grad * value, 1), row < tile[1])
        target = weighted_hidden + first_row * width + (row[:, None] * width + column)
        gl.store(target, value * weight, inside & present(weighted_hidden))
        target, grad = preactivation_grad + first_row * stride + (row[:, None] * stride + column), grad * weight
        gl.store(target, grad * gate_slope, inside)
        gl.store(target + width, grad * up_slope, inside & (gated != 0))
    return second_half, kept, pairs


@gluon.jit
def hidden_grad(
    source_map,  # [sorted rows, depth]: y_grad
    w_map,  # [end_expert - first_expert, width, depth]
    preactivation,  # [sorted rows, width, or twice that if gated]
    topk_weights,  # [pairs]
    preactivation_grad,  # [sorted rows, as preactivation]
    weighted_hidden,  # [sorted rows, width] or null
    dots,  # [sorted rows, blocks of HALF_N columns]: the terms of each routing weight's gradient
    tiles, tile_starts, order, counter, first_expert, end_expert, depth, width, gated, activation,
    parameter_a, parameter_b, lows_map, factor_map, low_steps, BAND: gl.constexpr,
):  # fmt: skip
    first_tile, tile_count = tile_range(tile_starts, first_expert, end_expert, 0)
    blocks, steps = gl.cdiv(width, BLOCK_N), gl.cdiv(depth, source_map.block_shape[3]) + low_steps
    schedule = (tiles, tile_starts, first_tile, blocks, steps, gl.to_tensor(BAND))
    routing = (topk_weights, order, gl.allocate_shared_memory(gl.float32, (2, HALF_M), PLAIN))
    layer = preactivation, width, gated, (activation, parameter_a, parameter_b)
    outputs = preactivation_grad, weighted_hidden, dots
    follow_previous_kernel(True)
    problem = (schedule, (source_map, w_map, first_expert, lows_map, factor_map, low_steps), layer, routing, outputs)
    pipeline.run(
        describe, load_operands, _finish, _resume, problem, tile_count * blocks, counter, w_map.dtype, w_map.dtype,
        FLIP_LEFT=False, FLIP_RIGHT=True, GATHER=False, PARTS=1 + 2 * PIECES, blank=_blank,
    )  # fmt: skip


_ROWS, _WEIGHTS = "DTYPE[1, 1, 64, 64]", "DTYPE[1, 256, 64]"
KERNEL = Kernel(
    hidden_grad,
    arguments=dict(
        source_map=_ROWS, w_map=_WEIGHTS, preactivation="*DTYPE%16", topk_weights="*fp32",
        preactivation_grad="*DTYPE%16", weighted_hidden="*DTYPE%16", dots="*fp32", tiles="*i32%16",
        tile_starts="*i32", order="*i32", counter="*i32", first_expert="i32", end_expert="i32", depth="i32%8",
        width="i32%8", gated="i32", **ARGUMENTS, lows_map=_ROWS, factor_map=_WEIGHTS, low_steps="i32",
    ),
    variants=variants([pipeline.TILE], DTYPE=["fp16", "bf16"]),
    keys=["DTYPE"],
    grid=["multiprocessors"],
)  # fmt: skip
