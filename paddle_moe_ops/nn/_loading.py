"""Loading a layer's state all or nothing.

Paddle first collects a model's tensors and then sets them one by one. So a layer checks what it is given while it is
collected, and hands Paddle a stand-in for each tensor. No layer has changed before every layer has agreed.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops.formats import FORMATS, QuantizedWeight

Array: TypeAlias = paddle.Tensor | np.ndarray


class StandIn(NamedTuple):
    """As much of a tensor as Paddle's loaders use."""

    name: str
    shape: list[int]
    write: Callable[[], None]

    def set_value(self, _: Any) -> None:
        self.write()


def stored_dtype(value: Array) -> str:
    name = host.numpy_type(value.dtype).name
    return "bfloat16" if name == "uint16" else name  # as Paddle's files hold it


def require_fit(key: str, value: Array, shape: list[int], dtype: str, may_widen: bool = False, hint: str = "") -> None:
    if list(value.shape) != shape:
        raise ValueError(f"{key} in the state_dict has shape {list(value.shape)} but must have shape {shape}")
    found = stored_dtype(value)
    if found != dtype and not (may_widen and dtype == "float32" and found in ("float16", "bfloat16")):
        raise TypeError(f"{key} in the state_dict is {found} but must be {dtype}, like the layer's{hint}")


def fill(tensor: paddle.Tensor, value: Array) -> None:
    """In place, and on the tensor's own device."""
    if not (isinstance(value, paddle.Tensor) and value.dtype == tensor.dtype):
        array = host.as_array(value).view(host.numpy_type(stored_dtype(value)))
        value = host.as_tensor(array.astype(host.numpy_type(tensor.dtype), copy=False), paddle.CPUPlace())
    if not tensor._is_initialized():  # built under LazyGuard
        tensor.set_value(host.as_tensor(host.as_array(value), host.place_of()))
    elif value is not tensor:
        with paddle.no_grad():
            tensor.copy_(host.moved(host.contiguous(value), tensor.place).detach(), True)


def require_same_dtypes(tensors: Mapping[str, paddle.Tensor], state: Mapping[str, Any]) -> None:
    """Paddle finds a wrong dtype only on reaching it, when earlier layers have already changed."""
    for key, tensor in tensors.items():
        value = state.get(key)
        if isinstance(value, Array) and list(value.shape) == tensor.shape:
            require_fit(key, value, tensor.shape, stored_dtype(tensor))


def stored_weight(key: str, data: Array, shape: Sequence[int]) -> QuantizedWeight:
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
