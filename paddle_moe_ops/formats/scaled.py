"""What wint4, wint8, w8a8 and fp8 share: a weight is its level times `scale`, which is [E, N] or [E, groups, N]."""

import math
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from paddle_moe_ops.formats.arrays import Packed
from paddle_moe_ops.formats.base import Shapes
from paddle_moe_ops.formats.rounded import RoundedFormat, reduce_groups, regrouped
from paddle_moe_ops.formats.table import GROUP_ROWS, StoredFormat


class ScaledFormat(RoundedFormat):
    largest_level: int
    scale_type: str | None = None  # what the encoder rounds scales to before it divides by them; None for w's dtype
    column_names = ("scale",)

    def __init__(self, forms: Sequence[StoredFormat]) -> None:
        super().__init__(forms)
        self.group_sizes = tuple(size or None for size in sorted({size for form in forms for size in form.group_sizes}))

    @abstractmethod
    def qweight_shapes(self, rows: int, columns: int) -> list[tuple[int, int]]:
        """Those that one expert's qweight may have; the first is the one that we give."""

    def fit_scales(self, matrix: np.ndarray, group_size: int | None) -> Packed:
        largest = reduce_groups(np.maximum, np.abs(matrix.astype(np.float32)), group_size or len(matrix))
        scale = (largest / np.float32(self.largest_level)).astype(self.scale_type or matrix.dtype)
        return {"scale": scale if group_size else scale[0]}

    def steps(self, packed: Packed, rows: int, columns: int) -> np.ndarray:
        return regrouped(packed["scale"], rows, GROUP_ROWS // 2).astype(np.float32)

    def pack_levels(self, levels: np.ndarray) -> np.ndarray:
        return levels

    def packed_shapes(self, shape: Sequence[int], group_size: int | None = None) -> Shapes:
        experts, rows, columns = shape
        return {
            "qweight": (experts, *self.qweight_shapes(rows, columns)[0]),
            "scale": (experts, -(-rows // group_size), columns) if group_size else (experts, columns),
        }

    def accepted_shapes(self, rows: int, columns: int) -> dict[str, list[tuple[int, ...]]]:
        scales = [self.packed_shapes((1, rows, columns), size)["scale"][1:] for size in self.group_sizes]
        return {"qweight": [*self.qweight_shapes(rows, columns)], "scale": scales}

    def weight_shape(self, arrays: Packed) -> tuple[tuple[int, int, int], Packed]:
        qweight, scale = arrays["qweight"], arrays["scale"]
        if scale.ndim not in (2, 3) or not scale.size:
            raise ValueError(
                f"scale has shape {list(scale.shape)} but must be [E, N] or [E, groups, N], none of them 0"
            )
        experts, columns = len(scale), scale.shape[-1]
        rows = qweight.size // (experts * math.prod(self.qweight_shapes(GROUP_ROWS, columns)[0])) * GROUP_ROWS
        allowed = [(experts, *shape) for shape in self.qweight_shapes(rows, columns)]
        if not rows or qweight.shape not in allowed:
            sizes = ", ".join("K" if size < 0 else str(size) for size in self.qweight_shapes(-1, columns)[0])
            raise ValueError(
                f"qweight has shape {list(qweight.shape)} but must be [{experts}, {sizes}] for {self.name}, with K a "
                f"multiple of {GROUP_ROWS}, as scale has shape {list(scale.shape)}"
            )
        shapes = [self.packed_shapes((experts, rows, columns), size)["scale"] for size in self.group_sizes]
        if scale.shape not in shapes and scale.shape != (experts, 1, columns):
            raise ValueError(
                f"scale has shape {list(scale.shape)} but must be {' or '.join(str(list(s)) for s in shapes)}, "
                f"as qweight holds a {self.name} weight of shape {[experts, rows, columns]}"
            )
        found = {"qweight": qweight.reshape(allowed[0])}
        for name in (name for name in arrays if name != "qweight"):
            if arrays[name].shape != scale.shape:
                raise ValueError(f"{name} has shape {list(arrays[name].shape)} but must be scale's {list(scale.shape)}")
            found[name] = arrays[name] if scale.shape in shapes else arrays[name][:, 0]
        return (experts, rows, columns), found
