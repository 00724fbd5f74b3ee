"""Runs our ops eagerly, or records them in a graph."""

import functools
from threading import get_ident
from types import SimpleNamespace
from typing import Any

import paddle
from paddle.base import core, framework
from paddle.base.layer_helper import LayerHelper
from paddle.utils.cpp_extension import extension_utils

from paddle_moe_ops._paddle.exit import callers
from paddle_moe_ops._paddle.library import direct_call
from paddle_moe_ops._paddle.stack import exporting
from paddle_moe_ops._paddle.tracing import traced_whole
from paddle_moe_ops._paddle.version import PADDLE_2

# Under any other, the dispatcher may do something for an op that a direct call would leave out.
DIRECT_CALLS = paddle.__version__.startswith(("2.6.", "3.3."))
_run_eagerly = core.eager._run_custom_op if PADDLE_2 else paddle._C_ops._run_custom_op
_ABSENT = SimpleNamespace(stop_gradient=True)


def _with_gradient_slot(value: Any) -> paddle.Tensor:
    if not value.stop_gradient:
        return value
    if value is _ABSENT:
        stand_in = paddle.empty([0])
    else:  # detach has no bfloat16 kernel
        stand_in = value.reshape([0] * value.ndim) if value.dtype == paddle.bfloat16 else value.detach()
    stand_in.stop_gradient = stand_in.persistable = False
    return stand_in


def _append_to_program(name: str, arguments: tuple[Any, ...]) -> list[paddle.Tensor]:
    input_names, attribute_names, output_names = extension_utils.parse_op_info(name)
    helper = LayerHelper(name)
    inputs = {key: value for key, value in zip(input_names, arguments, strict=False) if value is not None}
    if exporting():  # the file keeps no stop_gradient, so only the absent inputs would lack a slot
        inputs = {key: _with_gradient_slot(value) if value is _ABSENT else value for key, value in inputs.items()}
    elif all(value.stop_gradient for value in inputs.values()):
        inputs = {key: value for key, value in inputs.items() if value is not _ABSENT}
    else:  # a Program can differentiate a custom op only with respect to all its inputs
        inputs = {key: _with_gradient_slot(value) for key, value in inputs.items()}
    attributes = dict(zip(attribute_names, arguments[len(input_names) :], strict=True))
    outputs = {key: helper.create_variable_for_type_inference("float32") for key in output_names}
    helper.append_op(type=name, inputs=inputs, outputs=outputs, attrs=attributes)
    return list(outputs.values())


def _require_dense(name: str, arguments: tuple[Any, ...]) -> None:
    """The dispatcher would crash on any other kind of tensor."""
    for value in arguments:
        if isinstance(value, paddle.Tensor) and not value.is_dense():
            whole = "paddle.to_tensor(tensor.numpy())" if PADDLE_2 else "paddle.distributed.unshard_dtensor(tensor)"
            remedy = (
                f"a distributed tensor; give it {whole}, and to spread experts over devices use "
                "paddle_moe_ops.distributed.shard"
                if value.is_dist()
                else "a sparse tensor; give it tensor.to_dense()"
            )
            raise TypeError(f"{name.removeprefix('pmo_')} cannot take {remedy}")


@traced_whole
def call(name: str, *arguments: Any) -> list[paddle.Tensor]:
    """Run or record an op, given all its inputs and then all its attributes, and return all its outputs.

    Paddle aborts on a missing argument or an attribute of another Python type, so callers coerce them first.
    """
    if not paddle.in_dynamic_mode():
        return _append_to_program(name, arguments) if PADDLE_2 else paddle._C_ops._run_custom_op(name, *arguments)
    callers.add(get_ident())
    _require_dense(name, arguments)
    if paddle.is_grad_enabled():
        return _run_eagerly(name, *arguments)
    # Custom ops ignore no_grad: they would keep their inputs, and give results that ask for a gradient.
    return _run_eagerly(name, *[a if getattr(a, "stop_gradient", True) else a.detach() for a in arguments])


def call_directly(name: str, *arguments: Any) -> list[paddle.Tensor]:
    """Run an op with no gradient and no dispatcher, or give []. It must export that: see direct_call.h."""
    callers.add(get_ident())
    return direct_call(name)(*arguments) if DIRECT_CALLS and paddle.in_dynamic_mode() else []


@traced_whole
def call_for_results(name: str, *arguments: Any) -> list[paddle.Tensor]:
    """A quicker `call`, for when no gradient is wanted."""
    return call_directly(name, *arguments) or call(name, *arguments)


def call_without_gradient(name: str, *arguments: Any) -> list[paddle.Tensor]:
    """`call` for an op that has none. A Program would look for it, whatever stop_gradient says."""
    results = call(name, *arguments)
    return [result.detach() for result in results] if PADDLE_2 and not paddle.in_dynamic_mode() else results


@functools.cache
def _empty() -> paddle.Tensor:
    return paddle.empty([0], "float32")


def absent(like: paddle.Tensor) -> Any:
    """What to pass for an optional input that has a gradient: a graph that omits it cannot be differentiated."""
    if paddle.in_dynamic_mode():
        # Paddle 2 crashes on None under saved_tensors_hooks, which recompute uses.
        return _empty() if PADDLE_2 and paddle.is_grad_enabled() else None
    # In a graph, paddle.empty logs a warning about an `out` argument that it passes itself.
    return _ABSENT if PADDLE_2 else paddle._C_ops.empty([0], like.dtype, framework._current_expected_place())


def wanted_gradients(*inputs: paddle.Tensor | None) -> int:
    """A bit for each input, lowest first, that a backward pass will need; none under no_grad or in an export."""
    if not paddle.is_grad_enabled() or (not paddle.in_dynamic_mode() and exporting()):
        return 0
    bits = 0
    for tensor in reversed(inputs):
        bits = 2 * bits + (not getattr(tensor, "stop_gradient", True))
    return bits


def export_options(x: paddle.Tensor) -> list[int]:
    """The options of an op whose result has x's dtype: see RequireExportedDtype in kernels/common/paddle/checks.h."""
    if paddle.in_dynamic_mode() or x.dtype not in (paddle.float16, paddle.bfloat16) or not exporting():
        return []
    return [16]


def too_empty(tensor: paddle.Tensor) -> bool:
    """Whether Paddle's own operators would refuse this tensor for having no elements, as Paddle 2's do."""
    return PADDLE_2 and 0 in tensor.shape
