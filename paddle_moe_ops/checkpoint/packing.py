"""Puts a scheme's codes into one of our formats, with no change to any value."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from paddle_moe_ops.checkpoint.matrices import Index
from paddle_moe_ops.checkpoint.schemes import Matrices, Quantized
from paddle_moe_ops.formats import FORMATS, GROUP_ROWS, Format
from paddle_moe_ops.formats.base import Shapes
from paddle_moe_ops.formats.layout import Layout
from paddle_moe_ops.formats.rounded import RoundedFormat
from paddle_moe_ops.formats.table import StoredFormat

INTEGERS = ("wint4", "wint8")  # the second holds the first's levels too
# For each format, how many inputs may share a scale, the most compact first. 0 stands for all.
_GROUP_SIZES = {"mxfp4": (32,), "nvfp4": (16,), "fp8_block": (128, 64)} | dict.fromkeys(INTEGERS, (0, 128, 64, 32))


class Unpackable(Exception):
    """None of our formats holds these matrices as they are. The message says why."""


class Packing(NamedTuple):
    """One form for all the matrices of a projection, which may differ in their widths and groups."""

    format: RoundedFormat
    group_size: int
    square: bool  # as many outputs share a scale too
    scale_type: np.dtype
    zero_points: bool

    @classmethod
    def of(cls, matrices: Sequence[Matrices], side_by_side: bool, interleaved: bool) -> "Packing":
        """The flags say how an expert's gate and up halves are stored: as two matrices, or alternating in one."""
        names = sorted({each.encoding for each in matrices})
        if len(names) > 1 and tuple(names) != INTEGERS:
            raise Unpackable(f"they mix {' and '.join(names)}")
        if (name := names[-1]) not in _GROUP_SIZES:
            raise Unpackable(f"no format holds {name}")
        quantized = [each for each in matrices if isinstance(each, Quantized)]
        codings, (outputs, inputs) = {each.coding for each in quantized}, quantized[0].shape
        if inputs % GROUP_ROWS:
            raise Unpackable(f"{name} needs a multiple of {GROUP_ROWS} inputs, and they have {inputs}")
        along_outputs, along_inputs = (math.gcd(*sides) for sides in zip(*(c.block for c in codings), strict=True))
        if not (sizes := [size for size in _GROUP_SIZES[name] if math.gcd(size, along_inputs) == size]):
            raise Unpackable(f"{name} has no scales for groups of {along_inputs} inputs")
        format, types = cast(RoundedFormat, FORMATS[name]), {coding.scale_type for coding in codings}
        scale_type = types.pop() if len(types) == 1 and name != "fp8_block" else np.dtype(np.float32)
        along_outputs = 1 if interleaved else math.gcd(along_outputs, outputs * side_by_side)
        squares = [size for size in sizes if name == "fp8_block" and not along_outputs % size]
        zero_points = any(coding.zero_points for coding in codings)
        return cls(format, (squares or sizes)[0], bool(squares), scale_type, zero_points)

    def pack(
        self, parts: Sequence[tuple[Quantized, Index]], rows: np.ndarray | None, columns: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        """One expert's public arrays. Its parts lie side by side; `rows` and `columns` then list theirs in order."""
        pieces = [self._by_output(*part) for part in parts]
        arrays = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
        if columns is not None:
            arrays = {name: array[columns] for name, array in arrays.items()}
        if self.square:
            arrays["scale"] = arrays["scale"][:: self.group_size]
        if self.format.name in INTEGERS:
            levels = arrays.pop("qweight")
            arrays = {name: array.T if self.group_size else array[:, 0] for name, array in arrays.items()}
            arrays["qweight"] = self.format.pack_levels((levels if rows is None else levels.take(rows, axis=1)).T)
        return arrays

    def nbytes(self, shape: Sequence[int]) -> int:
        """Of an [E, K, N] weight, once it is packed."""
        experts, inputs, outputs = shape
        shapes = self.format.packed_shapes(shape, self.group_size)
        if self.format.name == "fp8_block":
            shapes["scale"] = (
                experts,
                -(-outputs // self.group_size) if self.square else outputs,
                -(-inputs // self.group_size),
            )
        if self.zero_points:
            shapes["zero_point"] = shapes["scale"]
        return experts * Layout(stored_form(self.format, shapes, self.scale_type), inputs, outputs).expert_bytes

    def _by_output(self, matrices: Quantized, index: Index) -> dict[str, np.ndarray]:
        """The arrays of one matrix, each with a row for every output."""
        codes, block, (outputs, inputs) = matrices.codes(index), matrices.coding.block, matrices.shape
        rows = np.arange(outputs) // (block.outputs or outputs)
        groups = np.arange(0, inputs, self.group_size or inputs) // (block.inputs or inputs)
        arrays = {"qweight": codes.values, "scale": codes.scale.astype(self.scale_type)[rows].take(groups, axis=1)}
        if self.zero_points:
            zero_point = np.zeros(codes.scale.shape, np.int8) if codes.zero_point is None else codes.zero_point
            arrays["zero_point"] = zero_point[rows].take(groups, axis=1)
        if self.format.name == "nvfp4":
            arrays["global_scale"] = np.full(outputs, codes.global_scale, np.float32)
        return arrays


def stored_form(format: Format, shapes: Shapes, scale_type: np.dtype) -> StoredFormat:
    """The row of the table that would hold all the experts' arrays of these shapes."""
    return format.form_for({name: np.broadcast_to(np.zeros((), scale_type), shapes[name][1:]) for name in shapes})
