"""Prepares the arguments of a fused op, and runs or records it."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import paddle

from paddle_moe_ops._paddle.amp import auto_cast, auto_casting
from paddle_moe_ops._paddle.calls import absent, call, call_directly, export_options, wanted_gradients
from paddle_moe_ops._paddle.dtypes import FLOATS, dtype_name, widened
from paddle_moe_ops._paddle.tracing import traced_whole
from paddle_moe_ops.ops.activations import find_kind
from paddle_moe_ops.ops.arguments import constant, finite, float_name, integer, require_tensors
from paddle_moe_ops.ops.signature import DIFFERENTIABLE, FUSED_MOE, MOE_BLOCK, Attributes, Op, Tensors

_FACTORS = ("lora_a1", "lora_b1", "lora_a2", "lora_b2")
_IN_FLOAT32 = ("topk_weights", "x_scale", "smooth_scale", "selection_bias", *_FACTORS)
_IN_THE_LAYERS_DTYPE = ("x", "w1", "w2", "b1", "b2", "shared_w1", "shared_w2")
_NEVER_EMPTY = ("expert_mask", "num_tokens", "smooth_scale", *_FACTORS)  # the op would take an empty one for none
_differentiable = {
    op.name: itemgetter(*(place for place, name in enumerate(op.inputs) if name in DIFFERENTIABLE))
    for op in (FUSED_MOE, MOE_BLOCK)
}


class Options(NamedTuple):
    """What is not a tensor, in the plain values that a tracer can pass. `Attributes` says more."""

    activation: str
    parameter_bits: list[int]  # see `name_and_bits`
    w1_format: list[int]  # a QuantizedWeight's `op_attribute`, or empty for a plain weight
    w2_format: list[int]
    out_dtype: Any = None
    lora_scale: float = 1.0
    shared_w1_format: Sequence[int] = ()
    shared_w2_format: Sequence[int] = ()
    top_k: int = 0
    routing: Sequence[int] = ()
    routing_scale: float = 1.0


@traced_whole
def run_fused_moe(tensors: Tensors, options: Options) -> paddle.Tensor:
    """`fused_moe`, with each weight as its tensor and its format. It takes the older op where that will do."""
    tensors, options = Tensors(*tensors), Options(*options)  # SOT passes plain tuples
    return _run(FUSED_MOE if tensors.lora_a1 is None and tensors.shared_w1 is None else MOE_BLOCK, tensors, options)[0]


def run_block(tensors: Tensors, options: Options) -> list[paddle.Tensor]:
    """With a router. Gives y and, if the routing asks for counts, the logits, weights, ids and counts."""
    y, *routing = _run(MOE_BLOCK, tensors, options)[: 5 if options.routing[-1] else 1]
    for integers in routing[2:]:
        integers.stop_gradient = True
    return [y, *routing]


def run_router(x: paddle.Tensor, weight: paddle.Tensor, bias: paddle.Tensor | None) -> paddle.Tensor:
    """The logits that `run_block` would find, to the bit. It is for eager mode, and one token or more."""
    weight, bias = _beside(x, weight, bias)
    return call("pmo_logits", x, weight, absent(x) if bias is None else bias, wanted_gradients(x, weight, bias))[0]


def attributes_of(options: Options) -> Attributes:
    activation, bits, w1_format, w2_format, out_dtype, lora_scale, shared1, shared2, top_k, routing, scale = options
    return Attributes(
        find_kind(activation).id,
        w1_format,
        w2_format,
        0 if out_dtype is None else 1 + FLOATS.index(float_name("out_dtype", out_dtype)),
        0,
        bits and [0, *bits],
        [*shared1],
        [*shared2],
        top_k,
        [*routing],
        [scale, lora_scale],
    )


def _run(op: Op, tensors: Tensors, options: Options) -> list[paddle.Tensor]:
    name, count, differentiable = op.name, len(op.attributes), _differentiable[op.name]
    attributes = attributes_of(options)
    # Decoding has no microseconds to spare, so its tensors go as they are. The op declines any that need preparing.
    as_they_are = not (auto_casting() or wanted_gradients(*differentiable(tensors)))
    if as_they_are and (results := call_directly(name, *tensors[: len(op.inputs)], *attributes[:count])):
        return results
    inputs = _prepared(op, tensors, attributes)
    gradients = wanted_gradients(*differentiable([*inputs.values()]))
    if not gradients and (results := call_directly(name, *inputs.values(), *attributes[:count])):
        return results
    # Paddle cannot make empty tensors of every 8-bit type. A graph omits the absent inputs that have no gradient.
    missing = [
        key for key in op.optional if inputs[key] is None and (key in DIFFERENTIABLE or paddle.in_dynamic_mode())
    ]
    if missing:
        inputs |= dict.fromkeys(missing, absent(inputs["x" if inputs["x_scale"] is None else "topk_weights"]))
    if tensors.router_weight is None and tensors.topk_ids.shape:
        attributes = attributes._replace(top_k=max(tensors.topk_ids.shape[-1], 0))
    if width := export_options(inputs["x"]):
        attributes = attributes._replace(options=width + options.parameter_bits)
    return call(name, *inputs.values(), *_untraced(attributes._replace(wanted_gradients=gradients))[:count])


def _prepared(op: Op, tensors: Tensors, attributes: Attributes) -> dict[str, Any]:
    """The op's inputs by name: checked, cast, and detached if they get no gradient."""
    inputs = dict(zip(op.inputs, tensors, strict=False))
    optional = Tensors._field_defaults if tensors.router_weight is None else op.optional
    casting = auto_casting() and tensors.x_scale is None
    for name, tensor in inputs.items():
        if tensor is None and name in optional:
            continue
        require_tensors(**{name: tensor})
        quantized = tensors.x_scale is not None if name == "x" else getattr(attributes, f"{name}_format", None)
        if quantized or name not in DIFFERENTIABLE:
            inputs[name] = tensor = constant(tensor)
        if 0 in tensor.shape and (name in _NEVER_EMPTY or (name == "x_scale" and 0 not in tensors.x.shape)):
            shown = name.replace("lora_", "lora.")
            raise ValueError(f"{shown} has shape {list(tensor.shape)} but must not be empty")
        if name in _IN_FLOAT32:
            inputs[name] = widened(tensor)
        elif name in _IN_THE_LAYERS_DTYPE and casting:
            (inputs[name],) = auto_cast("fused_moe", tensor)
    for names in (("router_weight", "router_bias"), ("shared_gate",)):
        if inputs.get(names[0]) is not None:
            inputs |= dict(zip(names, _beside(tensors.x, *map(inputs.get, names)), strict=True))
            if inputs["x"].dtype != tensors.x.dtype:
                inputs["router_x"] = tensors.x  # as they were before auto_cast
    return inputs


def _beside(x: paddle.Tensor, *router: Any) -> list[Any]:
    """A router's weight and bias must have the tokens' dtype, or float32."""
    alike = all(tensor is None or dtype_name(tensor) == dtype_name(x) for tensor in router)
    return [tensor if alike or tensor is None else widened(tensor) for tensor in router]


def _untraced(attributes: Attributes) -> list[Any]:
    """SOT passes a tensor for a number that has varied. Paddle would abort; after an error, SOT passes the number."""
    integers, numbers = attributes[:-1], attributes[-1]  # SOT drops an item of `*integers, numbers`
    checked = [
        [integer("an attribute", value, 0) for value in each]
        if isinstance(each, list)
        else integer("an attribute", each, 0)
        for each in integers
    ]
    return [*checked, [finite("an attribute", value) for value in numbers]]
