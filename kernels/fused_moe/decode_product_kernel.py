"""Staged rows times one expert's quantised weights, which are unpacked in registers and fed to the tensor cores.

Weights are the left operand and tokens the narrow side. Tensors of weights are shaped [warp, 8, 4, 4]: the lanes of a
warp are 8 sets of four columns by 4 groups of rows. A step covers those 4 groups, and staging.py has put the
activations in the order in which the weights come out, so no weight ever moves between threads.
"""

import triton
import triton.language as tl

from kernels.codegen.declaration import Kernel, variants
from kernels.common.device_functions import follow_previous_kernel, prefetch
from kernels.fused_moe import quantized_layout as layout
from kernels.fused_moe.half_pairs import halves, opaque
from kernels.fused_moe.pairs import looked_up, read_tile
from kernels.fused_moe.quantized_layout import GROUP, STRIP, WINT2, WINT2_5, WINT2_75, tail_words, words_per_group
from kernels.fused_moe.staging import STEP
from kernels.fused_moe.unpack import BOTH, unit, unpack_integers, unpack_wint2, unpack_wint2_5, unpack_wint2_75


@triton.jit
def _operand(registers, FIRST: tl.constexpr, PTX: tl.constexpr):
    """Eight registers a column as a [columns, 64] matrix. This is the layout that the tensor cores want: it is free."""
    WARPS: tl.constexpr = registers[0].shape[0] // 32
    pairs = ()
    for i in tl.static_range(8):
        low, high = halves(registers[FIRST + i], PTX)
        pairs += (tl.join(low, high),)
    even = tl.join(tl.join(pairs[0], pairs[4]), tl.join(pairs[2], pairs[6]))
    odd = tl.join(tl.join(pairs[1], pairs[5]), tl.join(pairs[3], pairs[7]))
    # Axes: warp, column set, group, column (2 bits), half, register (2 bits, then 1).
    weights = tl.join(even, odd).reshape(WARPS, 8, 4, 2, 2, 2, 4, 2)
    return opaque(weights.permute(3, 0, 4, 1, 6, 7, 2, 5).reshape(WARPS * STRIP, 64), PTX)


@triton.jit
def _multiply(
    weights, words, tails, parameters, x, x_scales, first_step, end_step, first_strip, strips, groups,
    FORMAT: tl.constexpr, CODES: tl.constexpr, WARPS: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    thread = tl.arange(0, WARPS * 32)[:, None]
    strip = tl.minimum(first_strip + thread // 32, strips - 1)
    lanes, quarter = thread // 4 % 8, thread % 4
    column = lanes * 4 + tl.arange(0, 4)[None, :]
    record = strip * groups + quarter
    words += layout.first_word(record, lanes, FORMAT) + tl.arange(0, 4)[None, :]
    if FORMAT == WINT2:
        tails += record * tail_words(FORMAT) + lanes // 2
        parameters += strip * STRIP + column
        code_scale, code_zp = tl.load(parameters + strips * STRIP), tl.load(parameters + 2 * strips * STRIP)
        if CODES == layout.INTEGER_CODES:
            code_scale, code_zp = code_scale.to(tl.int32), code_zp.to(tl.int32) * BOTH
    elif tail_words(FORMAT):
        EACH: tl.constexpr = tail_words(FORMAT) // 8
        tails += record * tail_words(FORMAT) + lanes * EACH + tl.arange(0, EACH)[None, :]
        if FORMAT > WINT2_75:
            scale_type = tl.load(weights + layout.SCALE_TYPE_FIELD)
            normaliser = 1.0 / tl.load(parameters + strip * STRIP + column)
    total = tl.zeros((WARPS * STRIP, x_scales.shape[0]), tl.float32)
    for step in range(first_step, end_step):
        group = step * 4  # past a strip's last group lie other finite weights, and the staged rows are zero there
        x_scale = tl.load(x_scales + step)
        packed = ()
        for i in tl.static_range(words_per_group(FORMAT)):
            packed += (tl.load(words + (step * words_per_group(FORMAT) + i) * layout.WORD_STRIDE),)
        if FORMAT == WINT2:
            scale = (tl.load(tails + group * tail_words(FORMAT)) >> (column % 8 * 4)) & 15
            registers = unpack_wint2(packed, scale, code_scale, code_zp, CODES, PTX)
        elif FORMAT == WINT2_5:
            registers = unpack_wint2_5(packed, PTX)
        elif tail_words(FORMAT) == 0:
            registers = unpack_integers(packed, tl.full(packed[0].shape, 1.0, tl.float32), FORMAT, PTX)
        else:
            tail = tl.load(tails + group * tail_words(FORMAT))
            tail = tl.interleave(tail, tail >> 16) if EACH == 2 else tail
            if FORMAT == WINT2_75:
                registers = unpack_wint2_75(packed, tail, PTX)
            else:
                scale = layout.half_scale(tail, scale_type) if EACH == 2 else tail.to(tl.float32, bitcast=True)
                scale = tl.where(group + quarter < groups, scale * normaliser, 0.0)  # another strip's might overflow
                registers = unpack_integers(packed, scale, FORMAT, PTX)
        part = tl.zeros_like(total)
        for i in tl.static_range(4):
            part = tl.dot(_operand(registers, 8 * i, PTX), tl.load(x + (step * STEP + 64 * i)), part)
        total = tl.fma(part, x_scale[None, :], total)
    return total


@triton.jit
def decode_product(
    staged,  # [tokens or pairs, steps * STEP]
    staged_scales,  # [tokens or pairs, steps]
    weights,  # [experts, expert_words]
    out,  # [pairs, splits, strips * STRIP]
    tiles, order, ids, wide_ids, experts,
    pairs_per_row,  # top_k if staged has a row a token, 1 if a row a pair
    expert_words, groups, strips, splits,
    FORMAT: tl.constexpr, BLOCK_M: tl.constexpr, WARPS: tl.constexpr, PREFETCH_GROUPS: tl.constexpr,
    PTX: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    blocks = tl.cdiv(strips, WARPS)
    block, split, tile = (
        tl.program_id(0) % blocks,
        tl.program_id(0) // blocks % splits,
        tl.program_id(0) // (blocks * splits),
    )
    expert, first_row, rows = read_tile(tiles, tile, ids, wide_ids, experts)
    if rows == 0:
        follow_previous_kernel(HOPPER)
        return
    # Spare rows and strips repeat the last one, so the loop needs no masks.
    row = tl.arange(0, BLOCK_M)
    pair = looked_up(order, first_row + tl.minimum(row, rows - 1))
    steps = tl.cdiv(groups * GROUP, STEP)
    source = (pair // pairs_per_row).to(tl.int64) * steps
    x, x_scales = staged + source[None, :] * STEP + tl.arange(0, 64)[:, None], staged_scales + source
    weights += expert.to(tl.int64) * expert_words
    words, tails, parameters = layout.sections(weights, strips, groups, FORMAT)

    first_step, end_step = steps * split // splits, steps * (split + 1) // splits
    codes = tl.load(weights + layout.CODE_KIND_FIELD) if FORMAT == WINT2 else 0
    # Only the staged rows come from the previous kernel, so the first weights can travel while it runs.
    thread = tl.arange(0, WARPS * 32)
    strip, RECORD = block * WARPS + thread // 32, words_per_group(FORMAT) * STRIP
    ahead = tl.minimum(tl.minimum(end_step * 4, groups) - first_step * 4, PREFETCH_GROUPS) * (RECORD * 4)
    first_record = (strip * groups + first_step * 4 & -4).to(tl.int64)
    if splits > 1:  # with more programs than fit at once, it only gets in the way
        prefetch(words + first_record * RECORD, ahead, (thread % 32 == 0) & (strip < strips), HOPPER)
    follow_previous_kernel(HOPPER)

    total = tl.zeros((WARPS * STRIP, BLOCK_M), tl.float32)
    for CODES in tl.static_range(3 if FORMAT == WINT2 else 1):  # not elif, whose loops would not share their buffers
        if codes == CODES:
            total = _multiply(
                weights, words, tails, parameters, x, x_scales, first_step, end_step,
                block * WARPS, strips, groups, FORMAT, CODES, WARPS, PTX,
            )  # fmt: skip

    total = total.reshape(2, WARPS, 2, 8, BLOCK_M).permute(4, 1, 3, 0, 2).reshape(BLOCK_M, WARPS * STRIP)
    column = block * (WARPS * STRIP) + tl.arange(0, WARPS * STRIP)
    inside = column < strips * STRIP
    total *= tl.load(parameters + column, inside)[None, :] / unit(FORMAT)
    out += ((pair.to(tl.int64) * splits + split) * (strips * STRIP))[:, None] + column[None, :]
    tl.store(out, total, (row < rows)[:, None] & inside[None, :])


KERNEL = Kernel(
    decode_product,
    arguments=dict(
        staged="*fp16%16", staged_scales="*fp32", weights="*i32%16", out="*fp32%16",
        tiles="*i32%16", order="*i32", ids="*i32", wide_ids="i32", experts="i32", pairs_per_row="i32",
        expert_words="i64%32", groups="i32", strips="i32", splits="i32",
    ),
    variants=variants(
        [dict(BLOCK_M=m, WARPS=4, num_warps=4, num_stages=3, PREFETCH_GROUPS=16, PTX=True) for m in (8, 16, 32)],
        FORMAT=layout.DECODED_FORMATS,
    ),
    keys=["FORMAT", "BLOCK_M"],
    grid=["CeilDiv(strips, WARPS) * splits * max_tiles"],
    launch_arguments=["max_tiles"],
    options=dict(enable_fp_fusion=False),
)  # fmt: skip
