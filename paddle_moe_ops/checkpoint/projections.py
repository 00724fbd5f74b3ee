"""A layer's w1 or w2 as a checkpoint stores it: checked when found, and read whole or in part."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.matrices import Index, copy_floats, finite_array, float_type
from paddle_moe_ops.checkpoint.packing import Packing
from paddle_moe_ops.checkpoint.schemes import Matrices, Quantized
from paddle_moe_ops.checkpoint.shards import Shards
from paddle_moe_ops.checkpoint.tensor_file import Entry
from paddle_moe_ops.formats import Format, QuantizedWeight, assemble
from paddle_moe_ops.formats.arrays import Packed, side_by_side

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

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Selection":
        return cls(range(shape[0]), range(shape[1]), [range(shape[2])])


class Projection:
    """In floats or a published scheme. `parts[e]` lists the matrices that lie side by side in expert e."""

    def __init__(
        self, parts: Sequence[Sequence[tuple[Matrices, Index]]], shape: Sequence[int], interleaved: bool = False
    ) -> None:
        self._parts, self.shape, self._interleaved = parts, shape, interleaved
        self._matrices = [stored for part in parts for stored, _ in part]
        quantized = [stored for stored in self._matrices if isinstance(stored, Quantized)]
        self.entries = list(dict.fromkeys(entry for stored in self._matrices for entry in stored.entries))
        self.encoding = max(stored.encoding for stored in quantized or self._matrices[:1])
        self.quantized, self.reordered = bool(quantized), any(stored.groups for stored in quantized)
        self.expanded_by_default = all(stored.expanded_by_default for stored in quantized)

    @cached_property
    def packing(self) -> Packing:
        return Packing.of(self._matrices, len(self._parts[0]) > 1, self._interleaved)

    @property
    def packed_bytes(self) -> int:
        return self.packing.nbytes(self.shape)

    def row_order(self, expert: int) -> np.ndarray | None:
        """The input that each packed row takes, or None if they are in order."""
        if not self.reordered:
            return None
        (first, index), *others = self._quantized_parts(expert)
        order = first.order(index)
        for other, index in others:
            if (other.order(index) != order).any():
                raise (other.groups or other.entries[0]).fault(
                    f"has another order of its inputs (desc_act) than {first.entries[0].name}; such experts load only "
                    "with keep_quantized=False"
                )
        return order if (np.diff(order) < 0).any() else None

    def read_packed(
        self, selection: Selection, channel_order: Callable[[int], np.ndarray | None] = lambda expert: None
    ) -> QuantizedWeight:
        """On the current device. `channel_order` lists, for an expert, the columns of each half in the order wanted."""

        def packed(expert: int) -> Packed:
            columns = np.r_[0 : self.shape[2] : 2, 1 : self.shape[2] : 2] if self._interleaved else None
            if (channels := channel_order(expert)) is not None:
                columns = np.add.outer(np.arange(0, self.shape[2], len(channels)), channels).ravel()
            return self.packing.pack(self._quantized_parts(expert), self.row_order(expert), columns)

        return _assemble(self.packing.format, packed, self.shape, selection, "natural", self.entries[0])

    def read_floats(self, selection: Selection, dtype: str) -> paddle.Tensor:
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

    def _quantized_parts(self, expert: int) -> Sequence[tuple[Quantized, Index]]:
        return cast(Sequence[tuple[Quantized, Index]], self._parts[expert])


class PackedProjection:
    """In one of our formats, as the converter and FastDeploy write it. `stem` has "{e}" for the expert's number."""

    quantized, expanded_by_default = True, False

    def __init__(
        self, shards: Shards, stem: str, format: Format, shape: Sequence[int], smoothed: bool, zero_point: bool
    ) -> None:
        """If `smoothed`, it may have a smooth_scale. With `zero_point` it must have those, if its format can."""
        self._format, self.shape, self.encoding = format, shape, format.name
        allowed = format.accepted_shapes(*shape[1:])
        if zero_point and "zero_point" in format.optional_names:
            allowed["zero_point"] = allowed["scale"]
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
        self.packed_bytes = sum(entry.nbytes for entry in self.entries)
        names = [packed_name(stem, expert, "smooth_scale") for expert in range(shape[0])]
        smoothed = smoothed and format.quantizes_activations and any(name in shards for name in names)
        self.smooth_scales = [shards.entry(name, [shape[1]]) for name in names if smoothed]
        for entry in self.smooth_scales:
            float_type(entry)

    def read_packed(self, selection: Selection, k_order: str | None) -> QuantizedWeight:
        """On the current device."""

        def packed(expert: int) -> Packed:
            return {array: entry.array() for array, entry in self._experts[expert].items()}

        k_order = self._format.check_k_order(k_order)
        return _assemble(self._format, packed, self.shape, selection, k_order, self.entries[0])

    def read_floats(self, selection: Selection, dtype: str, k_order: str | None) -> paddle.Tensor:
        """On the CPU, with any smooth_scale multiplied in."""
        tensor, values = host.zeros(selection.shape, host.numpy_type(dtype))
        for target, expert in zip(values, selection.experts, strict=True):
            one = Selection.whole(self.shape)._replace(experts=[expert])
            matrix = self.read_packed(one, k_order).dequantize_expert(0)
            if self.smooth_scales:
                matrix = matrix * finite_array(self.smooth_scales[expert]).astype(np.float32)[:, None]
            rows = matrix[selection.rows.start : selection.rows.stop]
            copy_floats(target, side_by_side(rows, selection.columns), self._experts[expert]["qweight"])
        return tensor


def _assemble(
    format: Format,
    packed: Callable[[int], Packed],
    shape: Sequence[int],
    selection: Selection,
    k_order: str,
    first: Entry,
) -> QuantizedWeight:
    """`packed` gives a whole expert's arrays. Only one expert's are held at a time."""

    def selected(local: int) -> Packed:
        stack = {name: array[None] for name, array in packed(selection.experts[local]).items()}
        arrays = {name: array[0] for name, array in format.check_packed(stack)[1].items()}
        whole = selection.shape[1:] == list(shape[1:])
        return arrays if whole else format.cut(arrays, selection.rows, selection.columns)

    try:
        return assemble(format, selection.shape, k_order, paddle.get_device(), selected)
    except CheckpointError:
        raise
    except (TypeError, ValueError) as error:
        raise first.fault(f"and its siblings are unusable: {error}") from error


def packed_name(stem: str, expert: int, array: str) -> str:
    return f"{stem.format(e=expert)}.{_SUFFIXES.get(array, array)}"
