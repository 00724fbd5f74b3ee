"""Checks of what only Python can see. The ops check shapes, dtypes and places, for exported graphs too."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from paddle_moe_ops._paddle.dtypes import FLOATS, numpy_type
from paddle_moe_ops._paddle.tracing import TENSOR_TYPES

_INT32_MAX = 2**31 - 1


def require_tensors(**arguments: Any) -> None:
    for name, value in arguments.items():
        if not isinstance(value, TENSOR_TYPES):
            raise TypeError(f"{name} is a {type(value).__name__} but must be a paddle.Tensor")


def integer(name: str, value: Any, lowest: int = 1, highest: int = _INT32_MAX) -> int:
    """The value as a Python int in [lowest, highest]."""
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} is {value!r} but must be an integer")
        value = operator.index(value)
    if not lowest <= value <= highest:
        raise ValueError(f"{name} is {value} but must be from {lowest} to {highest}")
    return value


def finite(name: str, value: Any) -> float:
    """The value as a Python float that float32 can hold."""
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
        raise TypeError(f"{name} is {value!r} but must be a number")
    if math.isnan(value) or math.fabs(value) > 3.4e38:
        raise ValueError(f"{name} is {value} but must be finite in float32")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} is {value!r} but must be True or False")
    return bool(value)


def choice(name: str, value: Any, choices: Sequence[str]) -> int:
    """The value's place among the choices."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r} but must be one of {', '.join(choices)}")
    return choices.index(value)


def float_name(name: str, dtype: Any) -> str:
    """The name of a dtype that is given by name, or as a type of Paddle's or NumPy's."""
    try:
        found = numpy_type(dtype).name
    except TypeError:
        found = ""
    if found not in FLOATS:
        raise TypeError(f"{name} is {found or dtype!r} but must be float32, float16 or bfloat16")
    return found


def constant(tensor: paddle.Tensor) -> paddle.Tensor:
    """For an input that gets no gradient. Left attached, it would silently stop its producers' backward."""
    return tensor if tensor.stop_gradient else tensor.detach()


def optional_constant(name: str, tensor: paddle.Tensor | None, may_be_empty: bool = False) -> Any:
    """For an optional input that gets no gradient. The op would take an empty one for none."""
    if tensor is None:
        return None
    require_tensors(**{name: tensor})
    if 0 in tensor.shape and not may_be_empty:
        raise ValueError(f"{name} has shape {list(tensor.shape)} but must not be empty")
    return constant(tensor)
