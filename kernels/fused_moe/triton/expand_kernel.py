"""Decodes some experts' quantised weights into plain matrices, exactly, for batches too large to decode on the fly.

A program takes four groups, which share their cache lines, by BLOCK_N columns.
"""

import triton
import triton.language as tl

from kernels.codegen.declaration import Kernel, variants
from kernels.common.gpu.device_functions import follow_previous_kernel
from kernels.formats import layout
from kernels.fused_moe.triton.grouped import EIGHT_BITS
from kernels.formats.half_pairs import exact_code
from kernels.formats.layout import GROUP, STRIP, W8A8, WINT2, WINT2_5, WINT4, tail_words, words_per_group


@triton.constexpr_function
def _window(format: int, row: int) -> tuple[int, int]:
    """The word that holds a row of wint2.5 or wint2.75 (the tail counts as word 5), and the window's first bit."""
    if format == WINT2_5.value:
        return row // 14, row // 7 % 2 * 16 + (13, 11, 9, 6, 4, 2, 0)[row % 7]
    return row // 12, row // 3 % 4 * 8 + (4, 2, 0)[row % 3]


@triton.jit
def _level(word, FIRST: tl.constexpr, BITS: tl.constexpr):
    """A window's signed value. It is put under an exponent that makes its first bit worth 1, to save a conversion."""
    AT: tl.constexpr = FIRST % 16
    bits = (word >> FIRST - AT) & ((1 << BITS) - 1 << AT) | (150 - AT) << 23
    return bits.to(tl.float32, bitcast=True) - (2.0 ** (23 - AT) + (1 << BITS - 1))


@triton.jit
def _wint2x(weights, words, tails, parameters, out, live, column, strips, width, FORMAT: tl.constexpr):
    packed = ()
    for i in tl.static_range(words_per_group(FORMAT)):
        packed += (tl.load(words + i * layout.WORD_STRIDE, live),)
    if FORMAT == WINT2:
        scale = (tl.load(tails + column % STRIP // 8, live) >> (column % 8 * 4)) & 15
        code_scale = tl.load(parameters + strips * STRIP, live, other=0.0)
        code_zp = tl.load(parameters + 2 * strips * STRIP, live, other=0.0)
        permuted = tl.load(weights + layout.PERMUTED_FIELD) != 0
    elif FORMAT == WINT2_5:
        scale = (packed[4] >> 16) & 0x1FFF
    else:
        packed += (tl.load(tails + column % STRIP // 2, live) >> (column % 2 * 16),)
        scale = (packed[5] >> 8) & 15
    step = scale.to(tl.float32) * tl.load(parameters, live, other=0.0)
    for position in tl.static_range(GROUP):
        if FORMAT == WINT2:
            if position % 4 == 0:
                code = exact_code((packed[position // 16] >> (position // 4 % 4 * 8)) & 0xFF, code_scale, code_zp)
            level, row = (
                _level(code, 9 - position % 4 * 3, 6),
                tl.where(permuted, layout.permuted_row(position), position),
            )
        else:
            level = _level(
                packed[_window(FORMAT, position)[0]], _window(FORMAT, position)[1], 3 if FORMAT == WINT2_5 else 4
            )
            row = position
        tl.store(out + row * width, level * step, live)


@triton.jit
def _integers(weights, words, tails, parameters, out, live, column, width, FORMAT: tl.constexpr):
    if tail_words(FORMAT) == 0:
        scale = tl.load(parameters, live)
    elif tail_words(FORMAT) == STRIP:
        scale = tl.load(tails + column % STRIP, live).to(tl.float32, bitcast=True)
    else:
        bits = tl.load(tails + column % STRIP // 2, live) >> (column % 2 * 16)
        scale = layout.from_16_bits(bits, tl.load(weights + layout.SCALE_TYPE_FIELD))
    BITS: tl.constexpr = words_per_group(FORMAT) // 2
    for first in range(0, words_per_group(FORMAT), 4):
        packed = [tl.load(words + (first + i) * layout.WORD_STRIDE, live) for i in (0, 1, 2, 3)]
        for row in tl.static_range(128 // BITS):
            level = _level(packed[row * BITS // 32], row * BITS % 32, BITS)
            tl.store(out + (first * (32 // BITS) + row) * width, level * scale, live)


@triton.jit
def _bytes(weights, out, first_row, column, depth, strips, width, FORMAT: tl.constexpr):
    """w8a8 and fp8, for their gradients."""
    levels = (weights + layout.HEADER_WORDS).to(tl.pointer_type(tl.int8 if FORMAT == W8A8 else tl.float8e4nv))
    scales = (levels + strips.to(tl.int64) * STRIP * depth).to(tl.pointer_type(tl.float32))
    scale = tl.load(scales + column, column < width)
    for first in range(first_row, tl.minimum(first_row + 4 * GROUP, depth), 32):
        row = first + tl.arange(0, 32)[:, None]
        values = tl.load(levels + column.to(tl.int64) * depth + row, column < width).to(tl.float32)
        tl.store(out + row.to(tl.int64) * width + column, values * scale, column < width)


@triton.jit
def expand(
    weights,  # [experts, expert_words]
    out,  # [chunk_experts, groups * GROUP, width]
    row_starts,  # from the sort: experts with no rows are skipped
    first_expert, expert_words, tails_offset, columns_offset, groups, width,
    FORMAT: tl.constexpr, BLOCK_N: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    blocks, strips, expert = tl.cdiv(width, BLOCK_N), tl.cdiv(width, STRIP), first_expert + tl.program_id(1)
    first_group = tl.program_id(0) // blocks * 4
    column = tl.program_id(0) % blocks * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    follow_previous_kernel(HOPPER)
    if tl.load(row_starts + expert) == tl.load(row_starts + expert + 1):
        return
    weights += expert.to(tl.int64) * expert_words
    out += tl.program_id(1).to(tl.int64) * groups * GROUP * width
    if FORMAT >= W8A8:
        _bytes(weights, out, first_group * GROUP, column, groups * GROUP, strips, width, FORMAT)
    else:
        group = first_group + tl.arange(0, 4)[:, None]
        record, live = column // STRIP * groups + group, (group < groups) & (column < width)
        words, tails = weights + layout.HEADER_WORDS, weights + tails_offset
        parameters = (weights + columns_offset).to(tl.pointer_type(tl.float32))
        first_word = layout.first_word(record, column % STRIP // 4, FORMAT) + column % 4
        words += tl.max_contiguous(tl.multiple_of(first_word, (1, 4)), (1, 4))
        tails, parameters = tails + record * tail_words(FORMAT), (parameters + column).broadcast_to(4, BLOCK_N)
        out += group.to(tl.int64) * GROUP * width + column
        if FORMAT < WINT4:
            _wint2x(weights, words, tails, parameters, out, live, column, strips, width, FORMAT)
        else:
            _integers(weights, words, tails, parameters, out, live, column, width, FORMAT)


KERNEL = Kernel(
    expand,
    arguments=dict(
        weights="*i32%16", out="*DTYPE%16", row_starts="*i32", first_expert="i32", expert_words="i32%32",
        tails_offset="i32%32", columns_offset="i32%32", groups="i32", width="i32%8?",
    ),
    variants=variants(
        [*variants(FORMAT=layout.DECODED_FORMATS), *EIGHT_BITS],
        [dict(ALIGNED=True, BLOCK_N=128), dict(ALIGNED=False, BLOCK_N=32)],
        DTYPE=["fp32", "fp16", "bf16"], num_warps=[4],
    ),
    keys=["FORMAT", "DTYPE", "ALIGNED"],
    grid=["CeilDiv(groups, 4) * CeilDiv(width, BLOCK_N)", "chunk_experts"],
    launch_arguments=["chunk_experts"],
    options=dict(enable_fp_fusion=False),
)  # fmt: skip
