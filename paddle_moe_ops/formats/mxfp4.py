"""mxfp4, of the Open Compute Project: each 32 rows share a power of two, 2^(byte - 127)."""

import ml_dtypes
import numpy as np

from paddle_moe_ops.formats.arrays import Packed, require_finite
from paddle_moe_ops.formats.e2m1 import E2m1Format
from paddle_moe_ops.formats.layout import Layout
from paddle_moe_ops.formats.rounded import normaliser, reduce_groups

_POWERS = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
_LARGEST_FINITE = 252  # the last scale that keeps every level within float32


class Mxfp4(E2m1Format):
    column_names = ()

    def typed(self, name: str, array: np.ndarray) -> np.ndarray:
        return self._viewed(name, array, "uint8", "float8_e8m0fnu") if name == "scale" else super().typed(name, array)

    def fit_scales(self, matrix: np.ndarray, group_size: int | None) -> Packed:
        """The power that puts the largest weight from 4 to 8, where it may be clipped, or the next."""
        values = matrix.astype(np.float32)
        exponents = reduce_groups(np.maximum, np.abs(values), self.scale_rows).view(np.int32) >> 23
        return self.best_scale(
            values, [(exponents - less).clip(0, _LARGEST_FINITE).astype(np.uint8) for less in (2, 1)]
        )

    def steps(self, packed: Packed, rows: int, columns: int) -> np.ndarray:
        return _POWERS.take(packed["scale"].T)

    def write(self, layout: Layout, stored: np.ndarray, packed: Packed, k_order: str, expert: int) -> None:
        steps = self.steps(packed, layout.rows, layout.columns)
        require_finite(steps.T, "scale", expert)
        self.write_codes(layout, stored, packed)
        layout.column_floats(stored)[0] = normaliser(steps)

    def read(self, layout: Layout, stored: np.ndarray) -> Packed:
        return self.read_codes(layout, stored)


FORMAT = Mxfp4
