"""Formats whose arrays are laid out as checkpoints publish them: [E, N, ...], with a column's weights side by side."""

from collections.abc import Sequence

import numpy as np

from paddle_moe_ops.formats.arrays import Packed
from paddle_moe_ops.formats.layout import Layout
from paddle_moe_ops.formats.rounded import RoundedFormat, times_steps
from paddle_moe_ops.formats.table import GROUP_ROWS


class ByColumnFormat(RoundedFormat):
    byte_levels: np.ndarray  # float32 [256, weights a byte]

    def shape_of(self, packed: Packed) -> tuple[int, int]:
        """K and N."""
        *_, columns, size = packed["qweight"].shape
        return size * self.byte_levels.shape[1], columns

    def weight_shape(self, arrays: Packed) -> tuple[tuple[int, int, int], Packed]:
        found = arrays["qweight"].shape
        if len(found) != 3 or min(found) < 1 or found[2] % self.qweight_rows:
            size = "K" if self.qweight_rows == GROUP_ROWS else f"K/{GROUP_ROWS // self.qweight_rows}"
            raise ValueError(
                f"qweight has shape {list(found)} but must be [E, N, {size}] for {self.name}, with K a multiple of "
                f"{GROUP_ROWS} and none of them 0"
            )
        return self._agreed((found[0], *self.shape_of(arrays)), arrays)

    def dequantize(self, layout: Layout, stored: np.ndarray) -> np.ndarray:
        packed = self.read(layout, stored)
        levels = self.byte_levels.take(packed["qweight"].view(np.uint8), axis=0).reshape(layout.columns, layout.rows)
        with np.errstate(over="ignore"):
            return times_steps(levels.T, self.steps(packed, layout.rows, layout.columns))

    def cut(self, packed: Packed, rows: range, columns: Sequence[range]) -> dict[str, np.ndarray]:
        groups, piece = self.shape_of(packed)[0] // GROUP_ROWS, {}
        for name, array in packed.items():
            if array.ndim == 2:
                by_group = array.reshape(len(array), groups, -1)
                array = by_group[:, self._in_units(rows, GROUP_ROWS, "rows")].reshape(len(array), -1)
            piece[name] = np.concatenate([array[run.start : run.stop] for run in columns])
        return piece

    def _stack_columns(self, name: str, pieces: Sequence[Packed]) -> np.ndarray:
        return np.concatenate([piece[name] for piece in pieces])

    def _stack_rows(self, name: str, pieces: Sequence[Packed]) -> np.ndarray:
        return np.concatenate([piece[name] for piece in pieces], axis=1)
