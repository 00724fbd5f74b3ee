"""Plain names for what other layers keep private."""

import paddle


def has_forward_hooks(layer: paddle.nn.Layer) -> bool:
    """On the layer or any part of it."""
    return any(part._forward_pre_hooks or part._forward_post_hooks for part in layer.sublayers(include_self=True))


def approximates_by_tanh(gelu: paddle.nn.GELU) -> bool:
    return gelu._approximate in (True, "tanh")


def orthogonal_loss(ernie_gate: paddle.nn.Layer) -> paddle.Tensor:
    return ernie_gate._cal_orthogonal_loss(0, False)
