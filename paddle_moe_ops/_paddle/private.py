"""Plain names for what Paddle's and PaddleFormers' layers and parameters keep private."""

import paddle
from paddle.base.framework import EagerParamBase

# What an optimiser reads from a parameter, besides its gradient.
OPTIMIZER_SETTINGS = ("optimize_attr", "regularizer", "need_clip")


def as_parameter(stack: paddle.Tensor, like: paddle.Tensor) -> paddle.Tensor:
    settings = {name: getattr(like, name) for name in OPTIMIZER_SETTINGS}
    parameter = EagerParamBase.from_tensor(stack.detach(), **settings)
    parameter.stop_gradient = like.stop_gradient
    return parameter


def has_forward_hooks(layer: paddle.nn.Layer) -> bool:
    return len(layer._forward_pre_hooks) > 0 or len(layer._forward_post_hooks) > 0


def approximates_by_tanh(gelu: paddle.nn.GELU) -> bool:
    return gelu._approximate in (True, "tanh")


def orthogonal_loss(ernie_gate: paddle.nn.Layer) -> paddle.Tensor:
    return ernie_gate._cal_orthogonal_loss(0, False)
