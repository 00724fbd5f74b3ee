"""What the products that unpack weights in registers share: which weights a thread takes, and how they become a matrix.

Weights are the left operand and tokens the narrow side. Tensors of weights are shaped [threads, 4 columns]: a warp has
one strip, and its lanes are 8 sets of columns by 4 groups of rows. A step covers those 4 groups, and staging.py has put
the activations in the order in which the weights come out, so no weight ever moves between threads. Past a strip's
last group lie other finite weights, which meet staged zeros.
"""

import triton
import triton.language as tl

from kernels.formats import layout
from kernels.formats.decoders import decoder
from kernels.formats.half_pairs import halves, opaque
from kernels.formats.layout import STRIP, tail_words
from kernels.fused_moe.triton.pairs import looked_up

WARPS = tl.constexpr(4)


@triton.jit
def find_work(steps_each, groups, BAND: tl.constexpr):
    """This program's tile, first strip and split, and the steps that it takes. The grid spares it all division.

    Programs that run together take BAND tiles by a few blocks of columns, which share their loads in L2.
    """
    tile, split = tl.program_id(2) * BAND + tl.program_id(0) % BAND, tl.program_id(1)
    end_step = tl.minimum((split + 1) * steps_each, (groups + 3) >> 2)
    return tile, tl.program_id(0) // BAND * WARPS, split, split * steps_each, end_step


@triton.jit
def open_columns(weights, sizes, first_strip, thread, four, FORMAT: tl.constexpr):
    """For each thread, pointers to its words and tails at step 0, and to its columns' parameters."""
    groups, strips, tails_offset, columns_offset = sizes
    strip = tl.minimum(first_strip + (thread >> 5), strips - 1)  # spare warps repeat the last, and need no masks
    column_set, record = thread >> 2 & 7, strip * groups + (thread & 3)
    tails = decoder(FORMAT).own_tails(weights + (tails_offset + record * tail_words(FORMAT)), column_set, four, FORMAT)
    words = weights + (layout.HEADER_WORDS + layout.first_word(record, column_set, FORMAT) + four)
    parameters = weights + (columns_offset + strip * STRIP + column_set * 4 + four)
    return words, tails, parameters.to(tl.pointer_type(tl.float32))


@triton.jit
def first_staged_steps(order, row, rows_per_pair, groups):
    """Where in `staged` these sorted rows start. The product divides by top_k, exactly while pairs * top_k < 2^30."""
    return tl.umulhi(4 * looked_up(order, row), rows_per_pair) * ((groups + 3) >> 2)


@triton.jit
def code_kind(weights, FORMAT: tl.constexpr):
    return tl.load(weights + layout.CODE_KIND_FIELD) if decoder(FORMAT).CODE_KINDS > 1 else 0


@triton.jit
def load_tail(tails, step, FORMAT: tl.constexpr):
    STEP_BITS: tl.constexpr = 4 * 32 * tail_words(FORMAT)
    return [tl.load(place + step * (STEP_BITS // place.dtype.element_ty.primitive_bitwidth)) for place in tails]


@triton.jit
def joined(registers, PTX: tl.constexpr):
    """Adds an axis for the two halves, then one for each bit of the register's number, highest first."""
    if len(registers) == 1:
        low, high = halves(registers[0], PTX)
        return tl.join(low, high)
    else:
        return tl.join(joined(registers[0::2], PTX), joined(registers[1::2], PTX))


@triton.jit
def operand(registers, PTX: tl.constexpr):
    """COUNT registers a column as a [columns, 8 * COUNT] matrix. The tensor cores want this layout, so it is free."""
    COUNT: tl.constexpr = len(registers)
    # Axes: warp, column set, group, column (2 bits), half, register.
    weights = joined(registers, PTX).reshape(WARPS, 8, 4, 2, 2, 2, COUNT)
    return opaque(weights.permute(3, 0, 4, 1, 6, 2, 5).reshape(WARPS * STRIP, 8 * COUNT), PTX)


@triton.jit
def by_row(total):
    """The sums of `operand`'s columns, as [rows, columns] in their true order."""
    return total.reshape(2, WARPS, 2, 8, total.shape[1]).permute(4, 1, 3, 0, 2).reshape(total.shape[1], WARPS * STRIP)
