"""Gives layers their shares: from their own weights, or from state_dicts saved at any degree."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_moe_ops._paddle import host
from paddle_moe_ops._paddle.all_reduce import Group
from paddle_moe_ops._paddle.dtypes import dtype_name
from paddle_moe_ops.distributed.pieces import Pieces, Stack
from paddle_moe_ops.distributed.sharding import Sharding
from paddle_moe_ops.distributed.state_checks import Agreement, require_others_fit
from paddle_moe_ops.formats import QuantizedWeight, as_floats
from paddle_moe_ops.nn import MoE
from paddle_moe_ops.nn.axes import AXES, FACTORS, Share
from paddle_moe_ops.nn.stored import stored_weight


def shard(layer: MoE, group: Group | None, mode: str = "expert", tokens: str = "split") -> MoE:
    """Keep only this rank's share of the routed experts, in place, and return the layer. Nothing is communicated.

    Args:
        layer: whole, with the same weights on every rank. If sharding fails, it is unchanged.
        group: from paddle.distributed, or None for all ranks. A group of one leaves the layer whole.
        mode: "expert" gives each rank a run of experts; "tensor", a run of every expert's intermediate channels.
        tokens: "split" if each rank has tokens of its own; "replicated" if all have the same ones.
    """
    if not isinstance(layer, MoE):
        raise TypeError(f"layer is a {type(layer).__name__} but must be a paddle_moe_ops.nn.MoE")
    if layer.sharding is not None:
        raise ValueError("layer is already sharded; load its state into a new layer with set_state_dicts")
    if group is None and dist.get_world_size() > 1:
        if not dist.is_initialized():
            raise ValueError("group is None but there is no default group; call paddle.distributed.init_parallel_env()")
        group = dist.get_group()
    sharding = Sharding.of(layer.whole, group, mode, tokens)
    if sharding is None:
        return layer
    stacks = {name: stack for name, stack in layer.expert_tensors().items() if name in sharding.cut_names}
    sharding.check_formats(
        layer.whole, (stack.format for stack in stacks.values() if isinstance(stack, QuantizedWeight))
    )
    kept = {}
    for name, stack in stacks.items():
        pieces = Pieces(layer, name, sharding.share)
        pieces.add(stack, layer.whole)
        kept[name] = pieces.result(layer.w1.place)
    layer.adopt_experts(kept, sharding)
    return layer


def set_state_dicts(model: paddle.nn.Layer, state_dicts: Iterable[Mapping[str, Any]]) -> tuple[list[str], list[str]]:
    """Like `model.set_state_dict`, for state saved at any degree and in either mode. Nothing is communicated.

    If anything is refused, the model is unchanged.

    Args:
        model: an MoE layer or any parent; sharded or whole.
        state_dicts: one of a whole model, or one from each rank of a group. They are read one at a time, so a generator
            keeps only one in memory. What is not sharded comes from the first.

    Returns:
        The missing keys and the unexpected ones.
    """
    if isinstance(state_dicts, Mapping):
        raise TypeError("state_dicts is one state_dict but must be a list of them, or another iterable")
    layers, shardings = _layers_by_prefix(model), shardings_in(model)
    state: dict[str, Any] = {}
    collected: dict[tuple[str, str], Pieces] = {}
    agreement = Agreement()
    for source in state_dicts:
        if not isinstance(source, Mapping):
            raise TypeError(f"state_dicts holds a {type(source).__name__} but must hold dictionaries")
        rest = dict(source)
        for prefix, layer in layers.items():
            held = _held_share(layer.whole, rest.pop(f"{prefix}shard_bounds", None))
            for name in (name for name in AXES if prefix + name in rest):
                if name in FACTORS and layer.lora is None:
                    raise ValueError(f"the state_dicts hold {prefix}{name} but the layer has none; call add_lora first")
                if (prefix, name) not in collected:
                    wanted = shardings[prefix].share if prefix in shardings else layer.whole
                    collected[prefix, name] = Pieces(layer, name, wanted)
                pieces = collected[prefix, name]
                stack = _stack(prefix + name, rest.pop(prefix + name), pieces.shape(held))
                if prefix in shardings and isinstance(stack, QuantizedWeight):
                    shardings[prefix].check_formats(layer.whole, [stack.format])
                pieces.add(stack, held)
                agreement.add_share(prefix + name, stack, held)
            for key in (prefix + name for name in layer.state_dict() if prefix + name in rest):
                agreement.add_whole(key, rest[key])
        state = rest | state
        del source, rest  # before the next is read
    if not state and not collected:
        raise ValueError("state_dicts is empty but must hold a state_dict")
    for (prefix, name), pieces in collected.items():
        stack = pieces.result(paddle.CPUPlace())
        state[prefix + name] = stack.data if isinstance(stack, QuantizedWeight) else stack
    require_others_fit(model, layers, state)
    agreement.warn()
    state |= {f"{prefix}shard_bounds": layers[prefix].shard_bounds for prefix in shardings}
    return model.set_state_dict(state)


def shardings_in(model: paddle.nn.Layer) -> dict[str, Sharding]:
    """Those of the sharded layers, by the prefix of their keys."""
    layers = _layers_by_prefix(model).items()
    return {prefix: layer.sharding for prefix, layer in layers if isinstance(layer.sharding, Sharding)}


def _layers_by_prefix(model: paddle.nn.Layer) -> dict[str, MoE]:
    """Found through the keys, since wrappers such as DataParallel leave their own name out of them."""
    if not isinstance(model, paddle.nn.Layer):
        raise TypeError(f"model is a {type(model).__name__} but must be a paddle.nn.Layer")
    layers = {id(layer.router.weight): layer for layer in model.sublayers(include_self=True) if isinstance(layer, MoE)}
    state = model.state_dict()
    return {
        key.removesuffix("router.weight"): layers[id(tensor)] for key, tensor in state.items() if id(tensor) in layers
    }


def _held_share(whole: Share, bounds: Any) -> Share:
    if bounds is None:
        return whole
    host.require_array(bounds, "shard_bounds")
    values = host.as_array(bounds).ravel().tolist()
    if len(values) == 4 and all(isinstance(value, int) for value in values):
        share = Share(range(*values[:2]), range(*values[2:]))
        if all(0 <= part.start < part.stop <= full.stop for part, full in zip(share, whole, strict=True)):
            return share
    raise ValueError(f"shard_bounds is {values} but must lie within the layer's, which are {whole.bounds}")


def _stack(key: str, value: Any, shape: list[int]) -> Stack:
    host.require_array(value, key)
    if dtype_name(value) == "uint8":
        return stored_weight(key, value, shape)
    return as_floats(value, key) if isinstance(value, np.ndarray) and dtype_name(value) != "int32" else value
