"""Dtypes, which Paddle spells differently in each mode and version."""

import functools
from typing import Any

import ml_dtypes
import numpy as np
import paddle

FLOATS = ("float32", "float16", "bfloat16")


def numpy_type(dtype: object) -> np.dtype:
    """For a name, or a type of Paddle's or NumPy's. TypeError for anything else."""
    return np.dtype(dtype if isinstance(dtype, type | np.dtype) else str(dtype).rpartition(".")[2].lower())


def stored_type(dtype: object) -> np.dtype:
    """The same, but uint16 is bfloat16: Paddle hands that type to NumPy and to files so."""
    found = numpy_type(dtype)
    return np.dtype(ml_dtypes.bfloat16) if found == np.uint16 else found


def dtype_name(value: paddle.Tensor | np.ndarray) -> str:
    """Such as "bfloat16"."""
    return _name_of(value.dtype)


@functools.lru_cache(typed=True)  # Paddle searches for the name each time, which takes as long as a small op
def _name_of(dtype: Any) -> str:
    return stored_type(dtype).name


def widened(tensor: paddle.Tensor) -> paddle.Tensor:
    """A 16-bit float tensor as float32; any other as it is."""
    if type(tensor) is paddle.Tensor and tensor.element_size() != 2:  # comparing a dtype takes microseconds
        return tensor
    return tensor.astype("float32") if dtype_name(tensor) in ("float16", "bfloat16") else tensor
