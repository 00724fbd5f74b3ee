"""decode_product_kernel.py for sm_90. The sums stay in the tensor cores, so a row's steps must share one scale."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from kernels.common.gpu.device_functions import follow_previous_kernel
from kernels.formats.decoders import decoder, unit
from kernels.formats.layout import FLOAT16, FLOAT32, STRIP, WORD_STRIDE, words_per_group
from kernels.fused_moe.triton import decoding
from kernels.fused_moe.triton.decoding import WARPS
from kernels.fused_moe.triton.hopper import decode_loop
from kernels.fused_moe.triton.hopper.decode_loop import BY_THREAD, CHUNK, FEW_ROWS
from kernels.fused_moe.triton.hopper.pipeline import ONE_EACH
from kernels.fused_moe.triton.pairs import read_tile
from kernels.fused_moe.triton.staging import STEP

ROW_LOADS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [WARPS.value, 1], [1, 0]))


@gluon.constexpr_function
def result_layout(rows: int) -> gl.DistributedLinearLayout:
    """Where decoding.by_row leaves the sums: a thread has four neighbouring columns."""
    registers = [[0, 1], [0, 2], [1, 0], *([1 << bit, 0] for bit in range(3, rows.bit_length() - 1))]
    lanes = [[2, 0], [4, 0], [0, 4], [0, 8], [0, 16]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, 32], [0, 64]], [], [rows, 128])


@gluon.jit
def _first_steps(source, groups, ROWS: gl.constexpr, LAYOUT: gl.constexpr):
    _, _, order, rows_per_pair, first_row, rows = source
    row = first_row + gl.minimum(gl.arange(0, ROWS, LAYOUT), rows - 1)
    return decoding.first_staged_steps(order, row, rows_per_pair, groups)


@gluon.jit
def _store(values, result, column, live):
    out, out_type, start, row_stride, rows = result
    row = gl.arange(0, values.shape[0], gl.SliceLayout(1, values.type.layout))[:, None]
    place, inside = row * row_stride + column[None, :], (row < rows) & live[None, :]
    if values.shape[0] <= 32 and out_type == FLOAT32:
        gl.store(out + start + place, values, inside)
    else:
        bits = gl.where(out_type == FLOAT16, values.to(gl.float16), values.to(gl.bfloat16).to(gl.float16, bitcast=True))
        gl.store(out.to(gl.pointer_type(gl.float16)) + start + place, bits, inside)


@gluon.jit
def _add_low_rank(values, adapter, rows, first_column):
    """An adapter's second half, in bfloat16. The sums return to the tensor cores, which moves nothing."""
    lows, factor, rank, width = adapter
    ROWS: gl.constexpr = values.shape[0]
    SUMS: gl.constexpr = decode_loop.sum_layout(ROWS)
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    total = values.reshape(ROWS, WARPS, 8, 2, 2).permute(3, 1, 4, 2, 0).reshape(WARPS * STRIP, ROWS)
    total = gl.convert_layout(total, SUMS, assert_trivial=True)
    place = gl.arange(0, WARPS * STRIP, gl.SliceLayout(1, LEFT))[:, None]  # as decoding.operand orders the columns
    column = first_column + (place >> 4 & 3) * STRIP + (place & 7) * 4 + (place >> 6) * 2 + (place >> 3 & 1)
    row = gl.arange(0, ROWS, gl.SliceLayout(1, BY_THREAD))[:, None]
    buffer = gl.allocate_shared_memory(gl.bfloat16, (ROWS, 16), gl.NVMMASharedLayout(32, 16, rank=2))
    for first in range(0, rank, 16):
        k = first + gl.arange(0, 16, gl.SliceLayout(0, LEFT))[None, :]
        left = gl.load(factor + (k * width + column), (k < rank) & (column < width), other=0.0)
        step = first + gl.arange(0, 16, gl.SliceLayout(0, BY_THREAD))[None, :]
        right = gl.load(lows + (row * rank + step), (row < rows) & (step < rank), other=0.0)
        gl.thread_barrier()
        buffer.store(right.to(gl.bfloat16))
        hopper.fence_async_shared()
        gl.thread_barrier()
        total = hopper.warpgroup_mma(left.to(gl.bfloat16), buffer.permute((1, 0)), total)
    return gl.convert_layout(decoding.by_row(total), values.type.layout, assert_trivial=True)


@gluon.jit
def _run_tile(
    source, weights, sizes, adapter, result, work,
    FORMAT: gl.constexpr, ROWS: gl.constexpr, PARTS: gl.constexpr, STAGES: gl.constexpr, BATCH: gl.constexpr,
):  # fmt: skip
    RESULTS: gl.constexpr = result_layout(ROWS)
    staged, staged_scales, _, _, _, rows = source
    groups, strips, _, columns_offset = sizes
    _, first_strip, _, first_step, end_step = work
    thread = gl.arange(0, WARPS * 32, gl.SliceLayout(1, BY_THREAD))[:, None]
    four = gl.arange(0, 4, gl.SliceLayout(0, BY_THREAD))[None, :]
    words, tails, parameters = decoding.open_columns(weights, sizes, first_strip, thread, four, FORMAT)
    rings = decode_loop.allocate_rings(ROWS, words_per_group(FORMAT), PARTS, STAGES)
    # Only the staged rows come from the previous kernel, so the first weights travel while it runs.
    decode_loop.fetch_weights(words + first_step * (words_per_group(FORMAT) * WORD_STRIDE), rings[1], 0)
    codes = decoding.code_kind(weights, FORMAT)
    constants = decoder(FORMAT).load_constants(weights, parameters, thread, four, strips, FORMAT)
    columns = words, tails, decoding.load_tail(tails, first_step, FORMAT), constants
    column = first_strip * STRIP + gl.arange(0, WARPS * STRIP, gl.SliceLayout(0, RESULTS))
    super_scale = gl.load(weights + (columns_offset + column), column < strips * STRIP).to(gl.float32, bitcast=True)
    places = _first_steps(source, groups, ROWS, gl.SliceLayout(1, ROW_LOADS))[:, None] * STEP
    live = (gl.arange(0, ROWS, gl.SliceLayout(1, ROW_LOADS)) < rows)[:, None]
    x = staged, places + gl.arange(0, CHUNK, gl.SliceLayout(0, ROW_LOADS))[None, :], live
    staged_scales += _first_steps(source, groups, ROWS, ONE_EACH)
    follow_previous_kernel(True)
    x_scale = gl.load(staged_scales)
    for stage in gl.static_range(STAGES - 1):
        decode_loop.fetch_rows(x, rings[0], stage, first_step * PARTS + stage)
        async_copy.commit_group()

    total = gl.zeros((WARPS * STRIP, ROWS), gl.float32, decode_loop.sum_layout(ROWS))
    for CODES in gl.static_range(decoder(FORMAT).CODE_KINDS):
        if codes == CODES:
            total = decode_loop.multiply(x, columns, rings, first_step, end_step, groups, FORMAT, CODES, BATCH)
    values = gl.convert_layout(decoding.by_row(total), RESULTS, assert_trivial=True)
    values *= gl.convert_layout(x_scale, gl.SliceLayout(1, RESULTS))[:, None]
    values *= (super_scale * (1 / unit(FORMAT)))[None, :]
    if ROWS > 32:
        values = _add_low_rank(values, adapter, rows, first_strip * STRIP)
    _store(values, result, column, column < strips * STRIP)


@gluon.jit
def pipelined_decode_product(
    staged, staged_scales, weights, out, tiles, order, ids, wide_ids, experts, max_tiles, rows_per_pair, expert_words,
    tails_offset, columns_offset, groups, strips, splits, steps_each,
    out_type,  # tiles of more than 32 rows must have 16 bits
    lows, factor, rank, width,  # [sorted rows, rank] and [experts, rank, width], for those tiles; the rank may be 0
    FORMAT: gl.constexpr, BLOCK_M: gl.constexpr, BAND: gl.constexpr, PARTS: gl.constexpr, STAGES: gl.constexpr,
    BATCH: gl.constexpr,
):  # fmt: skip
    work = decoding.find_work(steps_each, groups, BAND)
    expert, first_row, rows = read_tile(tiles, gl.minimum(work[0], max_tiles - 1), ids, wide_ids, experts)
    if rows == 0 or work[0] >= max_tiles:
        follow_previous_kernel(True)
        return
    source = staged, staged_scales, order, rows_per_pair, first_row, rows
    start = (first_row * splits + work[2]).to(gl.int64) * (strips * STRIP)
    result, sizes = (
        (out, out_type, start, splits * strips * STRIP, rows),
        (groups, strips, tails_offset, columns_offset),
    )
    weights += expert.to(gl.int64) * expert_words
    adapter = lows + first_row.to(gl.int64) * rank, factor + expert.to(gl.int64) * rank * width, rank, width
    for HALVED in gl.static_range(1 if BLOCK_M == FEW_ROWS else 2):  # a tile that is half empty runs at half the size
        if BLOCK_M == FEW_ROWS or (2 * rows <= BLOCK_M) == HALVED:
            _run_tile(source, weights, sizes, adapter, result, work, FORMAT, BLOCK_M >> HALVED, PARTS, STAGES, BATCH)
