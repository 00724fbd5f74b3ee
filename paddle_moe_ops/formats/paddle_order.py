"""The order in which paddle.nn.quant.weight_quantize leaves one expert's wint4 or wint8 levels.

A *column row* is one column's levels, each plus 2^(bits-1), in the order of their rows and lowest bits first.
"""

import numpy as np

from paddle_moe_ops.formats.table import GROUP_ROWS

# For each 16 bytes of a column row, where Paddle keeps each one; for wint4, once its nibbles are paired as ours are.
_PADDLE_BYTE = {
    4: [4 * (i % 4) + i // 4 for i in range(16)],
    8: [4 * (i % 8 // 2) + 2 * (i % 2) + i // 8 for i in range(16)],
}
# The swaps, as (mask, distance), that turn the nibbles 0 to 7 of a word into 0 4 1 5 2 6 3 7.
_NIBBLE_SWAPS = ((0x0000FF00, 8), (0x00F000F0, 4))


def column_rows(qweight: np.ndarray, bits: int) -> np.ndarray:
    """uint8 [columns, K * bits / 8] from Paddle's [columns * bits / 8, K]."""
    rows = qweight.shape[1]
    tiles = qweight.view(np.uint8).reshape(-1, rows // GROUP_ROWS, 16 // bits, 8 * bits)
    runs = tiles.swapaxes(1, 2).copy().reshape(-1, 16)
    if bits == 4:
        _swap_bits(runs, _NIBBLE_SWAPS)
    return runs.take(_PADDLE_BYTE[bits], axis=1).reshape(-1, rows * bits // 8)


def paddle_qweight(columns: np.ndarray, bits: int) -> np.ndarray:
    """The inverse of `column_rows`. Zero bytes stand for the columns that the last tile lacks."""
    rows, together = columns.shape[1] * 8 // bits, 16 // bits
    padded = np.pad(columns, ((0, -len(columns) % together), (0, 0)))
    runs = padded.reshape(-1, 16).take(np.argsort(_PADDLE_BYTE[bits]), axis=1)
    if bits == 4:
        _swap_bits(runs, _NIBBLE_SWAPS[::-1])
    return runs.reshape(-1, together, rows // GROUP_ROWS, 8 * bits).swapaxes(1, 2).reshape(-1, rows).view(np.int8)


def pack_levels(levels: np.ndarray, bits: int) -> np.ndarray:
    """Paddle's qweight for int8 levels [K, N]."""
    elements = levels.view(np.uint8) + np.uint8(2 ** (bits - 1))
    return paddle_qweight((elements[0::2] | elements[1::2] << 4 if bits == 4 else elements).T.copy(), bits)


def _swap_bits(runs: np.ndarray, swaps: tuple[tuple[int, int], ...]) -> None:
    words = runs.view(np.uint32)
    for mask, distance in swaps:
        differing = (words ^ words >> distance) & mask
        words ^= differing | differing << distance
