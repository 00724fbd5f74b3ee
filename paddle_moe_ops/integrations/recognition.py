"""Tells what a layer of PaddleFormers computes, and refuses one that we cannot restate."""

import paddle
from paddle.incubate.nn import FusedLinear

from paddle_moe_ops._paddle.private import approximates_by_tanh, has_forward_hooks

MLPS = ("MLP", "Ernie4_5_MoeMLP")  # the classes whose forward is a gated expert's
OWN_FORWARD = "it has a forward of its own, which may compute something else"


class UnsupportedError(ValueError):
    """Its message completes "cannot patch <layer>: "."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise UnsupportedError(otherwise)


def require_no_hooks(layer: paddle.nn.Layer, name: str) -> None:
    require(not is_hooked(layer), f"a forward hook on {name} would no longer run")


def is_hooked(layer: paddle.nn.Layer) -> bool:
    return has_forward_hooks(layer) or any(is_hooked(child) for child in layer.children())


def paddleformers_classes(layer: paddle.nn.Layer) -> dict[str, type]:
    return {cls.__name__: cls for cls in type(layer).__mro__ if cls.__module__.startswith("paddleformers.")}


def forward_owner(layer: paddle.nn.Layer) -> str | None:
    """The name of the class whose forward the layer runs, if that class is PaddleFormers'."""
    owner = next(cls for cls in type(layer).__mro__ if "forward" in vars(cls))
    return owner.__name__ if owner.__module__.startswith("paddleformers.") and "forward" not in vars(layer) else None


def is_plain_linear(layer: paddle.nn.Layer) -> bool:
    plain = type(layer) is paddle.nn.Linear or (type(layer) is FusedLinear and not layer.transpose_weight)
    return plain and "forward" not in vars(layer)


def known_activation(function: paddle.nn.Layer) -> str | None:
    if type(function) is paddle.nn.GELU:
        return "gelu_tanh" if approximates_by_tanh(function) else "gelu"
    return {paddle.nn.Silu: "silu", paddle.nn.ReLU: "relu"}.get(type(function))


def activation_name(function: paddle.nn.Layer) -> str:
    name = known_activation(function)
    require(name, f"its activation is {type(function).__name__} but must be Silu, GELU or ReLU")
    return str(name)


def mlp_activation(mlp: paddle.nn.Layer) -> str:
    return "silu" if mlp.fuse_swiglu else activation_name(mlp.act_fn)
