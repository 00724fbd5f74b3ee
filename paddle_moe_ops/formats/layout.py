"""Where the parts of one expert lie in its stored bytes, as kernels/formats/layout.h specifies."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from paddle_moe_ops.formats.arrays import FLOAT_TYPES
from paddle_moe_ops.formats.table import GROUP_ROWS, LAYOUT_VERSION, STRIP_COLUMNS, StoredFormat

BUNDLE_RECORDS = 4
HEADER_BYTES = 128
# For each k_order, the row that each position of a group holds. The header has its place in this list.
ROW_AT = {
    "natural": np.arange(GROUP_ROWS),
    "permuted": np.arange(GROUP_ROWS).reshape(8, 4, 2).swapaxes(0, 1).ravel(),
}
K_ORDERS = tuple(ROW_AT)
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
    group_size: int
    zero_points: int = 0

    @property
    def k_order(self) -> str:
        return K_ORDERS[self.permuted]

    @property
    def scale_type(self) -> np.dtype:
        return FLOAT_TYPES[self.super_scale_type]


class Layout:
    """That of a [K, N] matrix, from its row of the table alone. `stored` is always one expert's bytes."""

    def __init__(self, form: StoredFormat, rows: int, columns: int) -> None:
        self.form, self.rows, self.columns = form, rows, columns
        self.strips, self.groups = -(-columns // STRIP_COLUMNS), rows // GROUP_ROWS
        self.width = self.strips * STRIP_COLUMNS
        self.records = self.strips * self.groups
        if not form.operand:  # 8-bit operands lie column by column, not in bundles
            self.records = _round_up(self.records + -self.groups % BUNDLE_RECORDS, BUNDLE_RECORDS)
        self.tails_offset = HEADER_BYTES + self.records * form.words * STRIP_COLUMNS * 4
        self.columns_offset = self.tails_offset + _round_up(self.records * form.tail_bytes, 128)
        self.expert_bytes = self.columns_offset + form.column_floats * self.width * 4
        self.op_attribute = (form.id, LAYOUT_VERSION, rows, columns)

    def read_header(self, stored: np.ndarray) -> Header:
        header = Header(*stored[: 4 * len(Header._fields)].view(np.int32).tolist())
        expected = (LAYOUT_VERSION, self.form.id, self.rows, self.columns)
        known = 0 <= header.permuted < len(K_ORDERS) and 0 <= header.super_scale_type < len(FLOAT_TYPES)
        known = known and header.code_kind in list(CodeKind)
        known = known and header.zero_points in (0, self.form.zero_point_bits > 0)
        if header[:4] != expected or not known or header.group_size not in self.form.group_sizes:
            raise ValueError(
                f"data starts with {header} but must hold layout {LAYOUT_VERSION} of a {self.form.name} "
                f"(format {self.form.id}) weight of {self.rows} rows and {self.columns} columns"
            )
        return header

    def write_header(
        self,
        stored: np.ndarray,
        scale_type: np.dtype,
        k_order: str = "natural",
        code_kind: int = 0,
        group_size: int = 0,
        zero_points: bool = False,
    ) -> None:
        options = K_ORDERS.index(k_order), code_kind, FLOAT_TYPES.index(scale_type), group_size, zero_points
        header = Header(LAYOUT_VERSION, self.form.id, self.rows, self.columns, *options)
        stored[: 4 * len(header)].view(np.int32)[:] = header

    def read_words(self, stored: np.ndarray) -> np.ndarray:
        """uint32 [strips, groups, words, 32]."""
        return self._used(self._bundled(stored).ravel().view(np.uint32))

    def write_words(self, stored: np.ndarray, words: np.ndarray) -> None:
        bundled = self._bundled(stored)
        records = np.zeros(bundled.nbytes // 4, np.uint32)
        self._used(records)[:] = words
        bundled[:] = records.view(_QUAD).reshape(bundled.shape)

    def tails(self, stored: np.ndarray, dtype: np.dtype | type) -> np.ndarray:
        """A view [strips, groups, 1, elements of a tail]."""
        size = self.strips * self.groups * self.form.tail_bytes
        return stored[self.tails_offset :][:size].view(dtype).reshape(self.strips, self.groups, 1, -1)

    def read_planes(self, stored: np.ndarray) -> list[np.ndarray]:
        """The tails, as unsigned integers [groups, N] for each of the row's planes."""
        return [self.from_strips(plane) for plane in self._planes(stored)]

    def write_planes(self, stored: np.ndarray, planes: Sequence[np.ndarray]) -> None:
        """Each has elements of its plane's size, whatever their type."""
        for plane, values in zip(self._planes(stored), planes, strict=True):
            plane[:] = self.to_strips(values.view(plane.dtype))

    def read_columns(self, stored: np.ndarray) -> np.ndarray:
        """The words as uint8 [N, bytes]: each column's, in the order of its rows."""
        words = self.read_words(stored).transpose(0, 3, 1, 2).copy()
        return words.view(np.uint8).reshape(self.width, -1)[: self.columns]

    def write_columns(self, stored: np.ndarray, columns: np.ndarray) -> None:
        self.write_words(stored, self.to_strips(np.ascontiguousarray(columns).view(np.uint32).T))

    def column_floats(self, stored: np.ndarray) -> np.ndarray:
        """A view [floats a column, N]."""
        return stored[self.columns_offset :].view(np.float32).reshape(-1, self.width)[:, : self.columns]

    def to_strips(self, array: np.ndarray) -> np.ndarray:
        """[strips, groups, n, 32] from [groups * n, N]."""
        lacking = self.width - array.shape[1]
        padded = np.pad(array, ((0, 0), (0, lacking))) if lacking else array
        return padded.reshape(self.groups, -1, self.strips, STRIP_COLUMNS).transpose(2, 0, 1, 3)

    def from_strips(self, strips: np.ndarray) -> np.ndarray:
        return strips.transpose(1, 2, 0, 3).reshape(-1, self.width)[:, : self.columns]

    def _planes(self, stored: np.ndarray) -> list[np.ndarray]:
        ends = np.cumsum(self.form.planes) * STRIP_COLUMNS // 8
        parts = np.split(self.tails(stored, np.uint8), ends[:-1], axis=-1)
        return [part.view(f"uint{bits}") for part, bits in zip(parts, self.form.planes, strict=True)]

    def _bundled(self, stored: np.ndarray) -> np.ndarray:
        """The words as a view [bundles, records a bundle, quads a record]."""
        quads = stored[HEADER_BYTES : self.tails_offset].view(_QUAD)
        return quads.reshape(self.records // BUNDLE_RECORDS, -1, BUNDLE_RECORDS).swapaxes(1, 2)

    def _used(self, records: np.ndarray) -> np.ndarray:
        used = records[: self.groups * self.form.words * self.width]
        return used.reshape(self.strips, self.groups, self.form.words, STRIP_COLUMNS)


def _round_up(size: int, unit: int) -> int:
    return size + -size % unit
