"""Unsigned integers of 4 or 8 bits in 32-bit words, the lowest bits first."""

import numpy as np

from paddle_moe_ops.checkpoint.config import Config

WORDS = ("int32", "uint32")


def read_bits(config: Config, key: str, default: int | None = None) -> int:
    if (bits := config.integer(key, default)) not in (4, 8):
        raise config.fault(key, "4 or 8; no other width is supported")
    return bits


def read_group_size(config: Config, default: int | None = None) -> int:
    """0 for a whole column."""
    if not (size := config.integer("group_size", default, -1)) and config.get("group_size") == 0:
        raise config.fault("group_size", "positive, or -1 for a whole column")
    return max(size, 0)


def word_count(values: int, bits: int) -> int:
    return -(-values * bits // 32)


def levels(words: np.ndarray, bits: int) -> np.ndarray:
    """The integers along the last axis, less 2^(bits-1), as int8."""
    values = np.ascontiguousarray(words).view(np.uint8)
    if bits == 4:
        wide = values.astype("<u2")
        values = ((wide | wide << 4) & 0x0F0F).view(np.uint8)
    return (values - np.uint8(2 ** (bits - 1))).view(np.int8)
