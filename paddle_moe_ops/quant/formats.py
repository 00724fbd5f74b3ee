"""The public formats: the arrays that each one is made of, and their types and shapes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

GROUP_ROWS = 64
K_ORDERS = ("natural", "permuted")
# In the order of DType in kernels/common/dtype.h.
FLOAT_TYPES = (np.dtype(np.float32), np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))


@dataclass(frozen=True)
class Format:
    name: str
    id: int  # Format in kernels/common/quantized_layout.h
    qweight_type: str
    qweight_rows: int  # for each group
    has_code_map: bool = False  # bytes become codes through code_scale and code_zp, and L is in local_scale

    @property
    def column_names(self) -> tuple[str, ...]:
        """The [E, N] arrays, in their stored order."""
        return ("super_scale", "code_scale", "code_zp") if self.has_code_map else ("super_scale",)

    def packed_shapes(self, shape: Sequence[int]) -> dict[str, tuple[int, ...]]:
        experts, rows, columns = shape
        groups = rows // GROUP_ROWS
        shapes: dict[str, tuple[int, ...]] = {"qweight": (experts, groups * self.qweight_rows, columns)}
        if self.has_code_map:
            shapes["local_scale"] = (experts, (groups + 1) // 2, columns)
        return shapes | dict.fromkeys(self.column_names, (experts, columns))

    def check_shape(self, shape: Sequence[int], name: str) -> None:
        if len(shape) != 3 or min(shape) < 1:
            raise ValueError(f"{name} has shape {list(shape)} but must be [E, K, N], none of them 0")
        if shape[1] % GROUP_ROWS:
            raise ValueError(f"{name} has shape {list(shape)} but {self.name} needs K to be a multiple of {GROUP_ROWS}")

    def check_k_order(self, k_order: str | None) -> str:
        if k_order is None and self.has_code_map:
            raise ValueError(
                f"{self.name} needs k_order='natural' or k_order='permuted': the arrays do not show which they "
                "were made with, and the wrong one gives wrong weights"
            )
        allowed = K_ORDERS if self.has_code_map else K_ORDERS[:1]
        if k_order is not None and k_order not in allowed:
            raise ValueError(f"k_order is {k_order!r} but must be {' or '.join(map(repr, allowed))} for {self.name}")
        return k_order or "natural"

    def check_packed(self, arrays: Mapping[str, np.ndarray]) -> tuple[tuple[int, int, int], dict[str, np.ndarray]]:
        """Return the weight's [E, K, N], and the arrays viewed as their documented types."""
        names = list(self.packed_shapes((0, 0, 0)))
        if set(arrays) != set(names):
            raise TypeError(f"{self.name} is made of {', '.join(names)}, but got {', '.join(arrays) or 'no tensor'}")
        found = arrays["qweight"].shape
        if len(found) != 3 or min(found) < 1 or found[1] % self.qweight_rows:
            wanted = f"[E, {self.qweight_rows} * K/{GROUP_ROWS}, N]"
            raise ValueError(f"qweight has shape {list(found)} but must be {wanted} for {self.name}, none of them 0")
        shape = (found[0], found[1] // self.qweight_rows * GROUP_ROWS, found[2])
        for name, expected in self.packed_shapes(shape).items():
            if arrays[name].shape != expected:
                raise ValueError(
                    f"{name} has shape {list(arrays[name].shape)} but must be {list(expected)}, "
                    f"as qweight holds a {self.name} weight of shape {list(shape)}"
                )
        return shape, {name: self._typed(name, arrays[name]) for name in names}

    def _typed(self, name: str, array: np.ndarray) -> np.ndarray:
        if name == "super_scale":
            return as_floats(array, name)
        wanted = np.dtype({"qweight": self.qweight_type, "local_scale": "uint8"}.get(name, "float32"))
        # Checkpoints differ in the sign that they give to packed bits.
        allowed = [wanted] if wanted.kind == "f" else [np.dtype(f"{kind}{wanted.itemsize}") for kind in "ui"]
        if array.dtype not in allowed:
            raise TypeError(f"{name} is {array.dtype} but must be {' or '.join(map(str, allowed))} for {self.name}")
        return array.view(wanted)


FORMATS = {
    format.name: format
    for format in (
        Format("wint2", 1, "uint8", 16, has_code_map=True),
        Format("wint2.5", 2, "int16", 10),
        Format("wint2.75", 3, "int8", 22),
    )
}


def find_format(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format is {name!r} but must be one of {', '.join(FORMATS)}")
    return FORMATS[name]


def pack_local_scale(scales: np.ndarray) -> np.ndarray:
    """wint2's local_scale, from L of shape [groups, N]."""
    pairs = scales[0::2].astype(np.uint8) << 4
    pairs[: len(scales) // 2] |= scales[1::2].astype(np.uint8)
    return pairs


def as_floats(array: np.ndarray, name: str) -> np.ndarray:
    """uint16 is taken as bfloat16, which is how Paddle hands that type to NumPy."""
    array = array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array
    if array.dtype not in FLOAT_TYPES:
        raise TypeError(f"{name} is {array.dtype} but must be float32, float16 or bfloat16")
    return array
