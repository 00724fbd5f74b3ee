"""Sorted fp8 rows times fp8_block weights, on the 8-bit tensor cores, for large batches.

A stored word is a column's next four rows, which is how the tensor cores want their left operand in registers. So the
weights go there as they are, and the sums are transposed. Each warpgroup takes half the columns of all a tile's rows.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from kernels.codegen.declaration import Kernel, variants
from kernels.common.gpu.device_functions import follow_previous_kernel, present
from kernels.formats import layout
from kernels.formats.layout import GROUP, STRIP, WORD_STRIDE
from kernels.fused_moe.triton import decoding
from kernels.fused_moe.triton.hopper import pipeline
from kernels.fused_moe.triton.hopper.decode_product import result_layout
from kernels.fused_moe.triton.hopper.pipeline import BLOCK_N, HALF_M, HALF_N, STAGES, in_run
from kernels.fused_moe.triton.hopper.product import describe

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


@gluon.jit
def _first_record(problem, tile, strip):
    groups, strips = problem[1][3:5]
    return gl.minimum(tile[4] * (BLOCK_N // STRIP) + strip, strips - 1) * groups


@gluon.jit
def _load(problem, tile, ring, position):
    """Past a strip's last group lie other finite weights, which meet zeros."""
    source_map, weights, expert_words = problem[1][:3]
    steps, rows, first_row, expert, _ = tile
    copy = gl.arange(0, 16, gl.SliceLayout(1, gl.SliceLayout(2, BY_THREAD)))[:, None, None]
    thread = gl.arange(0, 128, gl.SliceLayout(0, gl.SliceLayout(2, BY_THREAD)))[None, :, None]
    four = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, BY_THREAD)))[None, None, :]
    records = _first_record(problem, tile, (copy >> 3) * 4 + (thread >> 5)) + (thread & 1)
    column_set = (thread >> 1 & 1) + (thread >> 2 & 6)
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
def _load_tiles(problem, works, counter, ring):
    pipeline.load_tiles(describe, _load, problem, works, counter, ring, GATHER=True)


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
def _multiply(problem, tile, ring, position, HALF: gl.constexpr, SMALL_BLOCKS: gl.constexpr):
    _, weights, expert_words, _, _, tails_offset = problem[1]
    scales = (weights + tile[3].to(gl.int64) * expert_words + tails_offset).to(gl.pointer_type(gl.float32))
    scales += _first_record(problem, tile, 4 * HALF + (gl.arange(0, HALF_M, gl.SliceLayout(1, SUMS))[:, None] >> 4))
    zeros = gl.zeros((HALF_M, HALF_M), gl.float32, SUMS)
    totals = zeros, zeros, zeros, zeros
    for step in range(tile[0]):
        scale = gl.load(scales + 2 * step)
        stage = pipeline.await_stage(ring, position + step)
        halves = ring[0].index(2 * stage), ring[0].index(2 * stage + 1)
        stages = ring[1]._reinterpret(ring[1].dtype, (2 * STAGES, HALF_N, STEP), AS_READ)
        left = stages.index(2 * stage + HALF).load(LEFT)
        if SMALL_BLOCKS:
            groups = left.reshape(HALF_N, 2, GROUP).permute(0, 2, 1).split()
            for i in gl.static_range(2):
                parts = halves[0].slice(i * GROUP, GROUP, dim=1), halves[1].slice(i * GROUP, GROUP, dim=1)
                totals = _add_block(totals, groups[i], parts, gl.load(scales + 2 * step + 1) if i else scale, tile[1])
        else:
            totals = _add_block(totals, left, halves, scale, tile[1])
        pipeline.release(ring, position + step, True)
    return totals


@gluon.jit
def _store(problem, tile, totals, HALF: gl.constexpr, ROW_HALF: gl.constexpr):
    out, row_scales, topk_weights, order, top_k = problem[2]
    _, rows, first_row, _, block = tile[:5]
    RESULTS: gl.constexpr = result_layout(HALF_M)
    row = first_row + gl.minimum(ROW_HALF * HALF_M + gl.arange(0, HALF_M, pipeline.ONE_EACH), rows - 1)
    pair = gl.load(order + row)
    factor = gl.load(row_scales + gl.where(top_k > 0, pair // gl.maximum(top_k, 1), row))
    factor *= gl.load(topk_weights + pair, present(topk_weights), other=1.0)
    sums = gl.join(totals[2 * ROW_HALF], totals[2 * ROW_HALF + 1]).permute(2, 0, 1).reshape(HALF_N, HALF_M)
    values = gl.convert_layout(decoding.by_row(sums), RESULTS, assert_trivial=True)
    values *= gl.convert_layout(factor, gl.SliceLayout(1, RESULTS))[:, None]
    row, width = ROW_HALF * HALF_M + gl.arange(0, HALF_M, gl.SliceLayout(1, RESULTS))[:, None], problem[1][4] * STRIP
    column = block * BLOCK_N + HALF * HALF_N + gl.arange(0, HALF_N, gl.SliceLayout(0, RESULTS))[None, :]
    gl.store(out + first_row.to(gl.int64) * width + (row * width + column), values, (row < rows) & (column < width))


@gluon.jit
def _multiply_tiles(problem, ring, HALF: gl.constexpr):
    small_blocks = gl.load(problem[1][1] + layout.GROUP_SIZE_FIELD) < STEP
    position = gl.to_tensor(0)
    tile = pipeline.next_tile(ring, position)
    while tile[0] > 0:
        if small_blocks:
            totals = _multiply(problem, tile, ring, position, HALF, True)
        else:
            totals = _multiply(problem, tile, ring, position, HALF, False)
        for i in gl.static_range(2):
            _store(problem, tile, totals, HALF, i)
        position += tile[0]
        tile = pipeline.next_tile(ring, position)


@gluon.jit
def block_product(
    source_map,  # [sorted rows, groups * GROUP]
    row_scales,  # [tokens] or, if top_k is 0, [sorted rows]
    weights,  # [experts, expert_words]
    out,  # [sorted rows, strips * STRIP]
    topk_weights,  # [pairs], which the result is multiplied by; or null
    order, tiles, tile_starts, counter, experts, top_k, expert_words, tails_offset, groups, strips, BAND: gl.constexpr,
):  # fmt: skip
    follow_previous_kernel(True)
    blocks = gl.cdiv(strips * STRIP, BLOCK_N)
    schedule = (tiles, tile_starts, gl.to_tensor(0), blocks, gl.cdiv(groups, 2), gl.to_tensor(BAND))
    inputs = (source_map, weights, expert_words, groups, strips, tails_offset)
    problem, works = (schedule, inputs, (out, row_scales, topk_weights, order, top_k)), gl.load(tile_starts + experts)
    ring = pipeline.open_ring(source_map.dtype, FLIP_RIGHT=True, GATHER=True)
    gl.warp_specialize(
        [
            (_multiply_tiles, (problem, ring, 0)),
            (_multiply_tiles, (problem, ring, 1)),
            (_load_tiles, (problem, works * blocks, counter, ring)),
        ],
        [4, 4],
        [232, 40],
    )


KERNEL = Kernel(
    block_product,
    arguments=dict(
        source_map="OPERAND[1, 1, 64, 128]", row_scales="*fp32", weights="*i32%16", out="*DTYPE%16",
        topk_weights="*fp32", order="*i32", tiles="*i32%16", tile_starts="*i32", counter="*i32", experts="i32",
        top_k="i32", expert_words="i32%32", tails_offset="i32%32", groups="i32", strips="i32",
    ),
    variants=variants([pipeline.TILE], DTYPE=["fp16", "bf16"], OPERAND=["fp8e4nv"]),
    keys=["DTYPE"],
    grid=["multiprocessors"],
)  # fmt: skip
