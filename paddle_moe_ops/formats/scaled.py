"""What wint4, wint8, w8a8 and fp8 share: a weight is its level times `scale`, which is [E, N] or [E, groups, N]."""

import math
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from paddle_moe_ops.formats.arrays import Packed
from paddle_moe_ops.formats.base import Format, Shapes
from paddle_moe_ops.formats.table import GROUP_ROWS, StoredFormat


class ScaledFormat(Format):
    largest_level: int
    scale_type: str | None = None  # what the encoder rounds scales to before it divides by them; None for w's dtype
    encoder, shrinks = "rounding", False
    column_names = ("scale",)

    def __init__(self, forms: Sequence[StoredFormat]) -> None:
        super().__init__(forms)
        self.group_sizes = tuple(dict.fromkeys(size or None for form in forms for size in form.group_sizes))

    @abstractmethod
    def qweight_shapes(self, rows: int, columns: int) -> list[tuple[int, int]]:
        """Those that one expert's qweight may have; the first is the one that we give."""

    @abstractmethod
    def nearest_levels(self, ratios: np.ndarray) -> np.ndarray:
        """In qweight's type, for float32 weights over their scales."""

    def pack_levels(self, levels: np.ndarray) -> np.ndarray:
        """qweight, from [K, N]."""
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
        scale = scale if scale.shape in shapes else scale[:, 0]
        return (experts, rows, columns), {"qweight": qweight.reshape(allowed[0]), "scale": scale}
