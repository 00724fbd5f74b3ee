"""The experts of a Mixture-of-Experts layer, as one operator."""

from typing import Any

import paddle

from paddle_moe_ops._library import (
    TENSOR_TYPES,
    absent,
    call,
    call_directly,
    export_options,
    traced_whole,
    wanted_gradients,
)
from paddle_moe_ops.ops._amp import auto_cast
from paddle_moe_ops.ops._arguments import (
    FLOATS,
    choice,
    constant,
    float_name,
    integer,
    optional_constant,
    require_tensors,
    widened,
)
from paddle_moe_ops.quant import QuantizedWeight

# In the order of Activation in kernels/fused_moe/fused_moe.h.
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "swiglu_clamped")


def fused_moe(
    x: paddle.Tensor,
    w1: paddle.Tensor | QuantizedWeight,
    w2: paddle.Tensor | QuantizedWeight,
    topk_weights: paddle.Tensor,
    topk_ids: paddle.Tensor,
    *,
    activation: str = "silu",
    b1: paddle.Tensor | None = None,
    b2: paddle.Tensor | None = None,
    expert_mask: paddle.Tensor | None = None,
    num_tokens: paddle.Tensor | None = None,
    x_scale: paddle.Tensor | None = None,
    smooth_scale: paddle.Tensor | None = None,
    out_dtype: Any = None,
) -> paddle.Tensor:
    """Run each token through its experts and sum their weighted results. No token is dropped.

        y[t] = sum over j of topk_weights[t, j] * (act(x[t] @ w1[e] + b1[e]) @ w2[e] + b2[e]),  e = topk_ids[t, j]

    Args:
        x: [..., H] in float32, float16 or bfloat16.
        w1: [E, H, 2I] with the gate first, or [E, H, I] with no gate; in x's dtype, or quantised.
        w2: [E, I, H], likewise.
        topk_weights: [..., k] in float32 or a 16-bit float.
        topk_ids: [..., k] in int32 or int64. An id outside [0, E) means "no expert".
        activation: "silu", "gelu", "gelu_tanh", "relu" or "swiglu_clamped".
        b1: [E, 2I] or [E, I], in x's dtype.
        b2: [E, H], in x's dtype.
        expert_mask: [all experts] in bool, int32 or int64. The ids then number all experts, while the weights and
            biases hold the marked ones alone, in order. Other experts add nothing.
        num_tokens: [1] in int32, read on the device. Later tokens give zeros, whatever their rows hold.
        x_scale: [...] or [..., 1] in float32, if the tokens are already quantised. x is then int8 for a w8a8 w1, and
            float8_e4m3fn (or its bits, as uint8) for an fp8 one.
        smooth_scale: [E, I] or [E, 1, I] in float32. It multiplies the input of a w8a8 or fp8 w2 before that is
            quantised, so w2 must hold its inverse.
        out_dtype: with x_scale, the float dtype that stands for x's: that of the result, a plain w2 and the biases.

    Returns:
        A tensor of x's shape and dtype. Under auto_cast, x, plain weights and biases are first cast as for matmul.
    """
    w1_data, w1_format = _unpack("w1", w1)
    w2_data, w2_format = _unpack("w2", w2)
    return call_fused_moe(
        x,
        w1_data,
        w2_data,
        topk_weights,
        topk_ids,
        b1,
        b2,
        activation,
        w1_format,
        w2_format,
        expert_mask,
        num_tokens,
        x_scale,
        smooth_scale,
        out_dtype,
    )


def _unpack(name: str, weight: paddle.Tensor | QuantizedWeight) -> tuple[paddle.Tensor, list[int]]:
    if isinstance(weight, QuantizedWeight):
        return weight.data, weight.op_attribute
    if not isinstance(weight, TENSOR_TYPES):
        raise TypeError(f"{name} is a {type(weight).__name__} but must be a paddle.Tensor or a QuantizedWeight")
    return weight, []


@traced_whole
def call_fused_moe(
    x: paddle.Tensor,
    w1: paddle.Tensor,
    w2: paddle.Tensor,
    topk_weights: paddle.Tensor,
    topk_ids: paddle.Tensor,
    b1: paddle.Tensor | None,
    b2: paddle.Tensor | None,
    activation: str,
    w1_format: list[int],
    w2_format: list[int],
    expert_mask: paddle.Tensor | None = None,
    num_tokens: paddle.Tensor | None = None,
    x_scale: paddle.Tensor | None = None,
    smooth_scale: paddle.Tensor | None = None,
    out_dtype: Any = None,
) -> paddle.Tensor:
    """`fused_moe` on plain values alone: a weight's format is its `op_attribute`, or empty if it is not quantised."""
    # An eager call has microseconds to spend, so what is not given costs one comparison.
    require_tensors(x=x, topk_weights=topk_weights, topk_ids=topk_ids)
    w1, w2 = constant(w1) if w1_format else w1, constant(w2) if w2_format else w2
    if b1 is not None:
        require_tensors(b1=b1)
    if b2 is not None:
        require_tensors(b2=b2)
    if x_scale is None:
        x, w1, w2, b1, b2 = auto_cast("fused_moe", x, w1, w2, b1, b2)
    else:
        x = constant(x)
    gradients = wanted_gradients(x, w1, w2, topk_weights, b1, b2)
    inputs = [
        x,
        w1,
        w2,
        widened(topk_weights),
        constant(topk_ids),
        b1,
        b2,
        None if expert_mask is None else optional_constant("expert_mask", expert_mask),
        None if num_tokens is None else optional_constant("num_tokens", num_tokens),
        None if x_scale is None else widened(optional_constant("x_scale", x_scale, may_be_empty=0 in x.shape)),
        None if smooth_scale is None else widened(optional_constant("smooth_scale", smooth_scale)),
    ]
    activation_code = choice("activation", activation, ACTIVATIONS)
    dtype_code = 0 if out_dtype is None else 1 + FLOATS.index(float_name("out_dtype", out_dtype))
    if not gradients and (
        results := call_directly("pmo_fused_moe", *inputs, activation_code, w1_format, w2_format, dtype_code, 0, [])
    ):
        return results[0]
    like = x if x_scale is None else topk_weights  # Paddle cannot make empty tensors of every 8-bit type
    optional = slice(5, None if paddle.in_dynamic_mode() else 7)  # a graph omits those that get no gradient
    inputs[optional] = [absent(like) if tensor is None else tensor for tensor in inputs[optional]]
    formats = _constants(w1_format), _constants(w2_format)
    return call("pmo_fused_moe", *inputs, activation_code, *formats, dtype_code, gradients, export_options(x))[0]


def _constants(values: list[int]) -> list[int]:
    """SOT passes a tensor for an int that it has seen vary. Paddle would abort; on an error, SOT passes the int."""
    return [integer("a weight's format", value, 0) for value in values]
