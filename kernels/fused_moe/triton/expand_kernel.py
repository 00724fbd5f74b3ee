"""Decodes some experts' quantised weights into plain matrices, exactly, for batches too large to decode on the fly.

A program takes four groups, which share their cache lines, by BLOCK_N columns.
"""

import triton
import triton.language as tl

from kernels.codegen.declaration import Kernel, variants
from kernels.common.gpu.device_functions import follow_previous_kernel
from kernels.formats import layout
from kernels.formats.decoders import EIGHT_BITS, WEIGHT_ONLY, decoder, is_eight_bit
from kernels.formats.layout import GROUP, STRIP, tail_words
from kernels.formats.rotation import is_rotated
from kernels.fused_moe.triton.grouped import SIXTEEN_BITS, UNALIGNED


@triton.jit
def expand(
    weights,  # [experts, expert_words]
    out,  # [chunk_experts, groups * GROUP, width]
    row_starts,  # from the sort: experts with no rows are skipped
    first_expert, expert_words, tails_offset, columns_offset, groups, width,
    FORMAT: tl.constexpr, BLOCK_N: tl.constexpr, PTX: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    blocks, strips, expert = tl.cdiv(width, BLOCK_N), tl.cdiv(width, STRIP), first_expert + tl.program_id(1)
    first_group = tl.program_id(0) // blocks * 4
    column = tl.program_id(0) % blocks * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    follow_previous_kernel(HOPPER)
    if tl.load(row_starts + expert) == tl.load(row_starts + expert + 1):
        return
    weights += expert.to(tl.int64) * expert_words
    out += tl.program_id(1).to(tl.int64) * groups * GROUP * width
    if is_eight_bit(FORMAT):
        decoder(FORMAT).dequantize(weights, out, first_group * GROUP, column, groups * GROUP, strips, width, FORMAT)
    elif is_rotated(FORMAT):
        scales = (weights + columns_offset).to(tl.pointer_type(tl.float32))
        decoder(FORMAT).dequantize(
            weights + layout.HEADER_WORDS, scales, out, first_group, column, groups, width, FORMAT, PTX
        )
    else:
        group = first_group + tl.arange(0, 4)[:, None]
        record, live = column // STRIP * groups + group, (group < groups) & (column < width)
        words, tails = weights + layout.HEADER_WORDS, weights + tails_offset
        parameters = (weights + columns_offset).to(tl.pointer_type(tl.float32))
        first_word = layout.first_word(record, column % STRIP // 4, FORMAT) + column % 4
        words += tl.max_contiguous(tl.multiple_of(first_word, (1, 4)), (1, 4))
        tails, parameters = tails + record * tail_words(FORMAT), (parameters + column).broadcast_to(4, BLOCK_N)
        out += group.to(tl.int64) * GROUP * width + column
        decoder(FORMAT).dequantize((weights, words, tails, parameters), out, live, column, strips, width, FORMAT)


KERNEL = Kernel(
    expand,
    arguments=dict(
        weights="*i32%16", out="*DTYPE%16", row_starts="*i32", first_expert="i32", expert_words="i32%32",
        tails_offset="i32%32", columns_offset="i32%32", groups="i32", width="i32%8?",
    ),
    variants=variants(
        [*variants(FORMAT=WEIGHT_ONLY), *EIGHT_BITS],
        [*variants(SIXTEEN_BITS, BLOCK_N=[128]), *variants(UNALIGNED, BLOCK_N=[32])],  # 32 float32 fill a cache line
        num_warps=[4], PTX=[True],
    ),
    keys=["FORMAT", "DTYPE", "ALIGNED"],
    grid=["CeilDiv(groups, 4) * CeilDiv(width, BLOCK_N)", "chunk_experts"],
    launch_arguments=["chunk_experts"],
    options=dict(enable_fp_fusion=False),
)  # fmt: skip
