"""Moves arrays of every dtype between NumPy and Paddle without Paddle's own operators, and compares them."""

import ml_dtypes
import numpy as np
import paddle

HAS_GPU = paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count() > 0
FLOATS = ("float32", "float16", "bfloat16")


def rounded(values, dtype):
    """The values as an array of a dtype given by name, "bfloat16" included."""
    return np.asarray(values).astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def to_tensor(array, device=None, stop_gradient=True):
    """A tensor of the array's dtype, on Paddle's current device unless one is named. None stays None."""
    if array is None:
        return None
    array = np.array(array, order="C", copy=True)
    if array.dtype == ml_dtypes.bfloat16:
        array = array.view(np.uint16)  # which Paddle reads as bfloat16
    place = paddle.CUDAPlace(0) if (device or paddle.get_device()).startswith("gpu") else paddle.CPUPlace()
    return paddle.Tensor(array, place=place, stop_gradient=stop_gradient)


def to_numpy(tensor):
    array = tensor.numpy()
    return array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array


def relative_error(actual, expected):
    """The norm of the difference over the norm of what was expected; NaN if either holds one."""
    actual, expected = np.asarray(actual).astype(np.float64), np.asarray(expected).astype(np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-300)


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()
