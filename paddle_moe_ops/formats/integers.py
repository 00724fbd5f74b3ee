"""wint4 and wint8. Their qweight is in Paddle's order: blocks of one group of as many columns as fill two bytes."""

from collections.abc import Sequence

import numpy as np

from paddle_moe_ops.formats import paddle_order
from paddle_moe_ops.formats.arrays import Packed, require_finite, side_by_side
from paddle_moe_ops.formats.layout import Layout
from paddle_moe_ops.formats.scaled import ScaledFormat
from paddle_moe_ops.formats.table import GROUP_ROWS, StoredFormat

_NORMALISER_RANGE = (2.0**-100, 2.0**127)
_JUST_UNDER_HALF = np.nextafter(np.float32(0.5), np.float32(0))  # adding 0.5 would round this very number up


class WeightOnlyFormat(ScaledFormat):
    qweight_type, qweight_column_axis = "int8", 0

    def __init__(self, forms: Sequence[StoredFormat]) -> None:
        super().__init__(forms)
        self.bits = 32 * forms[0].words // GROUP_ROWS
        self.largest_level = 2 ** (self.bits - 1) - 1

    def qweight_shapes(self, rows: int, columns: int) -> list[tuple[int, int]]:
        width = 2 * -(-columns * self.bits // 16)
        return [(width, rows), (rows, width)]  # Paddle's fused_moe and FastDeploy reshape the same bytes to the second

    def nearest_levels(self, ratios: np.ndarray) -> np.ndarray:
        ratios = ratios.clip(-self.largest_level, self.largest_level)
        ratios += np.copysign(_JUST_UNDER_HALF, ratios)  # Paddle rounds ties away from zero
        return ratios.astype(np.int8)

    def pack_levels(self, levels: np.ndarray) -> np.ndarray:
        return paddle_order.pack_levels(levels, self.bits)

    def form_for(self, packed: Packed) -> StoredFormat:
        scale_bits = 8 * packed["scale"].itemsize if packed["scale"].ndim == 2 else 0
        return {form.scale_bits: form for form in self.forms}[scale_bits]

    def write(self, layout: Layout, stored: np.ndarray, packed: Packed, k_order: str, expert: int) -> None:
        scale, group_size = packed["scale"], 0
        require_finite(scale, "scale", expert)
        if layout.form.scale_bits:
            group_size = GROUP_ROWS if len(scale) == layout.groups else 2 * GROUP_ROWS
            layout.tails(stored, scale.dtype)[:] = layout.to_strips(_for_each_group(scale, layout.groups))
        layout.write_header(stored, scale.dtype, group_size=group_size)
        layout.column_floats(stored)[0] = _normaliser(scale) if group_size else scale
        columns = paddle_order.column_rows(packed["qweight"], self.bits)[: layout.columns]
        layout.write_words(stored, layout.to_strips(columns.view(np.uint32).T))

    def read(self, layout: Layout, stored: np.ndarray) -> Packed:
        header = layout.read_header(stored)
        scale = _scales(layout, stored)
        scale = scale[:: header.group_size // GROUP_ROWS] if header.group_size else scale[0].astype(header.scale_type)
        columns = layout.read_words(stored).transpose(0, 3, 1, 2).copy().view(np.uint8).reshape(layout.width, -1)
        return {"qweight": paddle_order.paddle_qweight(columns[: layout.columns], self.bits), "scale": scale}

    def dequantize(self, layout: Layout, stored: np.ndarray) -> np.ndarray:
        steps = _scales(layout, stored).astype(np.float32)
        words = layout.from_strips(layout.read_words(stored))
        levels = np.empty((len(words), 32 // self.bits, layout.columns), np.int8)
        for slot in range(levels.shape[1]):
            levels[:, slot] = words >> slot * self.bits & (1 << self.bits) - 1
        levels += -(1 << self.bits - 1)
        return (levels.reshape(layout.groups, GROUP_ROWS, -1) * steps[:, None]).reshape(layout.rows, -1)

    def cut(self, packed: Packed, rows: range, columns: Sequence[range]) -> dict[str, np.ndarray]:
        together, scale = 16 // self.bits, packed["scale"]
        blocks = packed["qweight"].reshape(-(-scale.shape[-1] // together), -1, 2 * GROUP_ROWS)
        groups = self._in_units(rows, GROUP_ROWS, "rows")
        if scale.ndim == 2:
            # A piece that starts inside a group of 128 rows gets the same scales in groups of 64.
            step = 1 if len(scale) == blocks.shape[1] or groups.start % 2 else 2
            scale = _for_each_group(scale, blocks.shape[1])[groups][::step]
        kept = np.concatenate([blocks[self._in_units(run, together, "columns"), groups] for run in columns])
        return {"qweight": kept.reshape(-1, len(rows)), "scale": side_by_side(scale, columns)}

    def _stack_rows(self, name: str, pieces: Sequence[Packed]) -> np.ndarray:
        parts = [(piece[name], piece["qweight"].shape[1] // GROUP_ROWS) for piece in pieces]
        if name == "qweight":
            blocks = np.concatenate([qweight.reshape(-1, groups, 2 * GROUP_ROWS) for qweight, groups in parts], 1)
            return blocks.reshape(2 * len(blocks), -1)
        by_128_rows = all(2 * len(scale) == groups for scale, groups in parts)
        return np.concatenate([scale if by_128_rows else _for_each_group(scale, groups) for scale, groups in parts])


FORMAT = WeightOnlyFormat


def _scales(layout: Layout, stored: np.ndarray) -> np.ndarray:
    """As stored: [groups, N], or [1, N] for whole columns."""
    scale_type = layout.read_header(stored).scale_type
    return (
        layout.from_strips(layout.tails(stored, scale_type)) if layout.form.scale_bits else layout.column_floats(stored)
    )


def _for_each_group(scale: np.ndarray, groups: int) -> np.ndarray:
    """[groups, N] from scales for 64 or 128 rows."""
    return scale if len(scale) == groups else scale.repeat(2, axis=0)[:groups]


def _normaliser(scales: np.ndarray) -> np.ndarray:
    fraction, exponent = np.frexp(np.abs(scales.astype(np.float32)).max(axis=0).clip(*_NORMALISER_RANGE))
    return np.ldexp(np.float32(1), exponent - (fraction == 0.5))
