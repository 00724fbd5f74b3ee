"""wint2: a byte becomes a code of four weights through code_scale and code_zp. local_scale has the groups' scales."""

from collections.abc import Sequence

import numpy as np

from paddle_moe_ops.formats.arrays import Packed
from paddle_moe_ops.formats.base import Shapes
from paddle_moe_ops.formats.layout import CodeKind, Layout
from paddle_moe_ops.formats.table import GROUP_ROWS
from paddle_moe_ops.formats.windows import WindowsFormat


class Wint2(WindowsFormat):
    qweight_type, shifts, window_bits = "uint8", (9, 6, 3, 0), 6
    column_names = ("super_scale", "code_scale", "code_zp")
    k_orders = ("natural", "permuted")

    def packed_shapes(self, shape: Sequence[int], group_size: int | None = None) -> Shapes:
        shapes, local_scale = super().packed_shapes(shape), (shape[0], (shape[1] // GROUP_ROWS + 1) // 2, shape[2])
        return {"qweight": shapes["qweight"], "local_scale": local_scale} | shapes

    def write(self, layout: Layout, stored: np.ndarray, packed: Packed, k_order: str, expert: int) -> None:
        super().write(layout, stored, packed, k_order, expert)
        scales = layout.to_strips(self._group_scales(packed))
        layout.tails(stored, np.uint8)[:] = scales[..., 0::2] | scales[..., 1::2] << 4

    def read(self, layout: Layout, stored: np.ndarray) -> Packed:
        packed, pairs = super().read(layout, stored), layout.tails(stored, np.uint8)
        scales = layout.from_strips(np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*pairs.shape[:3], -1))
        return {"qweight": packed["qweight"], "local_scale": pack_local_scale(scales), **packed}

    def cut(self, packed: Packed, rows: range, columns: Sequence[range]) -> dict[str, np.ndarray]:
        scales = self._group_scales(packed)[self._in_units(rows, GROUP_ROWS, "rows")]
        return super().cut({**packed, "local_scale": pack_local_scale(scales)}, rows, columns)

    def _stack_rows(self, name: str, pieces: Sequence[Packed]) -> np.ndarray:
        if name == "local_scale":
            return pack_local_scale(np.concatenate([*map(self._group_scales, pieces)]))
        return super()._stack_rows(name, pieces)

    def _group_scales(self, packed: Packed) -> np.ndarray:
        return unpack_local_scale(packed["local_scale"])[: len(packed["qweight"]) // self.qweight_rows]

    def _codes_and_scales(self, packed: Packed, groups: int) -> tuple[np.ndarray, np.ndarray]:
        codes = _codes(packed["qweight"], packed["code_scale"], packed["code_zp"]).astype(np.int32).astype(np.int16)
        return codes.reshape(groups, self.qweight_rows, -1), self._group_scales(packed)

    def _place_scales(self, codes: np.ndarray, group_scales: np.ndarray) -> Packed:
        return {"local_scale": pack_local_scale(group_scales)}

    def _code_kind(self, packed: Packed, expert: int) -> int:
        return code_kind(packed["code_scale"], packed["code_zp"], expert)


FORMAT = Wint2


def pack_local_scale(scales: np.ndarray) -> np.ndarray:
    """From the scales [groups, N]."""
    pairs = scales[0::2].astype(np.uint8) << 4
    pairs[: len(scales) // 2] |= scales[1::2].astype(np.uint8)
    return pairs


def unpack_local_scale(pairs: np.ndarray) -> np.ndarray:
    """The scales, with a spare last row if the groups are odd."""
    return np.stack([pairs >> 4, pairs & 15], axis=1).reshape(-1, pairs.shape[1])


def _codes(bytes: np.ndarray, code_scale: np.ndarray, code_zp: np.ndarray) -> np.ndarray:
    """As floats. Each step is rounded to float32."""
    codes = bytes * code_scale
    codes += code_zp
    codes += 0.5
    return np.floor(codes, out=codes)


def code_kind(code_scale: np.ndarray, code_zp: np.ndarray, expert: int) -> CodeKind:
    """The cheapest arithmetic that is exact for all of an expert's columns."""
    with np.errstate(all="ignore"):
        # Codes are monotonic in the byte, so bytes 0 and 255 bound them.
        ends = _codes(np.array([[0], [255]], np.uint8), code_scale, code_zp)
    largest = np.abs(ends).max(axis=0)
    if not (largest < 2**31).all():
        column = np.argmin(largest < 2**31)
        raise ValueError(
            f"code_scale[{expert}, {column}] is {code_scale[column]} and code_zp[{expert}, {column}] is "
            f"{code_zp[column]}, but they must give finite codes of magnitude below 2^31"
        )
    both = np.stack([code_scale, code_zp])
    if (both == np.floor(both)).all() and ends.min() >= 0 and ends.max() <= 65535:
        return CodeKind.INTEGER
    if largest.max() >= 2**20 or np.abs(code_scale).max() > 2**13 or ((both != 0) & (np.abs(both) < 2.0**-60)).any():
        return CodeKind.ANY
    unrounded = np.arange(256, dtype=np.float32)[:, None] * code_scale + code_zp
    return CodeKind.ANY if (unrounded == np.nextafter(np.float32(0.5), np.float32(0))).any() else CodeKind.FLOAT
