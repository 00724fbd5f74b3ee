"""The w1 and w2 of a layer's routed experts, or of its shared one: which stay packed, and reading them."""

import math

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops.checkpoint.packing import INTEGERS, Unpackable
from paddle_moe_ops.checkpoint.projections import PackedProjection, Projection, Selection
from paddle_moe_ops.formats import QuantizedWeight


class StoredPair:
    """`keep_quantized` is as in `MoE.from_pretrained`."""

    def __init__(
        self, w1: Projection | PackedProjection, w2: Projection | PackedProjection, keep_quantized: bool | None
    ) -> None:
        self.projections = {"w1": w1, "w2": w2}
        self.formats: dict[str, str] = {}  # of those that stay packed
        self.obstacles: dict[str, str] = {}  # why others cannot
        for name, projection in self.projections.items():
            if projection.quantized and (
                not projection.expanded_by_default if keep_quantized is None else keep_quantized
            ):
                try:
                    self.formats[name] = self._format_of(name)
                except Unpackable as reason:
                    self.obstacles[name] = str(reason)

    def loaded_bytes(self, dtype: str) -> int:
        size = host.numpy_type(dtype).itemsize
        return sum(
            projection.packed_bytes if name in self.formats else size * math.prod(projection.shape)
            for name, projection in self.projections.items()
        )

    def read(
        self, name: str, selection: Selection, dtype: str, k_order: str | None = None
    ) -> paddle.Tensor | QuantizedWeight:
        """On the current device."""
        projection, w2 = self.projections[name], self.projections["w2"]
        if isinstance(projection, PackedProjection):
            if name in self.formats:
                return projection.read_packed(selection, k_order)
            floats = projection.read_floats(selection, dtype, k_order)
        elif name in self.formats:
            # With its channels in the order of w2's rows, w1 hands them over as w2 needs them.
            if name == "w1" and "w2" in self.formats and isinstance(w2, Projection):
                return projection.read_packed(selection, w2.row_order)
            return projection.read_packed(selection)
        else:
            floats = projection.read_floats(selection, dtype)
        return host.moved(floats, paddle.get_device())

    def row_order(self) -> np.ndarray | None:
        """That of w1, for all the experts, so that every rank finds one or none does."""
        w1 = self.projections["w1"]
        if "w1" not in self.formats or not isinstance(w1, Projection):
            return None
        orders, natural = [w1.row_order(expert) for expert in range(w1.shape[0])], np.arange(w1.shape[1])
        if all(order is None for order in orders):
            return None
        return np.array([natural if order is None else order for order in orders], np.int32)

    def _format_of(self, name: str) -> str:
        projection, w1 = self.projections[name], self.projections["w1"]
        if isinstance(projection, PackedProjection):
            return projection.encoding
        follows = isinstance(w1, Projection) and self.formats.get("w1") in INTEGERS
        if name == "w2" and projection.reordered and not follows:
            raise Unpackable("their inputs are out of order, which only a w1 of the same scheme can make up for")
        return projection.packing.format.name
