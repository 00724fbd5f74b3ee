"""Decodes some experts' quantised weights into plain matrices, exactly, for batches too large to decode on the fly."""

import triton
import triton.language as tl

from kernels.codegen.declaration import Kernel, variants
from kernels.common.device_functions import follow_previous_kernel
from kernels.fused_moe import quantized_layout as layout
from kernels.fused_moe.grouped import EIGHT_BITS
from kernels.fused_moe.half_pairs import exact_code
from kernels.fused_moe.quantized_layout import GROUP, STRIP, WINT2, WINT2_5, tail_words, words_per_group


@triton.constexpr_function
def _window(format: int, row: int) -> tuple[int, int]:
    """The word that holds a row of wint2.5 or wint2.75 (the tail counts as word 5), and the window's first bit."""
    if format == WINT2_5.value:
        return row // 14, row // 7 % 2 * 16 + (13, 11, 9, 6, 4, 2, 0)[row % 7]
    return row // 12, row // 3 % 4 * 8 + (4, 2, 0)[row % 3]


@triton.jit
def _begin(
    weights, out, row_starts, first_expert, expert_words, groups, width, BLOCK_N: tl.constexpr, HOPPER: tl.constexpr
):
    """This program's expert, its first row of results, its group and columns, and whether the expert has any rows."""
    blocks, expert = tl.cdiv(width, BLOCK_N), first_expert + tl.program_id(1)
    group, column = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    out += (tl.program_id(1).to(tl.int64) * groups + group) * GROUP * width + column
    follow_previous_kernel(HOPPER)
    busy = tl.load(row_starts + expert) != tl.load(row_starts + expert + 1)
    return weights + expert.to(tl.int64) * expert_words, out, group, column, busy


@triton.jit
def expand(
    weights,  # [experts, expert_words]
    out,  # [chunk_experts, groups * GROUP, width]
    row_starts,  # from the sort: experts with no rows are skipped
    first_expert, expert_words, groups, width,
    FORMAT: tl.constexpr, BLOCK_N: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    weights, out, group, column, busy = _begin(
        weights, out, row_starts, first_expert, expert_words, groups, width, BLOCK_N, HOPPER
    )
    if not busy:
        return
    strips = tl.cdiv(width, STRIP)
    words, tails, parameters = layout.sections(weights, strips, groups, FORMAT)
    stored = column < strips * STRIP
    record = column // STRIP * groups + group
    words += layout.first_word(record, column % STRIP // 4, FORMAT) + column % 4
    packed = ()
    for i in tl.static_range(words_per_group(FORMAT)):
        packed += (tl.load(words + i * layout.WORD_STRIDE, stored),)
    tails += record * tail_words(FORMAT)
    if FORMAT == WINT2:
        scale = (tl.load(tails + column % STRIP // 8, stored) >> (column % 8 * 4)) & 15
        code_scale = tl.load(parameters + strips * STRIP + column, stored, other=0.0)
        code_zp = tl.load(parameters + 2 * strips * STRIP + column, stored, other=0.0)
        permuted = tl.load(weights + layout.PERMUTED_FIELD) != 0
    elif FORMAT == WINT2_5:
        scale = (packed[4] >> 16) & 0x1FFF
    else:
        packed += (tl.load(tails + column % STRIP // 2, stored) >> (column % 2 * 16),)
        scale = (packed[5] >> 8) & 15
    step = scale.to(tl.float32) * tl.load(parameters + column, stored, other=0.0)

    LEVELS: tl.constexpr = 8 if FORMAT == WINT2_5 else 16
    for position in tl.static_range(GROUP):
        if FORMAT == WINT2:
            byte = (packed[position // 16] >> (position // 4 % 4 * 8)) & 0xFF
            level = ((exact_code(byte, code_scale, code_zp) >> (9 - position % 4 * 3)) & 63) - 32
            row = tl.where(permuted, layout.permuted_row(position), position)
        else:
            bits = packed[_window(FORMAT, position)[0]] >> _window(FORMAT, position)[1]
            level, row = (bits & (LEVELS - 1)) - LEVELS // 2, position
        tl.store(out + row * width, level.to(tl.float32) * step, column < width)


@triton.jit
def expand_integers(
    weights, out, row_starts, first_expert, expert_words, groups, width,
    FORMAT: tl.constexpr, BLOCK_N: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """wint4 and wint8."""
    weights, out, group, column, busy = _begin(
        weights, out, row_starts, first_expert, expert_words, groups, width, BLOCK_N, HOPPER
    )
    if not busy:
        return
    words, tails, parameters = layout.sections(weights, tl.cdiv(width, STRIP), groups, FORMAT)
    record, inside = column // STRIP * groups + group, column < width
    words += layout.first_word(record, column % STRIP // 4, FORMAT) + column % 4
    if tail_words(FORMAT) == 0:
        scale = tl.load(parameters + column, inside)
    elif tail_words(FORMAT) == STRIP:
        scale = tl.load(tails + record * STRIP + column % STRIP, inside).to(tl.float32, bitcast=True)
    else:
        bits = tl.load(tails + (record * STRIP + column % STRIP) // 2, inside) >> (column % 2 * 16)
        scale = layout.half_scale(bits, tl.load(weights + layout.SCALE_TYPE_FIELD))
    BITS: tl.constexpr = words_per_group(FORMAT) // 2
    for i in tl.range(words_per_group(FORMAT), loop_unroll_factor=4):
        word = tl.load(words + i * layout.WORD_STRIDE, inside)
        for j in tl.static_range(32 // BITS):
            level = ((word >> (j * BITS)) & ((1 << BITS) - 1)) - (1 << BITS - 1)
            tl.store(out + (i * (32 // BITS) + j) * width, level.to(tl.float32) * scale, inside)


@triton.jit
def expand_bytes(
    weights, out, row_starts, first_expert, expert_words, groups, width,
    FORMAT: tl.constexpr, BLOCK_N: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """w8a8 and fp8, for their gradients."""
    weights, out, group, column, busy = _begin(
        weights, out, row_starts, first_expert, expert_words, groups, width, BLOCK_N, HOPPER
    )
    if not busy:
        return
    levels = (weights + layout.HEADER_WORDS).to(tl.pointer_type(tl.int8 if FORMAT == layout.W8A8 else tl.float8e4nv))
    scales = (levels + tl.cdiv(width, STRIP).to(tl.int64) * STRIP * groups * GROUP).to(tl.pointer_type(tl.float32))
    row, inside = tl.arange(0, GROUP)[:, None], (column < width)[None, :]
    values = tl.load(levels + (column.to(tl.int64) * groups + group)[None, :] * GROUP + row, inside).to(tl.float32)
    tl.store(out[None, :] + row * width, values * tl.load(scales + column[None, :], inside), inside)


_WIDTHS = [dict(ALIGNED=True, BLOCK_N=256), dict(ALIGNED=False, BLOCK_N=64)]
KERNEL = Kernel(
    expand,
    arguments=dict(
        weights="*i32%16", out="*DTYPE%16", row_starts="*i32", first_expert="i32", expert_words="i64%32",
        groups="i32", width="i32%8?",
    ),
    variants=variants(
        [
            *variants(_WIDTHS, FORMAT=layout.DECODED_FORMATS[:3]),
            *variants(_WIDTHS, [dict(function=expand_integers)], FORMAT=layout.DECODED_FORMATS[3:]),
            *variants(EIGHT_BITS, [dict(function=expand_bytes, BLOCK_N=64)], ALIGNED=[True, False]),
        ],
        DTYPE=["fp32", "fp16", "bf16"], num_warps=[2],
    ),
    keys=["FORMAT", "DTYPE", "ALIGNED"],
    grid=["groups * CeilDiv(width, BLOCK_N)", "chunk_experts"],
    launch_arguments=["chunk_experts"],
    options=dict(enable_fp_fusion=False),
)  # fmt: skip
