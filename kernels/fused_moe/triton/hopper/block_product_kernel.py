"""Sorted fp8 rows times fp8_block weights, on the 8-bit tensor cores, for large batches.

A stored word is a column's next four rows, which is how the tensor cores want their left operand in registers. So the
weights go there as they are, and the sums are transposed. Each warpgroup takes half the columns of all a tile's rows.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from kernels.activations.activate import ARGUMENTS, activate
from kernels.codegen.declaration import Kernel, variants
from kernels.common.gpu.device_functions import follow_previous_kernel, present
from kernels.formats import layout
from kernels.formats.layout import GROUP, STRIP, WORD_STRIDE
from kernels.fused_moe.triton import decoding
from kernels.fused_moe.triton.hopper import pipeline
from kernels.fused_moe.triton.hopper.decode_product import result_layout
from kernels.fused_moe.triton.hopper.pipeline import BLOCK_N, HALF_M, HALF_N, STAGES, in_run
from kernels.fused_moe.triton.hopper.product import describe
from kernels.fused_moe.triton.pairs import weight_of

FORMAT = gl.constexpr(next(id for id, row in layout.ROWS.items() if row.record_scale_bits))
STEP = gl.constexpr(2 * GROUP.value)
SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HALF_M.value, 32]))
LEFT = gl.constexpr(gl.DotOperandLayout(0, SUMS.value, 4))
BY_THREAD = gl.constexpr(gl.BlockedLayout([16, 1, 4], [1, 32, 1], [1, 4, 1], [2, 1, 0]))
# Two views of a stage, which say where each bit of an address leads. The loader's is [copy, thread, column] words, and
# a warpgroup's [decoding.operand's column, row] bytes. The second group flips a bit, so neither meets a bank twice.
AS_WRITTEN = gl.constexpr(
    gl.SharedLinearLayout([
        [0, 0, 1], [0, 0, 2], [0, 4, 0], [1, 0, 0], [0, 2, 0], [0, 8, 0], [0, 16, 0], [2, 0, 0], [4, 0, 0], [1, 1, 0],
        [0, 32, 0], [0, 64, 0], [8, 0, 0],
    ])
)  # fmt: skip
AS_READ = gl.constexpr(
    gl.SharedLinearLayout([
        [0, 1], [0, 2], [8, 0], [64, 0], [0, 4], [0, 8], [1, 0], [2, 0], [4, 0], [0, 16], [0, 32], [0, 72], [16, 0],
        [32, 0],
    ])
)  # fmt: skip
# The results once neighbouring lanes have traded gates for their partners.
PAIRED = gl.constexpr(
    gl.DistributedLinearLayout(
        [[0, 0, 1], [0, 1, 0], [0, 2, 0], [8, 0, 0], [16, 0, 0], [32, 0, 0]],
        [[2, 0, 0], [4, 0, 0], [0, 4, 0], [0, 8, 0], [1, 0, 0]], [[0, 16, 0], [0, 32, 0]], [], [64, 64, 2],
    )
)  # fmt: skip


@gluon.jit
def _column(problem, tile, warp, column_set, UP: gl.constexpr):
    """The first of a set's four, for a warp of the eight. If UP, half its sets are the gates of the others."""
    width = problem[1][4] * STRIP
    if UP:
        column = (column_set >> 2) * (width // 2) + tile[4] * HALF_N + warp * (STRIP // 2) + (column_set & 3) * 4
    else:
        column = tile[4] * BLOCK_N + warp * STRIP + column_set * 4
    return gl.minimum(column, width - 4)


@gluon.jit
def _load(problem, tile, ring, position):
    """Past a strip's last group lie other finite weights, which meet zeros."""
    source_map, weights, expert_words, groups = problem[1][:4]
    steps, rows, first_row, expert, _ = tile
    copy = gl.arange(0, 16, gl.SliceLayout(1, gl.SliceLayout(2, BY_THREAD)))[:, None, None]
    thread = gl.arange(0, 128, gl.SliceLayout(0, gl.SliceLayout(2, BY_THREAD)))[None, :, None]
    four = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, BY_THREAD)))[None, None, :]
    column = _column(problem, tile, (copy >> 3) * 4 + (thread >> 5), (thread >> 1 & 1) + (thread >> 2 & 6), problem[2])
    records, column_set = column // STRIP * groups + (thread & 1), column >> 2 & 7
    weights += expert.to(gl.int64) * expert_words + layout.HEADER_WORDS + (thread >> 2 & 1) * WORD_STRIDE
    for step in range(steps):
        top, bottom, stage, barrier = pipeline.claim(ring, position + step, pipeline.LEFT_BYTES)
        pipeline.load(source_map, in_run(first_row, rows, 0, step * STEP), top, barrier)
        pipeline.load(source_map, in_run(first_row, rows, HALF_M, step * STEP), bottom, barrier)
        words = weights + layout.first_word(records + 2 * step, column_set, FORMAT) + (copy & 7) * (2 * WORD_STRIDE)
        into = stage._reinterpret(gl.int32, (16, 128, 4), AS_WRITTEN)
        async_copy.async_copy_global_to_shared(into, words + four, cache_modifier=".cg")
        async_copy.mbarrier_arrive(barrier, increment_count=False)


@gluon.jit
def _load_tiles(problem, works, counter, ring, UP: gl.constexpr):
    pipeline.load_tiles(describe, _load, (problem[0], problem[1], UP), works, counter, ring, GATHER=True)


@gluon.jit
def _add_block(totals, weights, halves, scale, rows):
    """A quarter of the sums at a time, since there are no registers for more."""
    pieces, sums = weights.reshape(2, HALF_M, weights.shape[1]).permute(1, 2, 0).split(), ()
    for i in gl.static_range(4):
        total = totals[i]
        if i < 2 or rows > HALF_M:
            left, right = gl.convert_layout(pieces[i % 2], LEFT, assert_trivial=True), halves[i // 2].permute((1, 0))
            part = hopper.warpgroup_mma(left, right, gl.zeros_like(total), use_acc=False)
            # Impure, or the compiler would put it off, and hold every part.
            total = gl.inline_asm_elementwise(
                "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [part, scale, total], gl.float32, False, 1
            )
        sums += (total,)
    return sums


@gluon.jit
def _multiply(problem, tile, ring, position, HALF: gl.constexpr, UP: gl.constexpr, SMALL_BLOCKS: gl.constexpr):
    _, weights, expert_words, groups, _, tails_offset = problem[1]
    scales = (weights + tile[3].to(gl.int64) * expert_words + tails_offset).to(gl.pointer_type(gl.float32))
    place = gl.arange(0, HALF_M, gl.SliceLayout(1, SUMS))[:, None]
    scales += _column(problem, tile, 4 * HALF + (place >> 4), place & 7, UP) // STRIP * groups
    zeros = gl.zeros((HALF_M, HALF_M), gl.float32, SUMS)
    totals = zeros, zeros, zeros, zeros
    for step in range(tile[0]):
        scale = gl.load(scales + 2 * step)
        stage = pipeline.await_stage(ring, position + step)
        halves = ring[0].index(2 * stage), ring[0].index(2 * stage + 1)
        stages = ring[1]._reinterpret(ring[1].dtype, (2 * STAGES, HALF_N, STEP), AS_READ)
        left = stages.index(2 * stage + HALF).load(LEFT)
        if SMALL_BLOCKS:
            by_group = left.reshape(HALF_N, 2, GROUP).permute(0, 2, 1).split()
            for i in gl.static_range(2):
                parts = halves[0].slice(i * GROUP, GROUP, dim=1), halves[1].slice(i * GROUP, GROUP, dim=1)
                totals = _add_block(totals, by_group[i], parts, gl.load(scales + 2 * step + 1) if i else scale, tile[1])
        else:
            totals = _add_block(totals, left, halves, scale, tile[1])
        pipeline.release(ring, position + step, True)
    return totals


@gluon.jit
def _row_factors(problem, tile, ROW_HALF: gl.constexpr, UP: gl.constexpr):
    _, row_scales, topk_weights, order, top_k = problem[2][:5]
    row = tile[2] + gl.minimum(ROW_HALF * HALF_M + gl.arange(0, HALF_M, pipeline.ONE_EACH), tile[1] - 1)
    if UP:
        return gl.load(row_scales + gl.load(order + row) // top_k)
    else:
        return gl.load(row_scales + row) * weight_of(topk_weights, gl.load(order + row), row >= 0)


@gluon.jit
def _store(problem, tile, totals, factor, HALF: gl.constexpr, ROW_HALF: gl.constexpr, UP: gl.constexpr):
    out, bias, activation = problem[2][0], problem[2][5], problem[2][6]
    _, rows, first_row, expert, block = tile[:5]
    RESULTS: gl.constexpr = result_layout(HALF_M)
    sums = gl.join(totals[2 * ROW_HALF], totals[2 * ROW_HALF + 1]).permute(2, 0, 1).reshape(HALF_N, HALF_M)
    values = gl.convert_layout(decoding.by_row(sums), RESULTS, assert_trivial=True)
    values *= gl.convert_layout(factor, gl.SliceLayout(1, RESULTS))[:, None]
    if UP:
        pairs = values.reshape(HALF_M, 4, 2, STRIP // 2).permute(0, 1, 3, 2).reshape(HALF_M, HALF_N // 2, 2)
        values, up = gl.convert_layout(pairs, PAIRED).split()
    COLUMNS: gl.constexpr = values.shape[1]
    width = problem[1][4] * (STRIP // 2 if UP else STRIP)
    row = ROW_HALF * HALF_M + gl.arange(0, HALF_M, gl.SliceLayout(1, values.type.layout))[:, None]
    column = (2 * block + HALF) * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, values.type.layout))[None, :]
    if UP:
        if present(bias):
            biases = bias + expert.to(gl.int64) * 2 * width + column
            values += gl.load(biases, column < width).to(gl.float32)
            up += gl.load(biases + width, column < width).to(gl.float32)
        values = activate(activation, values, up)
    gl.store(out + first_row.to(gl.int64) * width + (row * width + column), values, (row < rows) & (column < width))


@gluon.jit
def _multiply_tiles(problem, ring, HALF: gl.constexpr, UP: gl.constexpr):
    small_blocks = gl.load(problem[1][1] + layout.GROUP_SIZE_FIELD) < STEP
    position = gl.to_tensor(0)
    tile = pipeline.next_tile(ring, position)
    while tile[0] > 0:
        factors = [_row_factors(problem, tile, i, UP) for i in (0, 1)]  # they travel while the tile is multiplied
        if small_blocks:
            totals = _multiply(problem, tile, ring, position, HALF, UP, True)
        else:
            totals = _multiply(problem, tile, ring, position, HALF, UP, False)
        for i in gl.static_range(2):
            _store(problem, tile, totals, factors[i], HALF, i, UP)
        position += tile[0]
        tile = pipeline.next_tile(ring, position)


@gluon.jit
def block_product(
    source_map,  # [sorted rows, groups * GROUP]
    row_scales,  # [tokens] if UP, else [sorted rows]
    weights,  # [experts, expert_words]
    bias,  # [experts, strips * STRIP] or null; only if UP
    out,  # [sorted rows, strips * STRIP] or, if UP, half that: the gated activation
    topk_weights,  # [pairs], which the result is multiplied by; or null
    order, tiles, tile_starts, counter, experts, top_k, expert_words, tails_offset, groups, strips, activation,
    parameter_a, parameter_b, UP: gl.constexpr, BAND: gl.constexpr,
):  # fmt: skip
    follow_previous_kernel(True)
    blocks = gl.cdiv(strips * STRIP, BLOCK_N)
    schedule = (tiles, tile_starts, gl.to_tensor(0), blocks, gl.cdiv(groups, 2), gl.to_tensor(BAND))
    inputs = (source_map, weights, expert_words, groups, strips, tails_offset)
    outputs = (out, row_scales, topk_weights, order, top_k, bias, (activation, parameter_a, parameter_b))
    problem = (schedule, inputs, outputs)
    works = gl.load(tile_starts + experts) * blocks
    ring = pipeline.open_ring(source_map.dtype, FLIP_RIGHT=True, GATHER=True)
    gl.warp_specialize(
        [
            (_multiply_tiles, (problem, ring, 0, UP)),
            (_multiply_tiles, (problem, ring, 1, UP)),
            (_load_tiles, (problem, works, counter, ring, UP)),
        ],
        [4, 4],
        [232, 40],
    )


KERNEL = Kernel(
    block_product,
    arguments=dict(
        source_map="OPERAND[1, 1, 64, 128]", row_scales="*fp32", weights="*i32%16", bias="*DTYPE%16", out="*DTYPE%16",
        topk_weights="*fp32", order="*i32", tiles="*i32%16", tile_starts="*i32", counter="*i32", experts="i32",
        top_k="i32", expert_words="i32%32", tails_offset="i32%32", groups="i32", strips="i32", **ARGUMENTS,
    ),
    variants=variants([pipeline.TILE], DTYPE=["fp16", "bf16"], UP=[True, False], OPERAND=["fp8e4nv"]),
    keys=["DTYPE", "UP"],
    grid=["multiprocessors"],
)  # fmt: skip
