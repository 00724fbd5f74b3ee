"""A layer's w1 or w2 as a checkpoint stores it: checked when found, and read whole or in part."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.matrices import Index, Matrices, copy_floats
from paddle_moe_ops.checkpoint.shards import Shards
from paddle_moe_ops.formats import Format, QuantizedWeight

# FastDeploy's suffix for each of a format's arrays. Any other array keeps its own name.
_SUFFIXES = {
    "qweight": "quant_weight",
    "local_scale": "weight_scale",
    "scale": "weight_scale",
    "super_scale": "super_scales",
}
_COPY_COLUMNS = 64


class Selection(NamedTuple):
    """A part of an [E, K, N] weight. The runs of columns are put side by side."""

    experts: Sequence[int]
    rows: range
    columns: Sequence[range]

    @property
    def shape(self) -> list[int]:
        return [len(self.experts), len(self.rows), sum(map(len, self.columns))]


class FloatProjection:
    """`parts[e]` lists the matrices that lie side by side in expert e."""

    def __init__(self, parts: Sequence[Sequence[tuple[Matrices, Index]]], interleaved: bool) -> None:
        self._parts, self._interleaved = parts, interleaved
        self.encoding = parts[0][0][0].encoding
        self.entries = list(dict.fromkeys(entry for part in parts for stored, _ in part for entry in stored.entries))

    def read(self, selection: Selection, dtype: str) -> paddle.Tensor:
        """On the CPU."""
        tensor, values = host.zeros(selection.shape, host.numpy_type(dtype))
        for target, expert in zip(values, selection.experts, strict=True):
            parts = [stored.read(index) for stored, index in self._parts[expert]]
            parts = [parts[0][:, 0::2], parts[0][:, 1::2]] if self._interleaved else parts
            entries = [stored.entries[0] for stored, _ in self._parts[expert]] * (2 if self._interleaved else 1)
            width, filled = parts[0].shape[1], 0
            for run in selection.columns:
                first = run.start
                while first < run.stop:  # a few columns at a time, so that a transposition stays in the cache
                    part, offset = divmod(first, width)
                    count = min(_COPY_COLUMNS, run.stop - first, width - offset)
                    piece = parts[part][selection.rows.start : selection.rows.stop, offset : offset + count]
                    copy_floats(target[:, filled : filled + count], piece, entries[part])
                    first, filled = first + count, filled + count
        return tensor


class PackedProjection:
    """`stem` has "{e}" for the expert's number."""

    def __init__(self, shards: Shards, stem: str, format: Format, shape: Sequence[int]) -> None:
        self._format, self._shape, self.encoding = format, shape, format.name
        allowed = format.accepted_shapes(*shape[1:])
        self._experts = [
            {array: shards.entry(packed_name(stem, expert, array), *shapes) for array, shapes in allowed.items()}
            for expert in range(shape[0])
        ]
        self.entries = [entry for expert in self._experts for entry in expert.values()]
        for expert in self._experts:
            for array, entry in expert.items():
                try:
                    format.typed(array, np.empty(0, entry.dtype))
                except TypeError as error:
                    raise entry.fault(f"has the wrong type: {error}") from error

    def read(self, selection: Selection, k_order: str | None) -> QuantizedWeight:
        """On the current device."""
        experts = [self._read_expert(expert, selection) for expert in selection.experts]
        arrays = {array: np.stack([expert[array] for expert in experts]) for array in experts[0]}
        try:
            return QuantizedWeight.from_packed(self._format.name, k_order=k_order, **arrays)
        except (TypeError, ValueError) as error:
            first = self.entries[0]
            raise CheckpointError(first.file.path, f"{first.name} and its siblings are unusable: {error}") from error

    def _read_expert(self, expert: int, selection: Selection) -> dict[str, np.ndarray]:
        packed = {array: self._format.typed(array, entry.array()) for array, entry in self._experts[expert].items()}
        if selection.shape[1:] == list(self._shape[1:]):
            return packed
        return self._format.cut(packed, selection.rows, selection.columns)


def packed_name(stem: str, expert: int, array: str) -> str:
    return f"{stem.format(e=expert)}.{_SUFFIXES.get(array, array)}"
