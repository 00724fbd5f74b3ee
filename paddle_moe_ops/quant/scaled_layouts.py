"""The stored bytes of wint4, wint8, w8a8 and fp8, and the choice of a weight's layout."""

from collections.abc import Mapping

import numpy as np

from paddle_moe_ops.quant import paddle_order
from paddle_moe_ops.quant.formats import FLOAT_TYPES, GROUP_ROWS, EightBitFormat, Format, WeightOnlyFormat
from paddle_moe_ops.quant.layout import BUNDLE_RECORDS, HEADER_BYTES, STRIP_COLUMNS, Layout, require_finite
from paddle_moe_ops.reference import scaled

_NORMALISER_RANGE = (2.0**-100, 2.0**127)
_TRANSPOSED_AT_ONCE = 64  # rows, so that a transposition stays in the cache


class WeightOnlyLayout(Layout):
    format: WeightOnlyFormat

    def write(self, stored: np.ndarray, packed: Mapping[str, np.ndarray], k_order: str, expert: int) -> None:
        scale = packed["scale"]
        require_finite(scale, "scale", expert)
        group_size = 0 if scale.ndim == 1 else GROUP_ROWS if len(scale) == self.groups else 2 * GROUP_ROWS
        self._write_header(stored, 0, 0, FLOAT_TYPES.index(scale.dtype), group_size)
        self._column_arrays(stored)["scale"][:] = _normaliser(scale) if group_size else scale
        if group_size:
            scales = np.zeros((self.groups, self.width), scale.dtype)
            scales[:, : self.columns] = scale.repeat(group_size // GROUP_ROWS, axis=0)[: self.groups]
            self._tails(stored)[:] = scales.view(np.uint8).reshape(self.groups, self.strips, -1).swapaxes(0, 1)

        columns = np.zeros((self.width, self.groups * self.words_per_group), np.uint32)
        columns.view(np.uint8)[: self.columns] = paddle_order.column_rows(packed["qweight"], self.format.bits)[
            : self.columns
        ]
        words = np.zeros(self.tails_offset - HEADER_BYTES, np.uint8)
        self._by_column(words)[:] = columns.reshape(self.strips, STRIP_COLUMNS, -1)
        bundled = self._bundled(stored)
        bundled[:] = words.view(bundled.dtype).reshape(self.bundles, BUNDLE_RECORDS, -1)

    def read(self, stored: np.ndarray) -> dict[str, np.ndarray]:
        header = self.read_header(stored)
        scale_type = FLOAT_TYPES[header.super_scale_type]
        if header.group_size:
            scales = self._tails(stored).view(scale_type).swapaxes(0, 1).reshape(self.groups, self.width)
            scale = scales[:: header.group_size // GROUP_ROWS, : self.columns]
        else:
            scale = self._column_arrays(stored)["scale"].astype(scale_type)
        columns = np.ascontiguousarray(self._by_column(self._bundled(stored).ravel().view(np.uint8)))
        columns = columns.view(np.uint8).reshape(self.width, -1)[: self.columns]
        return {"qweight": paddle_order.paddle_qweight(columns, self.format.bits), "scale": scale}

    def decode(self, stored: np.ndarray) -> np.ndarray:
        return scaled.decode(self.format.name, **self.read(stored))

    def _by_column(self, words: np.ndarray) -> np.ndarray:
        """A view [strips, 32, words a column] of the bytes of the words, which lie record by record."""
        used = words.view(np.uint32)[: self.groups * self.words_per_group * self.width]
        return used.reshape(self.strips, -1, STRIP_COLUMNS).swapaxes(1, 2)


class EightBitLayout(Layout):
    def write(self, stored: np.ndarray, packed: Mapping[str, np.ndarray], k_order: str, expert: int) -> None:
        bits = packed["qweight"].view(np.uint8)
        if self.format.name == "fp8" and (bits & 0x7F).max() == 0x7F:
            require_finite(packed["qweight"], "qweight", expert)
        require_finite(packed["scale"], "scale", expert)
        self._write_header(stored, 0, 0, 0)
        self._column_arrays(stored)["scale"][:] = packed["scale"]
        _transpose(bits, self._bytes(stored))

    def read(self, stored: np.ndarray) -> dict[str, np.ndarray]:
        self.read_header(stored)
        bits = np.empty((self.rows, self.columns), np.uint8)
        _transpose(self._bytes(stored), bits)
        return {"qweight": bits.view(self.unit), **self._column_arrays(stored)}

    def decode(self, stored: np.ndarray) -> np.ndarray:
        return scaled.decode(self.format.name, **self.read(stored))

    def _bytes(self, stored: np.ndarray) -> np.ndarray:
        return stored[HEADER_BYTES : self.columns_offset].reshape(self.width, self.rows)[: self.columns]


def layouts_of(format: Format, rows: int, columns: int) -> list[Layout]:
    """All that a format has. No two take the same number of bytes."""
    if isinstance(format, WeightOnlyFormat):
        return [WeightOnlyLayout(format, rows, columns, scale_bytes) for scale_bytes in (0, 2, 4)]
    return [(EightBitLayout if isinstance(format, EightBitFormat) else Layout)(format, rows, columns)]


def layout_for(format: Format, rows: int, columns: int, packed: Mapping[str, np.ndarray]) -> Layout:
    """The one for an expert with these public arrays."""
    if isinstance(format, WeightOnlyFormat) and packed["scale"].ndim == 2:
        return WeightOnlyLayout(format, rows, columns, packed["scale"].itemsize)
    return layouts_of(format, rows, columns)[0]


def _normaliser(scales: np.ndarray) -> np.ndarray:
    fraction, exponent = np.frexp(np.abs(scales.astype(np.float32)).max(axis=0).clip(*_NORMALISER_RANGE))
    return np.ldexp(np.float32(1), exponent - (fraction == 0.5))


def _transpose(source: np.ndarray, target: np.ndarray) -> None:
    for first in range(0, len(source), _TRANSPOSED_AT_ONCE):
        target[:, first : first + _TRANSPOSED_AT_ONCE] = source[first : first + _TRANSPOSED_AT_ONCE].T
