"""Moves one expert between its public arrays and the bytes that kernels/common/quantized_layout.h specifies."""

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from paddle_moe_ops.quant.formats import (
    FLOAT_TYPES,
    GROUP_ROWS,
    K_ORDERS,
    EightBitFormat,
    Format,
    pack_local_scale,
    unpack_local_scale,
)
from paddle_moe_ops.reference import wintx

LAYOUT_VERSION = 1
STRIP_COLUMNS = 32
BUNDLE_RECORDS = 4
HEADER_BYTES = 128
_QUAD = np.dtype("V16")  # one word of four columns


class CodeKind(IntEnum):
    INTEGER = 0
    FLOAT = 1
    ANY = 2


class Header(NamedTuple):
    layout: int
    format: int
    rows: int
    columns: int
    permuted: int
    code_kind: int
    super_scale_type: int
    group_size: int = 0

    @property
    def k_order(self) -> str:
        return K_ORDERS[self.permuted]


def require_finite(array: np.ndarray, name: str, expert: int) -> None:
    if not np.isfinite(array).all():
        index = np.argwhere(~np.isfinite(array))[0].tolist()
        raise ValueError(f"{name}{[expert, *index]} is {array[tuple(index)]} but must be finite")


def code_kind(code_scale: np.ndarray, code_zp: np.ndarray, expert: int) -> CodeKind:
    """The cheapest arithmetic that is exact for all of an expert's columns."""
    with np.errstate(all="ignore"):
        # Codes are monotonic in the byte, so bytes 0 and 255 bound them.
        ends = np.floor(np.array([[0], [255]], np.float32) * code_scale + code_zp + np.float32(0.5))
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


class Layout:
    """Where each part of a [K, N] matrix lies. `stored` is always one expert's bytes.

    This class reads and writes the wint2 family; scaled_layouts.py has the others.
    """

    def __init__(self, format: Format, rows: int, columns: int, scale_bytes: int = 0) -> None:
        """`scale_bytes` is the size of a scale that wint4 or wint8 has for each group, or 0."""
        self.format, self.rows, self.columns = format, rows, columns
        self.id = format.id + scale_bytes // 2
        self.strips, self.groups = -(-columns // STRIP_COLUMNS), rows // GROUP_ROWS
        self.width = self.strips * STRIP_COLUMNS
        self.unit = np.dtype(format.qweight_type)
        self.words_per_group, self.spare_bytes = divmod(format.qweight_rows * self.unit.itemsize, 4)
        self.tail_bytes = (
            STRIP_COLUMNS // 2 if format.has_code_map else STRIP_COLUMNS * (self.spare_bytes + scale_bytes)
        )
        self.bundles = -(-(self.strips * self.groups + -self.groups % BUNDLE_RECORDS) // BUNDLE_RECORDS)
        records = self.strips * self.groups if isinstance(format, EightBitFormat) else self.bundles * BUNDLE_RECORDS
        self.tails_offset = HEADER_BYTES + records * self.words_per_group * STRIP_COLUMNS * 4
        self.columns_offset = self.tails_offset + -(-records * self.tail_bytes // 128) * 128
        self.expert_bytes = self.columns_offset + len(format.column_names) * self.width * 4

    def read_header(self, stored: np.ndarray) -> Header:
        header = Header(*stored[: 4 * len(Header._fields)].view(np.int32).tolist())
        expected = (LAYOUT_VERSION, self.id, self.rows, self.columns)
        known = header.permuted in (0, 1) and 0 <= header.super_scale_type < len(FLOAT_TYPES)
        known = known and header.code_kind in list(CodeKind)
        if header[:4] != expected or not known or header.group_size not in (0, *self.format.group_sizes):
            raise ValueError(
                f"data starts with {header} but must hold layout {LAYOUT_VERSION} of a {self.format.name} "
                f"(format {self.id}) weight of {self.rows} rows and {self.columns} columns"
            )
        return header

    def write(self, stored: np.ndarray, packed: Mapping[str, np.ndarray], k_order: str, expert: int) -> None:
        """Fill `stored`, which must be zeros, from `packed`: one expert's arrays, without the E axis."""
        super_scale = packed["super_scale"]
        require_finite(super_scale, "super_scale", expert)
        kind = code_kind(packed["code_scale"], packed["code_zp"], expert) if self.format.has_code_map else 0
        self._write_header(stored, K_ORDERS.index(k_order), kind, FLOAT_TYPES.index(super_scale.dtype))
        for name, values in self._column_arrays(stored).items():
            values[:] = packed[name]

        units = packed["qweight"].reshape(self.groups, -1, self.columns)
        words = np.zeros(self.tails_offset - HEADER_BYTES, np.uint8)
        for strips, rows in self._qweight_parts(words, stored):
            self._scatter(strips, units[:, rows])
        self._bundled(stored)[:] = words.view(_QUAD).reshape(self.bundles, BUNDLE_RECORDS, -1)
        if self.format.has_code_map:
            scales = np.zeros((self.groups, self.width), np.uint8)
            scales[:, : self.columns] = unpack_local_scale(packed["local_scale"])[: self.groups]
            nibbles = scales[:, 0::2] | scales[:, 1::2] << 4
            self._tails(stored)[:] = nibbles.reshape(self.groups, self.strips, -1).swapaxes(0, 1)

    def read(self, stored: np.ndarray) -> dict[str, np.ndarray]:
        """One expert's public arrays, without the E axis."""
        super_scale_type = FLOAT_TYPES[self.read_header(stored).super_scale_type]
        words = self._bundled(stored).ravel().view(np.uint8)
        units = np.concatenate([self._gather(strips) for strips, _ in self._qweight_parts(words, stored)], axis=1)
        packed = {"qweight": units.reshape(-1, self.columns)}
        if self.format.has_code_map:
            nibbles = self._tails(stored).swapaxes(0, 1).reshape(self.groups, -1)
            scales = np.stack([nibbles & 15, nibbles >> 4], axis=-1).reshape(self.groups, self.width)
            packed["local_scale"] = pack_local_scale(scales[:, : self.columns])
        packed |= self._column_arrays(stored)
        return packed | {"super_scale": packed["super_scale"].astype(super_scale_type)}

    def decode(self, stored: np.ndarray) -> np.ndarray:
        """One expert's float32 [K, N] values."""
        return wintx.decode(self.format.name, k_order=self.read_header(stored).k_order, **self.read(stored))

    def _write_header(self, stored: np.ndarray, *options: int) -> None:
        header = Header(LAYOUT_VERSION, self.id, self.rows, self.columns, *options)
        stored[: 4 * len(header)].view(np.int32)[:] = header

    def _column_arrays(self, stored: np.ndarray) -> dict[str, np.ndarray]:
        arrays = stored[self.columns_offset :].view(np.float32).reshape(-1, self.width)[:, : self.columns]
        return dict(zip(self.format.column_names, arrays, strict=True))

    def _tails(self, stored: np.ndarray) -> np.ndarray:
        size = self.strips * self.groups * self.tail_bytes
        return stored[self.tails_offset :][:size].reshape(self.strips, self.groups, self.tail_bytes)

    def _bundled(self, stored: np.ndarray) -> np.ndarray:
        """The words as a view [bundles, records a bundle, quads a record]."""
        quads = stored[HEADER_BYTES : self.tails_offset].view(_QUAD)
        return quads.reshape(self.bundles, -1, BUNDLE_RECORDS).swapaxes(1, 2)

    def _qweight_parts(self, words: np.ndarray, stored: np.ndarray) -> list[tuple[np.ndarray, slice]]:
        """Views [strips, groups, words, 32, units a word], each with the rows of a group's qweight that it holds.

        `words` holds the bytes of the words, record by record.
        """
        words = words[: self.groups * self.words_per_group * self.width * 4].view(self.unit)
        rows = self.words_per_group * 4 // self.unit.itemsize
        parts = [(words.reshape(self.strips, self.groups, self.words_per_group, STRIP_COLUMNS, -1), slice(rows))]
        if self.spare_bytes:
            tails = self._tails(stored).view(self.unit)
            parts.append((tails.reshape(self.strips, self.groups, 1, STRIP_COLUMNS, -1), slice(rows, None)))
        return parts

    # Interleaving along whole rows and then moving whole strips is several times as fast as one transposition.
    def _scatter(self, strips: np.ndarray, units: np.ndarray) -> None:
        _, groups, words, _, lanes = strips.shape
        rows = np.zeros((groups, words, self.width, lanes), self.unit)
        for lane in range(lanes):
            rows[:, :, : self.columns, lane] = units[:, lane::lanes]
        strips[:] = np.moveaxis(rows.reshape(groups, words, self.strips, STRIP_COLUMNS, lanes), 2, 0)

    def _gather(self, strips: np.ndarray) -> np.ndarray:
        _, groups, words, _, lanes = strips.shape
        rows = np.moveaxis(strips, 0, 2).reshape(groups, words, self.width, lanes)[:, :, : self.columns]
        return rows.swapaxes(2, 3).reshape(groups, words * lanes, self.columns)
