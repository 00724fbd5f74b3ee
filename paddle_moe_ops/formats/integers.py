"""wint4 and wint8. Their qweight is in Paddle's order: blocks of one group of as many columns as fill two bytes."""

from collections.abc import Sequence

import numpy as np

from paddle_moe_ops.formats import paddle_order
from paddle_moe_ops.formats.arrays import Packed, require_finite, side_by_side
from paddle_moe_ops.formats.layout import Layout
from paddle_moe_ops.formats.rounded import divisors, group_size_of, normaliser, reduce_groups, regrouped, times_steps
from paddle_moe_ops.formats.scaled import ScaledFormat
from paddle_moe_ops.formats.table import GROUP_ROWS, StoredFormat

HALF_GROUP = GROUP_ROWS // 2
_JUST_UNDER_HALF = np.nextafter(np.float32(0.5), np.float32(0))  # adding 0.5 would round this very number up


class WeightOnlyFormat(ScaledFormat):
    qweight_type, qweight_column_axis = "int8", 0
    optional_names, features = ("zero_point",), ("zero_point_bits",)

    def __init__(self, forms: Sequence[StoredFormat]) -> None:
        super().__init__(forms)
        self.bits = 32 * forms[0].words // GROUP_ROWS
        self.middle = 2 ** (self.bits - 1)  # levels and zero points are stored with this added
        self.largest_level = self.middle - 1

    def qweight_shapes(self, rows: int, columns: int) -> list[tuple[int, int]]:
        width = 2 * -(-columns * self.bits // 16)
        return [(width, rows), (rows, width)]  # Paddle's fused_moe and FastDeploy reshape the same bytes to the second

    def typed(self, name: str, array: np.ndarray) -> np.ndarray:
        # Not uint8: other tools' zero points are unsigned, and would be off by the middle.
        return self._viewed(name, array, "int8") if name == "zero_point" else super().typed(name, array)

    # Encoding

    def fit_zero_points(self, matrix: np.ndarray, group_size: int | None) -> Packed:
        """As `fit_scales`, but the levels span each group's range, which is widened to hold 0."""
        values, intervals = matrix.astype(np.float32), np.float32(2 * self.middle - 1)
        low = reduce_groups(np.minimum, values, group_size or len(values)).clip(max=0)
        high = reduce_groups(np.maximum, values, group_size or len(values)).clip(min=0)
        scale = (high / intervals - low / intervals).astype(matrix.dtype)
        below = np.rint(-low / divisors(scale.astype(np.float32))).clip(max=intervals)
        arrays = {"scale": scale, "zero_point": (below - self.middle).astype(np.int8)}
        return arrays if group_size else {name: array[0] for name, array in arrays.items()}

    def nearest_levels(self, ratios: np.ndarray, zero_points: np.ndarray | None = None) -> np.ndarray:
        if zero_points is not None:
            return np.rint(ratios + zero_points).clip(-self.middle, self.largest_level).astype(np.int8)
        ratios = ratios.clip(-self.largest_level, self.largest_level)
        ratios += np.copysign(_JUST_UNDER_HALF, ratios)  # Paddle rounds ties away from zero
        return ratios.astype(np.int8)

    def pack_levels(self, levels: np.ndarray) -> np.ndarray:
        return paddle_order.pack_levels(levels, self.bits)

    # The stored bytes

    def form_for(self, packed: Packed) -> StoredFormat:
        """The smallest that has room."""
        scale, has_zero_points = packed["scale"], "zero_point" in packed
        halves = 2 if _group_size(packed) == HALF_GROUP else 1
        bits = 8 * scale.itemsize * halves if scale.ndim == 2 or has_zero_points else 0
        fitting = [form for form in self.forms if form.scale_bits >= bits and form.zero_point_bits >= has_zero_points]
        return min(fitting, key=lambda form: form.tail_bytes)

    def write(self, layout: Layout, stored: np.ndarray, packed: Packed, k_order: str, expert: int) -> None:
        scale, form = packed["scale"], layout.form
        require_finite(scale, "scale", expert)
        layout.write_header(stored, scale.dtype, group_size=_group_size(packed), zero_points="zero_point" in packed)
        layout.write_columns(stored, paddle_order.column_rows(packed["qweight"], self.bits)[: layout.columns])
        if not form.scale_bits:
            layout.column_floats(stored)[0] = scale
            return
        scales = regrouped(scale, layout.rows, GROUP_ROWS * 8 * scale.itemsize // form.scale_bits)
        layout.column_floats(stored)[0] = normaliser(scales)
        by_part = scales.reshape(layout.groups, -1, layout.columns).swapaxes(0, 1)
        planes = [*by_part] if scale.itemsize == 4 or len(by_part) == 1 else [_paired(scales.view(np.uint16), 16)]
        if form.zero_point_bits:
            zero_points = self._stored_zero_points(packed.get("zero_point", np.zeros(scale.shape, np.int8)), expert)
            planes.append(_paired(regrouped(zero_points, layout.rows, HALF_GROUP), self.bits))
        layout.write_planes(stored, planes)

    def read(self, layout: Layout, stored: np.ndarray) -> Packed:
        header = layout.read_header(stored)
        packed = {"qweight": paddle_order.paddle_qweight(layout.read_columns(stored), self.bits)}
        for name, halves in self._by_half_group(layout, stored).items():
            packed[name] = halves[:: header.group_size // HALF_GROUP] if header.group_size else halves[0]
        return packed

    def dequantize(self, layout: Layout, stored: np.ndarray) -> np.ndarray:
        arrays, words = self._by_half_group(layout, stored), layout.from_strips(layout.read_words(stored))
        levels = np.empty((len(words), 32 // self.bits, layout.columns), np.int16)
        for slot in range(levels.shape[1]):
            levels[:, slot] = words >> slot * self.bits & (1 << self.bits) - 1
        levels = levels.reshape(-1, HALF_GROUP, layout.columns) - np.int16(self.middle)
        if "zero_point" in arrays:
            levels -= arrays["zero_point"][:, None]
        return times_steps(levels.reshape(layout.rows, -1), arrays["scale"].astype(np.float32))

    def _stored_zero_points(self, zero_points: np.ndarray, expert: int) -> np.ndarray:
        if (outside := zero_points != zero_points.clip(-self.middle, self.largest_level)).any():
            index = np.argwhere(outside)[0].tolist()
            raise ValueError(
                f"zero_point{[expert, *index]} is {zero_points[tuple(index)]} but must be a level of {self.name}, "
                f"from {-self.middle} to {self.largest_level}"
            )
        return zero_points.view(np.uint8) + np.uint8(self.middle)

    def _by_half_group(self, layout: Layout, stored: np.ndarray) -> Packed:
        """The scales, and the zero points if the weight was given any, as [2 * groups, N]."""
        header = layout.read_header(stored)
        if not layout.form.scale_bits:
            return {"scale": regrouped(layout.column_floats(stored)[0].astype(header.scale_type), layout.rows, 32)}
        planes, arrays = layout.read_planes(stored), {}
        if layout.form.zero_point_bits:
            zero_points = _unpaired(planes.pop(), self.bits).astype(np.int16) - self.middle
            arrays = {"zero_point": zero_points.astype(np.int8)} if header.zero_points else {}
        if planes[0].itemsize > header.scale_type.itemsize:
            scales = _unpaired(planes[0], 16).astype(np.uint16)
        else:
            scales = np.stack([planes[0], planes[-1]], axis=1).reshape(-1, layout.columns)
        return {"scale": scales.view(header.scale_type), **arrays}

    # Shards

    def cut(self, packed: Packed, rows: range, columns: Sequence[range]) -> dict[str, np.ndarray]:
        together, group_size = 16 // self.bits, _group_size(packed)
        blocks = packed["qweight"].reshape(-(-packed["scale"].shape[-1] // together), -1, 2 * GROUP_ROWS)
        groups = self._in_units(rows, GROUP_ROWS, "rows")
        kept = np.concatenate([blocks[self._in_units(run, together, "columns"), groups] for run in columns])
        piece = {"qweight": kept.reshape(-1, len(rows))}
        for name in (name for name in packed if name != "qweight"):
            array = packed[name]
            if group_size:
                # A piece that starts inside a group of 128 rows gets the same scales in groups of 64.
                size = GROUP_ROWS if rows.start % group_size else group_size
                array = regrouped(array, packed["qweight"].shape[1], size)[rows.start // size : -(-rows.stop // size)]
            piece[name] = side_by_side(array, columns)
        return piece

    def _stack_rows(self, name: str, pieces: Sequence[Packed]) -> np.ndarray:
        depths = [piece["qweight"].shape[1] for piece in pieces]
        parts = [(piece[name], rows) for piece, rows in zip(pieces, depths, strict=True)]
        if name == "qweight":
            blocks = np.concatenate([part.reshape(-1, rows // GROUP_ROWS, 2 * GROUP_ROWS) for part, rows in parts], 1)
            return blocks.reshape(2 * len(blocks), -1)
        size = int(np.gcd.reduce([*map(_group_size, pieces), *depths]))
        return np.concatenate([regrouped(part, rows, size) for part, rows in parts])


FORMAT = WeightOnlyFormat


def _group_size(packed: Packed) -> int:
    """0 for whole columns."""
    return group_size_of(packed["scale"], packed["qweight"].shape[1]) if packed["scale"].ndim == 2 else 0


def _paired(halves: np.ndarray, bits: int) -> np.ndarray:
    """[groups, N] from the unsigned [2 * groups, N], with the first of each two in the low bits."""
    halves = halves.astype(f"uint{2 * bits}")
    return halves[0::2] | halves[1::2] << bits


def _unpaired(pairs: np.ndarray, bits: int) -> np.ndarray:
    return np.stack([pairs & (1 << bits) - 1, pairs >> bits], axis=1).reshape(-1, pairs.shape[1])
