"""The numbers of common/quantized_layout.h, for Triton. Offsets count 32-bit words."""

import triton
import triton.language as tl

WINT2, WINT2_5, WINT2_75 = map(tl.constexpr, (1, 2, 3))
FORMATS = (WINT2.value, WINT2_5.value, WINT2_75.value)
INTEGER_CODES, FLOAT_CODES, ANY_CODES = map(tl.constexpr, range(3))
PERMUTED_FIELD, CODE_KIND_FIELD, HEADER_WORDS = map(tl.constexpr, (4, 5, 32))
GROUP, STRIP, WORD_STRIDE = map(tl.constexpr, (64, 32, 128))


@triton.constexpr_function
def words_per_group(format):
    return 4 if format == WINT2.value else 5


@triton.constexpr_function
def tail_words(format):
    return {WINT2.value: 4, WINT2_5.value: 0, WINT2_75.value: 16}[format]


@triton.jit
def sections(expert_words, strips, groups, FORMAT: tl.constexpr):
    """Pointers to one expert's words, tails and super scales."""
    words = expert_words + HEADER_WORDS
    records = (strips * groups + (-groups & 3) + 3) & -4
    tails = words + records.to(tl.int64) * (words_per_group(FORMAT) * STRIP)
    columns = tails + tl.cdiv(records * tail_words(FORMAT), 32) * 32
    return words, tails, columns.to(tl.pointer_type(tl.float32))


@triton.jit
def first_word(record, column_set, FORMAT: tl.constexpr):
    """Where the first word of four of a record's columns lies. Each next word is WORD_STRIDE further."""
    bundle = (record >> 2).to(tl.int64) * (words_per_group(FORMAT) * WORD_STRIDE)
    return bundle + (column_set * 4 + (record & 3)) * 4


@triton.jit
def permuted_row(position):
    return 8 * (position % 16 // 2) + 2 * (position // 16) + position % 2
