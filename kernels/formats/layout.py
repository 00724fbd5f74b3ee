"""The numbers of layout.h, for Triton. Offsets count 32-bit words, and FORMAT is a row's id."""

import triton
import triton.language as tl

from kernels.codegen.tables import formats

ROWS = {row.id: row for row in formats.STORED_FORMATS}
PERMUTED_FIELD, CODE_KIND_FIELD, SCALE_TYPE_FIELD, GROUP_SIZE_FIELD, HEADER_WORDS = map(tl.constexpr, (4, 5, 6, 7, 32))
FLOAT32, FLOAT16 = map(tl.constexpr, range(2))  # as DType in common/base/dtype.h
GROUP, STRIP, WORD_STRIDE = map(tl.constexpr, (formats.GROUP_ROWS, formats.STRIP_COLUMNS, 4 * formats.STRIP_COLUMNS))


@triton.constexpr_function
def words_per_group(format: int) -> int:
    return ROWS[format].words


@triton.constexpr_function
def tail_words(format: int) -> int:
    return ROWS[format].tail_bytes // 4


@triton.jit
def first_word(record, column_set, FORMAT: tl.constexpr):
    """Where the first word of four of a record's columns lies. Each next word is WORD_STRIDE further."""
    bundle = (record >> 2) * (words_per_group(FORMAT) * WORD_STRIDE)
    return bundle + (column_set * 4 + (record & 3)) * 4
