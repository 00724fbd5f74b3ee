"""Setting the slices that an index names to one value."""

import functools
import numbers
from typing import Any

import numpy as np
import paddle

from paddle_moe_ops._paddle.calls import absent, call, export_options
from paddle_moe_ops._paddle.dtypes import dtype_name, numpy_type
from paddle_moe_ops._paddle.py_layer import apply_guarded
from paddle_moe_ops._paddle.tracing import TENSOR_TYPES, eager_under_sot, traced_whole
from paddle_moe_ops.ops.arguments import constant, integer, require_tensors

_INTEGERS = ("uint8", "int8", "int16", "int32", "int64")
_DTYPES = ("bool", *_INTEGERS, "float16", "bfloat16", "float32", "float64", "complex64", "complex128")


class _WrongTypeError(TypeError, ValueError):
    """For an argument of the wrong type, Paddle's index_fill raises ValueError, and our other operators TypeError."""


def _bits(value: Any, dtype: str) -> list[int]:
    """The bytes of the value as one element, in two words. A float attribute would keep only 32 bits."""
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    if not issubclass(type(value), numbers.Complex):
        raise TypeError(f"value is {value!r} but must be a number or a 0-D tensor")
    if not issubclass(type(value), numbers.Real) and not dtype.startswith("complex"):
        raise TypeError(f"value is {value!r} but must be real, since x is {dtype}")
    if dtype in _INTEGERS:
        if not isinstance(value, int) and not np.isfinite(value):
            raise ValueError(f"value is {value} but must be finite, since x is {dtype}")
        value = np.uint64(int(value) % 2**64)  # so it wraps, like a cast in C
    elif dtype != "bool":
        value = complex(value) if dtype.startswith("complex") else float(value)
    return list(_words(value, repr(value), dtype))


@functools.lru_cache
def _words(value: Any, spelling: str, dtype: str) -> tuple[int, ...]:
    """The spelling is for the cache, to which 0.0 and -0.0 are equal."""
    with np.errstate(over="ignore"):
        element = np.asarray(value).astype(numpy_type(dtype))
    return tuple(np.frombuffer(element.tobytes().ljust(16, b"\0"), np.int64).tolist())


def _cast(value: paddle.Tensor, dtype: Any) -> paddle.Tensor:
    return value if value.dtype == dtype else value.astype(dtype)


def _arguments(x: paddle.Tensor, index: Any, axis: Any, value: Any) -> tuple[Any, ...]:
    """The inputs and attributes that follow x, the same for both ops."""
    try:
        return _checked(x, index, axis, value)
    except TypeError as error:
        raise _WrongTypeError(*error.args) from None


def _checked(x: paddle.Tensor, index: Any, axis: Any, value: Any) -> tuple[Any, ...]:
    if isinstance(axis, TENSOR_TYPES) and not isinstance(index, TENSOR_TYPES):
        index, axis = axis, index
    require_tensors(x=x, index=index)
    dtype, rank = dtype_name(x), len(x.shape)
    if dtype not in _DTYPES:
        raise TypeError(f"x is {dtype} but must be one of {', '.join(_DTYPES)}")
    if rank == 0:
        raise ValueError("x has shape [] but must have an axis")
    axis = integer("axis", axis, -rank, rank - 1)
    if isinstance(value, TENSOR_TYPES):
        return constant(index), _cast(value, x.dtype), axis, [], export_options(x)
    return constant(index), absent(x), axis, _bits(value, dtype), export_options(x)


@traced_whole
def index_fill(
    x: paddle.Tensor, index: paddle.Tensor, axis: int, value: complex | paddle.Tensor, name: str | None = None
) -> paddle.Tensor:
    """Return a copy of x in which the slices along `axis` that `index` names hold `value`.

    The order `(x, axis, index, value)` is accepted too.

    Args:
        x: a tensor of bools, integers, floats or complex numbers.
        index: [n] int32 or int64. Negative entries count from the end; those out of range are skipped.
        axis: may be negative.
        value: a number or a 0-D tensor, cast to x's dtype. A tensor gets its gradient.
        name: ignored.
    """
    return call("pmo_index_fill", x, *_arguments(x, index, axis, value))[0]


class _TakeHistory(paddle.autograd.PyLayer):
    """An in-place custom op records its gradient on a second handle to x's memory. This moves the record to x."""

    @staticmethod
    def forward(ctx: Any, witness: object, x: paddle.Tensor, handle: paddle.Tensor) -> paddle.Tensor:
        ctx.witness = witness
        return x

    @staticmethod
    def backward(ctx: Any, grad: paddle.Tensor) -> tuple[None, paddle.Tensor]:
        return None, grad


@eager_under_sot
def index_fill_(
    x: paddle.Tensor, index: paddle.Tensor, axis: int, value: complex | paddle.Tensor, name: str | None = None
) -> paddle.Tensor:
    """Like `index_fill`, but write into x, or through it if it is a view, and return x."""
    arguments = _arguments(x, index, axis, value)
    eager, recording = paddle.in_dynamic_mode(), paddle.is_grad_enabled()
    if eager and recording and x.is_leaf and not x.stop_gradient:
        raise ValueError("x is a leaf that needs a gradient, so it cannot change in place; use index_fill or no_grad")
    gains_history = recording and x.stop_gradient and not getattr(value, "stop_gradient", True)
    if 0 in x.shape:
        call("pmo_index_fill", x, *arguments)  # for its checks: Paddle 2 refuses an in-place op with no memory
    elif not eager or gains_history or not x.is_contiguous():
        # Paddle lets no in-place op start a tensor's history, and would hand the op a mere copy of a view.
        x[...] = call("pmo_index_fill", x, *arguments)[0]
    elif recording and not x.stop_gradient:
        apply_guarded(_TakeHistory, "index_fill_", x, call("pmo_index_fill_in_place", x, *arguments)[0])
    else:
        call("pmo_index_fill_in_place", x.detach(), *arguments)  # or Paddle would refuse a parameter under no_grad
    return x
