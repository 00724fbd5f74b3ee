"""Staged rows times one expert's quantised weights, which are unpacked in registers and fed to the tensor cores."""

import triton
import triton.language as tl

from kernels.codegen.declaration import Kernel, Variant, variants
from kernels.common.gpu.device_functions import follow_previous_kernel
from kernels.formats.decoders import WEIGHT_ONLY, decoder, unit
from kernels.formats.layout import STRIP, WORD_STRIDE, words_per_group
from kernels.fused_moe.triton import decoding
from kernels.fused_moe.triton.decoding import WARPS
from kernels.fused_moe.triton.hopper.decode_product import pipelined_decode_product
from kernels.fused_moe.triton.pairs import read_tile
from kernels.fused_moe.triton.staging import STEP


@triton.jit
def decode_product(
    staged,  # [tokens or sorted rows, steps * STEP]
    staged_scales,  # [tokens or sorted rows, steps]
    weights,  # [experts, expert_words]
    out,  # [sorted rows, splits, strips * STRIP]
    tiles,
    order,  # null unless staged has a row a token
    ids, wide_ids, experts,
    rows_per_pair,  # of `staged`, times 2^30 and rounded up
    expert_words, tails_offset, columns_offset, groups, strips, splits, steps_each,
    FORMAT: tl.constexpr, BLOCK_M: tl.constexpr, BAND: tl.constexpr, PTX: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    tile, first_strip, split, first_step, end_step = decoding.find_work(steps_each, groups, BAND)
    expert, first_row, rows = read_tile(tiles, tile, ids, wide_ids, experts)
    if rows == 0:
        follow_previous_kernel(HOPPER)
        return
    row = tl.arange(0, BLOCK_M)  # spare rows repeat the last
    source = decoding.first_staged_steps(order, first_row + tl.minimum(row, rows - 1), rows_per_pair, groups)
    x, x_scales = staged + source[None, :] * STEP + tl.arange(0, 64)[:, None], staged_scales + source
    weights += expert.to(tl.int64) * expert_words
    thread, four = tl.arange(0, WARPS * 32)[:, None], tl.arange(0, 4)[None, :]
    sizes = groups, strips, tails_offset, columns_offset
    words, tails, parameters = decoding.open_columns(weights, sizes, first_strip, thread, four, FORMAT)
    constants = decoder(FORMAT).load_constants(weights, parameters, thread, four, strips, FORMAT)
    codes = decoding.code_kind(weights, FORMAT)
    follow_previous_kernel(HOPPER)

    total = tl.zeros((WARPS * STRIP, BLOCK_M), tl.float32)
    for CODES in tl.static_range(decoder(FORMAT).CODE_KINDS):  # the loops of an elif would not share their buffers
        if codes == CODES:
            for step in range(first_step, end_step):
                x_scale, packed = tl.load(x_scales + step), ()
                for i in tl.static_range(words_per_group(FORMAT)):
                    packed += (tl.load(words + (step * words_per_group(FORMAT) + i) * WORD_STRIDE),)
                tail = decoding.load_tail(tails, step, FORMAT)
                scaling = decoder(FORMAT).group_scaling(packed, tail, constants, groups - 4 * step, FORMAT, PTX)
                registers = decoder(FORMAT).unpack(packed, tail, constants, scaling, FORMAT, CODES, PTX)
                part = tl.zeros_like(total)
                for i in tl.static_range(4):
                    left = decoding.operand(registers[8 * i : 8 * i + 8], PTX)
                    part = tl.dot(left, tl.load(x + (step * STEP + 64 * i)), part)
                total = tl.fma(part, x_scale[None, :], total)

    column = first_strip * STRIP + tl.arange(0, WARPS * STRIP)
    inside = column < strips * STRIP
    super_scale = tl.load(weights + columns_offset + column, inside).to(tl.float32, bitcast=True) / unit(FORMAT)
    out += (((first_row + row).to(tl.int64) * splits + split) * (strips * STRIP))[:, None] + column[None, :]
    tl.store(out, decoding.by_row(total) * super_scale[None, :], (row < rows)[:, None] & inside[None, :])


def _for_hopper(format: int) -> list[Variant]:
    """As many programs as can be fit on a multiprocessor: that hides more than deeper rings do."""
    words = words_per_group(format)
    tiles = [
        dict(BLOCK_M=8, BAND=1, PARTS=1, STAGES=2, BATCH=8, maxnreg=80 if words < 8 else 96),
        dict(BLOCK_M=32, BAND=1, PARTS=1 if words < 8 else 2, STAGES=2 if words < 8 else 3, BATCH=8, maxnreg=128),
        dict(BLOCK_M=128, BAND=8, PARTS=4, STAGES=5 if words < 16 else 3, BATCH=4),
    ]
    return variants(tiles, [dict(FORMAT=format, function=pipelined_decode_product, num_warps=4, only_arch=90)])


KERNEL = Kernel(
    decode_product,
    arguments=dict(
        staged="*fp16%16", staged_scales="*fp32", weights="*i32%16", out="*fp32%16", tiles="*i32%16", order="*i32",
        ids="*i32", wide_ids="i32", experts="i32", max_tiles="i32", rows_per_pair="i32", expert_words="i32%32",
        tails_offset="i32%32", columns_offset="i32%32", groups="i32", strips="i32", splits="i32", steps_each="i32",
        out_type="i32", lows="*fp32%16", factor="*fp32", rank="i32%8", width="i32",
    ),
    variants=[
        *(variant for format in WEIGHT_ONLY for variant in _for_hopper(format)),
        *variants([dict(BAND=1, PTX=True, num_warps=4, num_stages=3)], BLOCK_M=[8, 32], FORMAT=WEIGHT_ONLY),
    ],
    keys=["FORMAT", "BLOCK_M"],
    grid=["CeilDiv(strips, 4) * BAND", "splits", "CeilDiv(max_tiles, BAND)"],
    options=dict(enable_fp_fusion=False),
)  # fmt: skip
