"""Plain names for what Paddle's and PaddleFormers' layers and parameters keep private."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import paddle
from paddle.base.framework import EagerParamBase

# What an optimiser reads from a parameter, besides its gradient.
OPTIMIZER_SETTINGS = ("optimize_attr", "regularizer", "need_clip")


def as_parameter(stack: paddle.Tensor, like: paddle.Tensor) -> paddle.Tensor:
    settings = {name: getattr(like, name) for name in OPTIMIZER_SETTINGS}
    parameter = EagerParamBase.from_tensor(stack.detach(), **settings)
    parameter.stop_gradient = like.stop_gradient
    return parameter


def unallocated_parameter(shape: Sequence[int], like: paddle.Tensor) -> paddle.Tensor:
    settings = {name: getattr(like, name) for name in OPTIMIZER_SETTINGS}
    return EagerParamBase(list(shape), like.dtype, trainable=not like.stop_gradient, **settings)


def is_allocated(tensor: paddle.Tensor) -> bool:
    return tensor._is_initialized()


class ShapeOnly(EagerParamBase):
    """A parameter without memory, for code that reads only its shape."""

    def __deepcopy__(self, memo: Any) -> "ShapeOnly":
        return self


class _WatchedSublayers(OrderedDict[str, paddle.nn.Layer]):
    choose: Callable[[str, paddle.nn.Layer], paddle.nn.Layer]

    def __setitem__(self, name: str, layer: paddle.nn.Layer) -> None:
        super().__setitem__(name, self.choose(name, layer) if name in self else layer)


def watch_replacements(parent: paddle.nn.Layer, choose: Callable[[str, paddle.nn.Layer], paddle.nn.Layer]) -> None:
    """When a sublayer is replaced, `choose` gets its name and the new layer, and gives the one to keep."""
    watched = vars(parent)["_sub_layers"] = _WatchedSublayers(parent._sub_layers)
    watched.choose = choose


def has_forward_hooks(layer: paddle.nn.Layer) -> bool:
    return len(layer._forward_pre_hooks) > 0 or len(layer._forward_post_hooks) > 0


def approximates_by_tanh(gelu: paddle.nn.GELU) -> bool:
    return gelu._approximate in (True, "tanh")


def orthogonal_loss(ernie_gate: paddle.nn.Layer) -> paddle.Tensor:
    return ernie_gate._cal_orthogonal_loss(0, False)


def drop_saving_rules(model: paddle.nn.Layer, word: str) -> None:
    """Those of a PaddleFormers model's save_pretrained that have this word. It fails on a rule for an absent tensor."""
    if hasattr(type(model), "_gen_inv_aoa_config"):
        model._gen_inv_aoa_config = partial(_saving_rules_without, type(model), word)


def _saving_rules_without(model_class: Any, word: str, config: Any) -> dict[str, Any]:
    rules = model_class._gen_inv_aoa_config(config)
    return rules | {"aoa_statements": [rule for rule in rules["aoa_statements"] if word not in rule]}
