"""pmo.patch: puts our operators into a PaddleFormers model."""

import logging
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import paddle

from paddle_moe_ops.integrations import paddleformers_blocks as blocks
from paddle_moe_ops.integrations.paddleformers_experts import (
    Builder,
    UnsupportedError,
    forward_owner,
    read_gpt_oss_experts,
    read_mlp_list,
    read_moe_experts,
    require,
)
from paddle_moe_ops.integrations.stacked_experts import StackedExperts

# By a block's class: the class whose forward we restate, a check, and our forward.
_BLOCKS: dict[str, tuple[str, Callable[[paddle.nn.Layer], None], Callable[..., Any]]] = {
    "Qwen3MoeSparseMoeBlock": ("Qwen3MoeSparseMoeBlock", blocks.check_qwen3, blocks.qwen3_forward),
    "Ernie4_5_MoeSparseMoeBlock": ("MOEAllGatherLayerV2", blocks.check_ernie, blocks.ernie_forward),
}
# By the class whose forward a MoeExperts runs.
_STACKED = {"MoeExperts": read_moe_experts, "GptOssExperts": read_gpt_oss_experts}
_OWN_FORWARD = "it has a forward of its own, which may compute something else"


def patch(model: paddle.nn.Layer) -> dict[str, str]:
    """Make a PaddleFormers model run its Qwen3-MoE and ERNIE-4.5 blocks, and any MoeExperts, on our operators.

    Call it after loading the weights and before creating the optimiser. `state_dict` keeps its keys.

    Returns:
        The name and class of each layer that was replaced.

    Raises:
        ValueError: if there is no such layer, or one that cannot be replaced. The model is then unchanged.
    """
    if not isinstance(model, paddle.nn.Layer):
        raise TypeError(f"model is a {type(model).__name__} but must be a paddle.nn.Layer")
    replaced, steps = _plan(model)
    if not replaced:
        if any(isinstance(layer, StackedExperts) for layer in model.sublayers()):
            raise ValueError(f"this {type(model).__name__} is already patched")
        raise ValueError(
            f"this {type(model).__name__} has nothing to patch: it holds none of PaddleFormers' "
            f"{', '.join(_BLOCKS)} or MoeExperts"
        )
    while steps:
        steps.pop()()  # dropping each step frees its block's old weights before the next is copied
    logging.getLogger("paddle_moe_ops").info("patched %d layers: %s", len(replaced), ", ".join(replaced))
    return replaced


def _plan(model: paddle.nn.Layer) -> tuple[dict[str, str], list[Callable[[], None]]]:
    replaced: dict[str, str] = {}
    steps: list[Callable[[], None]] = []
    layers = dict(model.named_sublayers(include_self=True))
    for name, layer in layers.items():
        parent, _, attribute = name.rpartition(".")
        classes = _paddleformers_classes(layer)
        block = next((_BLOCKS[cls] for cls in classes if cls in _BLOCKS), None)
        try:
            if block and not isinstance(layer.experts, StackedExperts):
                owner, check, forward = block
                require(forward_owner(layer) == owner, _OWN_FORWARD)
                check(layer)
                steps.append(partial(_replace_block, layer, _read_experts(layer.experts), forward))
            elif "MoeExperts" in classes and name and parent not in replaced:
                steps.append(partial(_replace_experts, layers[parent], attribute, _read_experts(layer)))
            else:
                continue
        except UnsupportedError as error:
            raise ValueError(f"cannot patch {name or 'this layer'} ({type(layer).__name__}): {error}") from None
        replaced[name] = type(layer).__name__
    return replaced, steps


def _paddleformers_classes(layer: paddle.nn.Layer) -> list[str]:
    return [cls.__name__ for cls in type(layer).__mro__ if cls.__module__.startswith("paddleformers.")]


def _read_experts(experts: paddle.nn.Layer) -> Builder:
    if isinstance(experts, paddle.nn.LayerList):
        return read_mlp_list(experts)
    owner = forward_owner(experts)
    require(owner in _STACKED, _OWN_FORWARD)
    return _STACKED[str(owner)](experts)


def _replace_experts(parent: paddle.nn.Layer, attribute: str, build: Builder) -> None:
    experts = build()
    experts.training = parent.training
    parent.add_sublayer(attribute, experts)


def _replace_block(block: paddle.nn.Layer, build: Builder, forward: Callable[..., Any]) -> None:
    _replace_experts(block, "experts", build)
    block.forward = MethodType(forward, block)
