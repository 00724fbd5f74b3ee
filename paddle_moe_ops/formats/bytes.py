"""w8a8 and fp8: a byte for each weight, stored column by column. Their products quantise the other operand alike."""

from collections.abc import Sequence

import numpy as np

from paddle_moe_ops.formats import e4m3
from paddle_moe_ops.formats.arrays import Packed, require_finite
from paddle_moe_ops.formats.layout import HEADER_BYTES, Layout
from paddle_moe_ops.formats.scaled import ScaledFormat
from paddle_moe_ops.formats.table import StoredFormat

_LEVELS = {"i8": ("int8", 127), "fp8e4nv": (e4m3.TYPE, e4m3.LARGEST)}  # for each operand, their type and the largest
_TRANSPOSED_AT_ONCE = 64  # rows, so that a transposition stays in the cache


class EightBitFormat(ScaledFormat):
    scale_type = "float32"

    def __init__(self, forms: Sequence[StoredFormat]) -> None:
        super().__init__(forms)
        self.qweight_type, self.largest_level = _LEVELS[forms[0].operand]
        self._integral = np.issubdtype(self.qweight_type, np.integer)

    def qweight_shapes(self, rows: int, columns: int) -> list[tuple[int, int]]:
        return [(rows, columns)]

    def nearest_levels(self, ratios: np.ndarray) -> np.ndarray:
        ratios = ratios.clip(-self.largest_level, self.largest_level)
        return (np.rint(ratios) if self._integral else ratios).astype(self.qweight_type)

    def write(self, layout: Layout, stored: np.ndarray, packed: Packed, k_order: str, expert: int) -> None:
        if not self._integral:
            e4m3.require_numbers(packed["qweight"], "qweight", expert)
        require_finite(packed["scale"], "scale", expert)
        layout.write_header(stored, np.dtype(np.float32))
        layout.column_floats(stored)[0] = packed["scale"]
        _transpose(packed["qweight"].view(np.uint8), _columns(layout, stored))

    def read(self, layout: Layout, stored: np.ndarray) -> Packed:
        layout.read_header(stored)
        bits = np.empty((layout.rows, layout.columns), np.uint8)
        _transpose(_columns(layout, stored), bits)
        return {"qweight": bits.view(self.qweight_type), "scale": layout.column_floats(stored)[0]}

    def dequantize(self, layout: Layout, stored: np.ndarray) -> np.ndarray:
        packed = self.read(layout, stored)
        return np.multiply(packed["qweight"], packed["scale"], dtype=np.float32)


FORMAT = EightBitFormat


def _columns(layout: Layout, stored: np.ndarray) -> np.ndarray:
    return stored[HEADER_BYTES : layout.tails_offset].reshape(layout.width, layout.rows)[: layout.columns]


def _transpose(source: np.ndarray, target: np.ndarray) -> None:
    for first in range(0, len(source), _TRANSPOSED_AT_ONCE):
        target[:, first : first + _TRANSPOSED_AT_ONCE] = source[first : first + _TRANSPOSED_AT_ONCE].T
