"""Small tools for the formats' public arrays."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from paddle_moe_ops._paddle.dtypes import FLOATS, stored_type

Packed: TypeAlias = Mapping[str, np.ndarray]  # public arrays by name; one expert's have no E axis
# In the order of the kernels' DType.
FLOAT_TYPES = tuple(map(np.dtype, FLOATS))


def as_floats(array: np.ndarray, name: str) -> np.ndarray:
    """uint16 is taken as bfloat16, which is how Paddle hands that type to NumPy."""
    array = array.view(stored_type(array.dtype))
    if array.dtype not in FLOAT_TYPES:
        raise TypeError(f"{name} is {array.dtype} but must be float32, float16 or bfloat16")
    return array


def require_finite(array: np.ndarray, name: str, *outer_index: int) -> None:
    if not np.isfinite(array).all():
        index = np.argwhere(~np.isfinite(array))[0].tolist()
        raise ValueError(f"{name}{[*outer_index, *index]} is {array[tuple(index)]} but must be finite")


def side_by_side(array: np.ndarray, columns: Sequence[range]) -> np.ndarray:
    return np.hstack([array[..., run.start : run.stop] for run in columns])
