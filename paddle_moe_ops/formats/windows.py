"""What wint2, wint2.5 and wint2.75 share: neighbouring weights are overlapping windows of bits in one code."""

import ml_dtypes
import numpy as np

from paddle_moe_ops.formats.arrays import Packed, require_finite
from paddle_moe_ops.formats.base import Format
from paddle_moe_ops.formats.layout import ROW_AT, Header, Layout
from paddle_moe_ops.formats.table import GROUP_ROWS


class WindowsFormat(Format):
    """As it stands, each element of qweight is a code, and a group's last code ends in the group's scale."""

    shifts: tuple[int, ...]  # of a code's windows, in the order of their rows
    window_bits: int
    encoder = "search"
    encodes_on_gpu = True
    column_names: tuple[str, ...] = ("super_scale",)
    group_sizes = (None, GROUP_ROWS)

    def pack(self, codes: np.ndarray, group_scales: np.ndarray, column_floats: np.ndarray) -> Packed:
        """The arrays for the encoder's codes [groups, qweight_rows, N] and scales [groups, N]."""
        packed = dict(zip(self.column_names, column_floats, strict=False))
        packed |= self._place_scales(codes, group_scales)
        qweight = codes.astype(self.qweight_type).reshape(-1, codes.shape[2])
        return packed | {"qweight": qweight, "super_scale": packed["super_scale"].astype(ml_dtypes.bfloat16)}

    def write(self, layout: Layout, stored: np.ndarray, packed: Packed, k_order: str, expert: int) -> None:
        require_finite(packed["super_scale"], "super_scale", expert)
        layout.write_header(stored, packed["super_scale"].dtype, k_order, self._code_kind(packed, expert))
        for name, floats in zip(self.column_names, layout.column_floats(stored), strict=True):
            floats[:] = packed[name]
        codes = packed["qweight"].reshape(layout.groups, -1, layout.columns)
        in_words = 4 * layout.form.words // codes.itemsize
        layout.write_words(stored, layout.to_strips(_fuse(codes[:, :in_words], 4, layout.width)))
        if spare_bytes := layout.form.spare_bits // 8:
            spare = _fuse(codes[:, in_words:], spare_bytes, layout.width)
            layout.tails(stored, spare.dtype)[:] = layout.to_strips(spare)

    def read(self, layout: Layout, stored: np.ndarray) -> Packed:
        scale_type, parts = layout.read_header(stored).scale_type, [layout.read_words(stored)]
        if spare_bytes := layout.form.spare_bits // 8:
            parts.append(layout.tails(stored, np.dtype(f"u{spare_bytes}")))
        codes = np.concatenate(
            [_split(layout.from_strips(part), self.qweight_type, layout.groups) for part in parts], 1
        )
        packed = dict(zip(self.column_names, layout.column_floats(stored), strict=True))
        packed["super_scale"] = packed["super_scale"].astype(scale_type)
        return {"qweight": codes.reshape(-1, layout.columns), **packed}

    def dequantize(self, layout: Layout, stored: np.ndarray) -> np.ndarray:
        packed, row_at = self.read(layout, stored), ROW_AT[layout.read_header(stored).k_order]
        codes, group_scales = self._codes_and_scales(packed, layout.groups)
        levels = np.empty((layout.groups, GROUP_ROWS, layout.columns), np.int8)
        for slot, shift in enumerate(self.shifts):
            rows = row_at[slot :: len(self.shifts)]
            levels[:, rows] = codes[:, : len(rows)] >> shift & (1 << self.window_bits) - 1
        levels -= 1 << self.window_bits - 1
        steps = group_scales * layout.column_floats(stored)[0]
        return (levels * steps[:, None]).reshape(layout.rows, layout.columns)

    def group_size(self, header: Header) -> int | None:
        return GROUP_ROWS

    def _codes_and_scales(self, packed: Packed, groups: int) -> tuple[np.ndarray, np.ndarray]:
        """Integers of at most 16 bits: [groups, qweight_rows, N] and [groups, N]."""
        codes = packed["qweight"].reshape(groups, self.qweight_rows, -1)
        return codes, codes[:, -1] & (1 << self.shifts[0]) - 1

    def _place_scales(self, codes: np.ndarray, group_scales: np.ndarray) -> Packed:
        """Put them into the codes, or return the arrays that hold them."""
        codes[:, -1] |= group_scales
        return {}

    def _code_kind(self, packed: Packed, expert: int) -> int:
        return 0


def _fuse(codes: np.ndarray, size: int, width: int) -> np.ndarray:
    """[groups * n, width] integers of `size` bytes, each from neighbouring rows of [groups, rows, N]."""
    groups, rows, columns = codes.shape
    lanes = size // codes.itemsize
    fused = np.zeros((groups, rows // lanes, width, lanes), codes.dtype)
    for lane in range(lanes):  # several times as fast as one transposition
        fused[..., :columns, lane] = codes[:, lane::lanes]
    return fused.view(f"u{size}").reshape(-1, width)


def _split(fused: np.ndarray, dtype: str, groups: int) -> np.ndarray:
    """The inverse of `_fuse`."""
    return fused[..., None].view(dtype).swapaxes(1, 2).reshape(groups, -1, fused.shape[1])
