"""The names of dtypes."""

import functools
from typing import Any

import paddle

FLOATS = ("float32", "float16", "bfloat16")


def dtype_name(tensor: paddle.Tensor) -> str:
    """Such as "bfloat16", in every mode and version of Paddle."""
    return _name_of(tensor.dtype)


@functools.lru_cache(typed=True)  # Paddle searches for the name each time, which takes as long as a small op
def _name_of(dtype: Any) -> str:
    name = dtype.name.lower()
    return {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}.get(name, name)
