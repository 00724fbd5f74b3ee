"""nvfp4, of NVIDIA: each 16 rows share an e4m3 scale, which is multiplied by a float32 for the column."""

import numpy as np

from paddle_moe_ops.formats import e4m3
from paddle_moe_ops.formats.arrays import Packed, require_finite
from paddle_moe_ops.formats.e2m1 import LARGEST, E2m1Format
from paddle_moe_ops.formats.layout import Layout
from paddle_moe_ops.formats.rounded import divisors, reduce_groups

_SECOND_LARGEST = 4


class Nvfp4(E2m1Format):
    column_names = ("global_scale",)

    def typed(self, name: str, array: np.ndarray) -> np.ndarray:
        if name == "scale":
            return self._viewed(name, array, e4m3.TYPE, "int8", "uint8")
        return super().typed(name, array)

    def fit_scales(self, matrix: np.ndarray, group_size: int | None) -> Packed:
        """The largest weight goes to level 6, or to 4, below which the levels are closer."""
        values = matrix.astype(np.float32)
        largest = reduce_groups(np.maximum, np.abs(values), self.scale_rows)
        global_scale = largest.max(axis=0) / np.float32(LARGEST * e4m3.LARGEST)
        candidates = [e4m3.nearest(largest / divisors(global_scale) / level) for level in (LARGEST, _SECOND_LARGEST)]
        return self.best_scale(values, candidates, global_scale=global_scale)

    def steps(self, packed: Packed, rows: int, columns: int) -> np.ndarray:
        return e4m3.widened(packed["scale"].T) * packed["global_scale"].astype(np.float32)

    def write(self, layout: Layout, stored: np.ndarray, packed: Packed, k_order: str, expert: int) -> None:
        e4m3.require_numbers(packed["scale"], "scale", expert)
        require_finite(packed["global_scale"], "global_scale", expert)
        if (signed := packed["scale"].view(np.int8) < 0).any():
            raise ValueError(f"scale{[expert, *np.argwhere(signed)[0].tolist()]} is negative, which nvfp4 cannot be")
        self.write_codes(layout, stored, packed)
        layout.column_floats(stored)[0] = packed["global_scale"]

    def read(self, layout: Layout, stored: np.ndarray) -> Packed:
        packed = self.read_codes(layout, stored)
        return packed | {"scale": packed["scale"].view(e4m3.TYPE), "global_scale": layout.column_floats(stored)[0]}


FORMAT = Nvfp4
