"""The experts of a Mixture-of-Experts layer, as one operator."""

from operator import itemgetter
from typing import Any, NamedTuple

import paddle

from paddle_moe_ops._paddle.amp import auto_cast, auto_casting
from paddle_moe_ops._paddle.calls import absent, call, call_directly, export_options, wanted_gradients
from paddle_moe_ops._paddle.dtypes import FLOATS, widened
from paddle_moe_ops._paddle.tracing import TENSOR_TYPES, traced_whole
from paddle_moe_ops.formats import QuantizedWeight
from paddle_moe_ops.ops.activations import KINDS, Activation, find_kind, name_and_bits
from paddle_moe_ops.ops.arguments import constant, float_name, integer, require_tensors
from paddle_moe_ops.ops.signature import DIFFERENTIABLE, OPTIONAL, Attributes, Tensors

ACTIVATIONS = tuple(KINDS)
_IN_FLOAT32 = ("topk_weights", "x_scale", "smooth_scale")
_IN_THE_LAYERS_DTYPE = ("x", "w1", "w2", "b1", "b2")
_differentiable = itemgetter(*map(Tensors._fields.index, DIFFERENTIABLE))


class Options(NamedTuple):
    """What is not a tensor, in the plain values that a tracer can pass."""

    activation: str
    parameter_bits: list[int]  # see `name_and_bits`
    w1_format: list[int]  # a QuantizedWeight's `op_attribute`, or empty for a plain weight
    w2_format: list[int]
    out_dtype: Any = None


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
) -> paddle.Tensor:
    """Run each token through its experts and sum their weighted results. No token is dropped.

        y[t] = sum over j of topk_weights[t, j] * (act(x[t] @ w1[e] + b1[e]) @ w2[e] + b2[e]),  e = topk_ids[t, j]

    Args:
        x: [..., H] in float32, float16 or bfloat16.
        w1: [E, H, 2I] with the gate first, or [E, H, I] with no gate; in x's dtype, or quantised.
        w2: [E, I, H], likewise.
        topk_weights: [..., k] in float32 or a 16-bit float.
        topk_ids: [..., k] in int32 or int64. An id outside [0, E) means "no expert".
        activation: a name such as "silu" or "gelu", one of `ACTIVATIONS`; or an `Activation`, to set its parameters.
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
    tensors = Tensors(
        x, w1_data, w2_data, topk_weights, topk_ids, b1, b2, expert_mask, num_tokens, x_scale, smooth_scale
    )
    name, bits = name_and_bits(activation)
    return run_fused_moe(tensors, Options(name, bits, w1_format, w2_format, out_dtype))


def _unpack(name: str, weight: paddle.Tensor | QuantizedWeight) -> tuple[paddle.Tensor, list[int]]:
    if isinstance(weight, QuantizedWeight):
        return weight.data, weight.op_attribute
    if not isinstance(weight, TENSOR_TYPES):
        raise TypeError(f"{name} is a {type(weight).__name__} but must be a paddle.Tensor or a QuantizedWeight")
    return weight, []


@traced_whole
def run_fused_moe(tensors: Tensors, options: Options) -> paddle.Tensor:
    """`fused_moe`, with each weight as its tensor and its format."""
    activation, bits, w1_format, w2_format, out_dtype = options
    dtype_code = 0 if out_dtype is None else 1 + FLOATS.index(float_name("out_dtype", out_dtype))
    attributes = Attributes(find_kind(activation).id, w1_format, w2_format, dtype_code, 0, bits and [0, *bits])
    # Decoding has no microseconds to spare, so its tensors go as they are. The op declines any that need preparing.
    as_they_are = not (auto_casting() or wanted_gradients(*_differentiable(tensors)))
    if as_they_are and (results := call_directly("pmo_fused_moe", *tensors, *attributes)):
        return results[0]
    inputs = _prepared(tensors, bool(w1_format), bool(w2_format))
    gradients = wanted_gradients(*_differentiable([*inputs.values()]))
    if not gradients and (results := call_directly("pmo_fused_moe", *inputs.values(), *attributes)):
        return results[0]
    # Paddle cannot make empty tensors of every 8-bit type.
    like = inputs["x" if inputs["x_scale"] is None else "topk_weights"]
    for name in OPTIONAL:
        if inputs[name] is None and (name in DIFFERENTIABLE or paddle.in_dynamic_mode()):  # a graph omits the others
            inputs[name] = absent(like)
    width = export_options(inputs["x"])
    attributes = attributes._replace(wanted_gradients=gradients, options=width + bits if width else attributes.options)
    return call("pmo_fused_moe", *inputs.values(), *map(_untraced, attributes))[0]


def _prepared(tensors: Tensors, w1_quantized: bool, w2_quantized: bool) -> dict[str, Any]:
    """The op's inputs by name: checked, cast, and detached if they get no gradient."""
    inputs = dict(zip(Tensors._fields, tensors, strict=True))
    quantized = {"x": inputs["x_scale"] is not None, "w1": w1_quantized, "w2": w2_quantized}
    casting = auto_casting() and not quantized["x"]
    for name, tensor in inputs.items():
        if tensor is None and name in OPTIONAL:
            continue
        require_tensors(**{name: tensor})
        if name not in DIFFERENTIABLE or quantized.get(name):
            inputs[name] = tensor = constant(tensor)
            # The op would take an empty one for none.
            if name in OPTIONAL and 0 in tensor.shape and not (name == "x_scale" and 0 in inputs["x"].shape):
                raise ValueError(f"{name} has shape {list(tensor.shape)} but must not be empty")
        if name in _IN_FLOAT32:
            inputs[name] = widened(tensor)
        elif name in _IN_THE_LAYERS_DTYPE and casting:
            (inputs[name],) = auto_cast("fused_moe", tensor)
    return inputs


def _untraced(attribute: Any) -> Any:
    """SOT passes a tensor for an int that it has seen vary. Paddle would abort; on an error, SOT passes the int."""
    return [integer("an attribute", value, 0) for value in attribute] if isinstance(attribute, list) else attribute
