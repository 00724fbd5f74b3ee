"""The experts of a Mixture-of-Experts layer, as one operator."""

from typing import Any, NamedTuple

import paddle

from paddle_moe_ops._paddle.tracing import TENSOR_TYPES
from paddle_moe_ops.formats import QuantizedWeight
from paddle_moe_ops.ops.activations import KINDS, Activation, name_and_bits
from paddle_moe_ops.ops.arguments import finite, require_tensors
from paddle_moe_ops.ops.fused_call import Options, run_fused_moe
from paddle_moe_ops.ops.signature import Tensors

ACTIVATIONS = tuple(KINDS)
MAX_RANK = 256  # twice the usual most, since separate adapters for the gate and the up half join into one


class LoRA(NamedTuple):
    """Low-rank adapters: the experts act as if their weights were w1 + scale * a1 @ b1 and w2 + scale * a2 @ b2.

    Each pair has its own rank. The factors are float32 whatever the tokens' dtype; 16-bit ones are widened each call.
    """

    a1: paddle.Tensor  # [E, H, r]
    b1: paddle.Tensor  # [E, r, 2I or I]
    a2: paddle.Tensor  # [E, I, r]
    b2: paddle.Tensor  # [E, r, H]
    scale: float = 1.0


def fused_moe(
    x: paddle.Tensor,
    w1: paddle.Tensor | QuantizedWeight,
    w2: paddle.Tensor | QuantizedWeight,
    topk_weights: paddle.Tensor,
    topk_ids: paddle.Tensor,
    *,
    activation: str | Activation = "silu",
    b1: paddle.Tensor | None = None,
    b2: paddle.Tensor | None = None,
    expert_mask: paddle.Tensor | None = None,
    num_tokens: paddle.Tensor | None = None,
    x_scale: paddle.Tensor | None = None,
    smooth_scale: paddle.Tensor | None = None,
    out_dtype: Any = None,
    lora: LoRA | None = None,
) -> paddle.Tensor:
    """Run each token through its experts and sum their weighted results. No token is dropped.

        y[t] = sum over j of topk_weights[t, j] * (act(x[t] @ w1[e] + b1[e]) @ w2[e] + b2[e]),  e = topk_ids[t, j]

    Args:
        x: [..., H] in float32, float16 or bfloat16.
        w1: [E, H, 2I] with the gate first, or [E, H, I] with no gate; in x's dtype, or quantised.
        w2: [E, I, H], likewise.
        topk_weights: [..., k] in float32 or a 16-bit float.
        topk_ids: [..., k] in int32 or int64. An id outside [0, E) means "no expert".
        activation: "silu", "gelu", "gelu_tanh", "relu", "relu2" or "swiglu_clamped"; or an `Activation`.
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
        lora: adapters over weights of any format. They take a matmul's input before it is smoothed or quantised, so
            they cannot go with x_scale.

    Returns:
        A tensor of x's shape and dtype. Under auto_cast, x, plain weights and biases are first cast as for matmul.
    """
    w1_data, w1_format = _unpack("w1", w1)
    w2_data, w2_format = _unpack("w2", w2)
    routed = x, w1_data, w2_data, topk_weights, topk_ids, b1, b2, expert_mask, num_tokens, x_scale, smooth_scale
    name, bits = name_and_bits(activation)
    adapters = (None, None, None, None, 1.0) if lora is None else checked_lora(lora)
    options = Options(name, bits, w1_format, w2_format, out_dtype, adapters[4])
    return run_fused_moe(Tensors(*routed, *adapters[:4]), options)


def checked_lora(lora: LoRA) -> tuple[paddle.Tensor, paddle.Tensor, paddle.Tensor, paddle.Tensor, float]:
    if not isinstance(lora, LoRA):
        raise TypeError(f"lora is a {type(lora).__name__} but must be a paddle_moe_ops.LoRA")
    a1, b1, a2, b2, scale = lora
    require_tensors(**{"lora.a1": a1, "lora.b1": b1, "lora.a2": a2, "lora.b2": b2})
    return a1, b1, a2, b2, finite("lora.scale", scale)


def _unpack(name: str, weight: paddle.Tensor | QuantizedWeight) -> tuple[paddle.Tensor, list[int]]:
    if isinstance(weight, QuantizedWeight):
        return weight.data, weight.op_attribute
    if not isinstance(weight, TENSOR_TYPES):
        raise TypeError(f"{name} is a {type(weight).__name__} but must be a paddle.Tensor or a QuantizedWeight")
    return weight, []
