"""Living with to_static: what it records of our functions, and the operators that differ in a graph."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import paddle
from paddle.base import framework

from paddle_moe_ops._paddle.version import HAS_SOT, PADDLE_2

_Function = TypeVar("_Function", bound=Callable[..., Any])
# What stands for a tensor in eager mode and in each kind of static graph.
TENSOR_TYPES: tuple[type, ...] = (paddle.Tensor, paddle.static.Variable, paddle.pir.Value)


def traced_whole(function: _Function) -> _Function:
    """Make to_static record a function of tensors and plain values as one step, where SOT would break the graph."""
    if PADDLE_2:  # whose SOT aborts on a graph that holds a custom op
        return eager_under_sot(function)
    from paddle.jit.marker import unified

    return unified(function)


def eager_under_sot(function: _Function) -> _Function:
    """Make SOT break the graph and run a function eagerly. A full graph records it as one step."""
    if not HAS_SOT:
        return paddle.jit.not_to_static(function)
    from paddle.jit.sot.utils import no_eval_frame

    # After the break, SOT would trace the function's own frame.
    shielded: Any = functools.wraps(function)(no_eval_frame(function))
    if not PADDLE_2:
        from paddle.jit.marker import force_dynamic

        shielded = force_dynamic(shielded)
    return paddle.jit.not_to_static(shielded)


def full_like(tensor: paddle.Tensor, value: float, dtype: paddle.dtype) -> paddle.Tensor:
    """In a graph, paddle.full_like asks for the tensor's place, and warns that it has none."""
    if PADDLE_2 or paddle.in_dynamic_mode():
        return paddle.full_like(tensor, value, dtype)
    return paddle._C_ops.full_like(tensor, value, dtype, framework._current_expected_place())
