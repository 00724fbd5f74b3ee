"""trellis2 to trellis4: overlapping windows of a group's bits are hashed to rotated weights. See docs/trellis.md."""

import numpy as np

from paddle_moe_ops.formats.arrays import Packed, require_finite
from paddle_moe_ops.formats.base import Format
from paddle_moe_ops.formats.layout import Layout
from paddle_moe_ops.formats.table import GROUP_ROWS, TRELLIS_GAINS, TRELLIS_LEVEL_MASK, TRELLIS_SIGNS, StoredFormat

_HADAMARD = np.array([[(-1) ** (i & j).bit_count() for j in range(GROUP_ROWS)] for i in range(GROUP_ROWS)])
_SIGNS = np.array([[(-1) ** (TRELLIS_SIGNS >> i & 1)] for i in range(GROUP_ROWS)])
# Orthogonal. A group's weights are ROTATION @ its rotated weights, and its rotated inputs are x @ ROTATION.
ROTATION = (_SIGNS * _HADAMARD / 8).astype(np.float32)


class Trellis(Format):
    encoder, qweight_type = "trellis", "int32"
    column_names = ("scale",)
    group_sizes = (None,)
    features = ("rotation", "window_bits", "multiplier")

    def write(self, layout: Layout, stored: np.ndarray, packed: Packed, k_order: str, expert: int) -> None:
        require_finite(packed["scale"], "scale", expert)
        layout.write_header(stored, packed["scale"].dtype)
        layout.column_floats(stored)[0] = packed["scale"]
        layout.write_words(stored, layout.to_strips(packed["qweight"].view(np.uint32)))

    def read(self, layout: Layout, stored: np.ndarray) -> Packed:
        return {
            "qweight": layout.from_strips(layout.read_words(stored)).view(np.int32),
            "scale": layout.column_floats(stored)[0].astype(layout.read_header(stored).scale_type),
        }

    def dequantize(self, layout: Layout, stored: np.ndarray) -> np.ndarray:
        words = layout.from_strips(layout.read_words(stored)).reshape(layout.groups, -1, layout.columns)
        levels = levels_of(windows_of(words, layout.form), layout.form)
        rotated = levels.swapaxes(2, 3).reshape(layout.groups, GROUP_ROWS, layout.columns)
        integers = 8 * ROTATION @ rotated * gains_of(words[:, :1]) + 0  # exact; adding 0 turns -0 into 0
        return (integers * (layout.column_floats(stored)[0] / 8)).reshape(layout.rows, layout.columns)


FORMAT = Trellis


def windows_of(words: np.ndarray, form: StoredFormat) -> np.ndarray:
    """uint32 [..., 32, N] from the uint32 words [..., W, N] of some groups."""
    word, bit = np.divmod(np.arange(GROUP_ROWS // 2, dtype=np.uint32) * form.words, 32)
    first, second, bit = words[..., word, :], words[..., (word + 1) % form.words, :], bit[:, None]
    return (first << bit | second >> 1 >> 31 - bit) >> 32 - form.window_bits


def levels_of(windows: np.ndarray, form: StoredFormat) -> np.ndarray:
    """float32 [..., 2]: the levels of the two rotated rows that each window stands for."""
    hashes = np.arange(1 << form.window_bits, dtype=np.uint32) * np.uint32(form.multiplier)
    halves = hashes.view(np.uint16).reshape(-1, 2) & TRELLIS_LEVEL_MASK
    return (halves.view(np.float16).astype(np.float32) * 2**20).take(windows, axis=0)


def gains_of(first_words: np.ndarray) -> np.ndarray:
    """float32, from word 0 of some groups as uint32."""
    zeros = sum(first_words >> 32 - count == 0 for count in range(1, len(TRELLIS_GAINS)))
    return np.array(TRELLIS_GAINS, np.float32)[zeros]
