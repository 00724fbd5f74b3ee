"""What mxfp4 and nvfp4 share: 4-bit floats, two to a byte, with a byte of scale for each 32 or 16 of them."""

from collections.abc import Sequence

import numpy as np

from paddle_moe_ops.formats.arrays import Packed
from paddle_moe_ops.formats.base import Shapes
from paddle_moe_ops.formats.by_column import ByColumnFormat
from paddle_moe_ops.formats.layout import Layout
from paddle_moe_ops.formats.rounded import divisors
from paddle_moe_ops.formats.table import StoredFormat

LARGEST = 6
_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, LARGEST], np.float32)
_LEVELS = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
_CODE_OF_DOUBLED = np.searchsorted(2 * _MAGNITUDES, range(2 * LARGEST + 1)).astype(np.uint8)


class E2m1Format(ByColumnFormat):
    qweight_type = "uint8"
    byte_levels = np.stack([np.tile(_LEVELS, 16), _LEVELS.repeat(16)], axis=1)

    def __init__(self, forms: Sequence[StoredFormat]) -> None:
        super().__init__(forms)
        (self.scale_rows,) = forms[0].group_sizes
        self.group_sizes = (None, self.scale_rows)

    def packed_shapes(self, shape: Sequence[int], group_size: int | None = None) -> Shapes:
        experts, rows, columns = shape
        shapes: Shapes = {
            "qweight": (experts, columns, rows // 2),
            "scale": (experts, columns, rows // self.scale_rows),
        }
        return shapes | dict.fromkeys(self.column_names, (experts, columns))

    def nearest_levels(self, ratios: np.ndarray) -> np.ndarray:
        """As float32. Ties go to the even code."""
        ratios = ratios.clip(-LARGEST, LARGEST)
        spacing = np.maximum((ratios.view(np.uint32) & 0x7F800000).view(np.float32), 1) / 2
        return np.rint(ratios / spacing) * spacing

    def pack_levels(self, levels: np.ndarray) -> np.ndarray:
        codes = _CODE_OF_DOUBLED.take((2 * np.abs(levels)).astype(np.uint8)) | (levels < 0) * np.uint8(8)
        return (codes[0::2] | codes[1::2] << 4).T.copy()

    def best_scale(self, matrix: np.ndarray, candidates: Sequence[np.ndarray], **rest: np.ndarray) -> Packed:
        """For each run of rows, whichever of two scales, each [runs, N], leaves the smaller squared error."""
        runs, errors = matrix.reshape(-1, self.scale_rows, matrix.shape[1]), []
        for scale in candidates:
            steps = self.steps({"scale": scale.T, **rest}, *matrix.shape)[:, None]
            misses = runs - self.nearest_levels(runs / divisors(steps)) * steps
            errors.append(np.einsum("rkn,rkn->rn", misses, misses, dtype=np.float64))
        return {"scale": np.where(errors[1] < errors[0], *candidates[::-1]).T.copy(), **rest}

    def write_codes(self, layout: Layout, stored: np.ndarray, packed: Packed) -> None:
        """And the header, and the scales."""
        layout.write_header(stored, np.dtype(np.float32), group_size=self.scale_rows)
        layout.write_columns(stored, packed["qweight"])
        layout.write_planes(stored, [np.ascontiguousarray(packed["scale"]).view(f"u{layout.form.scale_bits // 8}").T])

    def read_codes(self, layout: Layout, stored: np.ndarray) -> dict[str, np.ndarray]:
        layout.read_header(stored)
        (scales,) = layout.read_planes(stored)
        return {"qweight": layout.read_columns(stored), "scale": scales.T.copy().view(np.uint8)}
