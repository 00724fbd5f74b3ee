"""The numbers of common/formats/layout.h, for Triton. Offsets count 32-bit words."""

import triton
import triton.language as tl

WINT2, WINT2_5, WINT2_75, WINT4, WINT8, W8A8, FP8 = map(tl.constexpr, (1, 2, 3, 4, 7, 10, 11))
DECODED_FORMATS = range(WINT2.value, W8A8.value)  # the two after WINT4, and after WINT8, have group scales
INTEGER_CODES, FLOAT_CODES, ANY_CODES = map(tl.constexpr, range(3))
PERMUTED_FIELD, CODE_KIND_FIELD, SCALE_TYPE_FIELD, HEADER_WORDS = map(tl.constexpr, (4, 5, 6, 32))
FLOAT32, FLOAT16 = map(tl.constexpr, range(2))  # as DType in common/dtype.h
GROUP, STRIP, WORD_STRIDE = map(tl.constexpr, (64, 32, 128))


@triton.constexpr_function
def words_per_group(format: int) -> int:
    return (4, 5, 5, 8, 8, 8, 16, 16, 16)[format - 1]


@triton.constexpr_function
def tail_words(format: int) -> int:
    return (4, 0, 16, 0, 16, 32, 0, 16, 32)[format - 1]


@triton.jit
def from_16_bits(bits, dtype):
    """The low 16 bits, as the float16 or bfloat16 that they are."""
    as_float16 = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return tl.where(dtype == FLOAT16, as_float16, (bits << 16).to(tl.float32, bitcast=True))


@triton.jit
def first_word(record, column_set, FORMAT: tl.constexpr):
    """Where the first word of four of a record's columns lies. Each next word is WORD_STRIDE further."""
    bundle = (record >> 2) * (words_per_group(FORMAT) * WORD_STRIDE)
    return bundle + (column_set * 4 + (record & 3)) * 4


@triton.jit
def permuted_row(position):
    return 8 * (position % 16 // 2) + 2 * (position // 16) + position % 2
