"""Carries data between tensors and NumPy. It needs none of Paddle's operators, and copies only across devices."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import paddle

from paddle_moe_ops._paddle.dtypes import numpy_type, stored_type

Array: TypeAlias = paddle.Tensor | np.ndarray
Place = Any  # Paddle's place types share no public base


class _Memory:
    """Shows NumPy a CPU tensor's bytes, and keeps the tensor alive meanwhile."""

    def __init__(self, tensor: paddle.Tensor, size: int) -> None:
        self.tensor = tensor
        self.__array_interface__ = {"data": (tensor.data_ptr(), False), "shape": (size,), "typestr": "u1", "version": 3}


def require_array(value: object, name: str) -> None:
    if not isinstance(value, Array):
        raise TypeError(f"{name} is a {type(value).__name__} but must be a Tensor or a NumPy array")


def as_array(value: Array) -> np.ndarray:
    """The result shares a contiguous CPU tensor's memory."""
    if isinstance(value, np.ndarray):
        return value
    dtype, shape = numpy_type(value.dtype), list(value.shape)
    if 0 in shape:
        return np.empty(shape, dtype)
    tensor = contiguous(value)
    tensor = tensor if tensor.place.is_cpu_place() else tensor.cpu()
    return np.asarray(_Memory(tensor, dtype.itemsize * int(np.prod(shape)))).view(dtype).reshape(shape)


def expert_array(value: Array, expert: int) -> np.ndarray:
    """value[expert], without bringing the other experts off a GPU."""
    if isinstance(value, np.ndarray):
        return value[expert]
    return as_array(rows(value, expert, expert + 1))[0] if value.is_contiguous() else as_array(value[expert])


def as_tensor(array: np.ndarray, place: Place) -> paddle.Tensor:
    """Where Paddle has no 8-bit floats, the result holds their bits as uint8."""
    if array.dtype == ml_dtypes.float8_e4m3fn:
        tensor = as_tensor(array.view(np.uint8), place)
        return tensor.view("float8_e4m3fn") if hasattr(paddle, "float8_e4m3fn") else tensor
    bits = array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array
    return paddle.to_tensor(np.ascontiguousarray(bits), place=place)


def zeros(shape: Sequence[int], dtype: np.dtype) -> tuple[paddle.Tensor, np.ndarray]:
    """A CPU tensor, and the array through which to fill it."""
    tensor = as_tensor(np.zeros(shape, dtype), paddle.CPUPlace())  # NumPy's zeros take no memory until written
    return tensor, as_array(tensor).view(dtype)


def place_of(*values: object) -> Place:
    """That of the first tensor, or the current device if there is none."""
    tensors = (value for value in values if isinstance(value, paddle.Tensor))
    return next((tensor.place for tensor in tensors), paddle.get_device())


def is_gpu(place: Place) -> bool:
    return "gpu:" in str(place)  # not "gpu_pinned"


def moved(tensor: paddle.Tensor, place: Place) -> paddle.Tensor:
    target = paddle.to_tensor(np.zeros(1, np.uint8), place=place).place  # Paddle reads names such as "gpu:1"
    return tensor if str(target) == str(tensor.place) else tensor._copy_to(target, True)


def contiguous(tensor: paddle.Tensor) -> paddle.Tensor:
    # contiguous() changes its own tensor in some versions of Paddle.
    return tensor if tensor.is_contiguous() else tensor.detach().contiguous()


def rows(tensor: paddle.Tensor, start: int, stop: int) -> paddle.Tensor:
    """A view of part of a contiguous tensor's first axis, in any dtype and with no gradient."""
    # Tensor._slice would copy it to the current device.
    return paddle.base.core.eager.Tensor(tensor.get_tensor()._slice(start, stop), tensor.place)


def fill(tensor: paddle.Tensor, value: Array) -> None:
    """In place, and on the tensor's own device."""
    if not (isinstance(value, paddle.Tensor) and value.dtype == tensor.dtype):
        array = as_array(value).view(stored_type(value.dtype))
        value = as_tensor(array.astype(numpy_type(tensor.dtype), copy=False), paddle.CPUPlace())
    if not tensor._is_initialized():  # built under LazyGuard
        tensor.set_value(as_tensor(as_array(value), place_of()))
    elif value is not tensor:
        with paddle.no_grad():
            tensor.copy_(moved(contiguous(value), tensor.place).detach(), True)


def share_memory(tensor: paddle.Tensor, value: paddle.Tensor) -> None:
    """Make a tensor take over another's memory, shape and device. A parameter keeps its identity."""
    if not tensor.stop_gradient:
        tensor.clear_gradient(False)
    tensor.get_tensor()._share_data_with(contiguous(value).get_tensor())
