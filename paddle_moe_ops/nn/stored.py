"""Checks of the tensors that a layer is given, each against the shape and dtype that it needs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops._paddle.dtypes import FLOATS, dtype_name
from paddle_moe_ops.formats import FORMATS, QuantizedWeight


def require_fit(name: str, value: Any, shape: list[int], dtype: str, may_widen: bool = False, hint: str = "") -> None:
    if list(value.shape) != shape:
        raise ValueError(f"{name} has shape {list(value.shape)} but must have shape {shape}")
    if isinstance(value, QuantizedWeight):
        return value.check_headers(name)
    found = dtype_name(value)
    if found != dtype and not (may_widen and dtype == "float32" and found in FLOATS):
        raise TypeError(f"{name} is {found} but must be {dtype}, like the layer's{hint}")


def require_like(name: str, value: object, shape: list[int], dtype: str, quantizable: bool = True) -> None:
    """For an argument, which unlike a state_dict's value cannot be a NumPy array."""
    if not (isinstance(value, paddle.Tensor) or (quantizable and isinstance(value, QuantizedWeight))):
        kinds = "a paddle.Tensor or a QuantizedWeight" if quantizable else "a paddle.Tensor"
        raise TypeError(f"{name} is a {type(value).__name__} but must be {kinds}")
    require_fit(name, value, shape, dtype)


def stored_weight(key: str, data: host.Array, shape: Sequence[int]) -> QuantizedWeight:
    """The weight whose bytes a state_dict holds; the first expert's header names the format."""
    data = host.as_tensor(data, paddle.CPUPlace()) if isinstance(data, np.ndarray) else data
    for format in FORMATS:
        try:
            weight = QuantizedWeight(format, shape, data)
            _ = weight.k_order  # reads and checks that header
        except ValueError:
            continue
        weight.check_headers(f"{key} in the state_dict")
        return weight
    raise ValueError(
        f"{key} in the state_dict is uint8 of shape {list(data.shape)} but must be a quantised weight of shape "
        f"{shape}, in a format and layout that this version of paddle_moe_ops reads"
    )
