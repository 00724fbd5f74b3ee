"""What an MoE layer accepts from a state_dict."""

from collections.abc import Callable, Mapping
from functools import partial
from operator import attrgetter
from typing import Any

import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops._paddle.dtypes import dtype_name
from paddle_moe_ops._paddle.state import ChecksLoads, Load, StandIn
from paddle_moe_ops.nn.axes import AXES, COMPANIONS, FACTORS, QUANTIZABLE
from paddle_moe_ops.nn.experts import Experts
from paddle_moe_ops.nn.matrices import ExpertMatrices, Loaders
from paddle_moe_ops.nn.stored import require_fit

SHARED_MATRICES = ("shared.w1", "shared.w2", "shared.row_order")
# What a state_dict may hold for a layer, and the option that a layer needs to take it.
KEYS = {
    **dict.fromkeys(("shard_bounds", *AXES, "router.weight"), ""),
    **dict.fromkeys(("b1", "b2"), "expert_bias=True"),
    **dict.fromkeys(SHARED_MATRICES, "shared_intermediate_size"),
    **dict.fromkeys(FACTORS, "add_lora"),
    "shared.gate": "shared_gate=True",
    "router.bias": "router_bias=True",
    "selection_bias": "selection_bias=True",
}


def stand_ins(layer: Experts, load: Load, prefix: str, tensors: Mapping[str, Any]) -> dict[str, StandIn | None]:
    """See `ChecksLoads`. The layer takes the form of what it loads, so a quantised model is not quantised again."""
    own = {name: attrgetter(name)(layer) if prefix + name in tensors else None for name in KEYS}
    keys = {name: prefix + name if load.by_key else getattr(own[name], "name", "") for name in KEYS}
    given = {name: load.state[key] for name, key in keys.items() if load.state.get(key) is not None}
    for name, value in given.items():
        host.require_array(value, f"{prefix}{name} in the state_dict")
    if load.skips_other_shapes:
        given = {name: value for name, value in given.items() if _has_room_for(layer, name, value, own[name])}
    _require_same_share(layer, given)
    loaders: Loaders = {}
    dropped: dict[str, None] = {}  # a companion follows its weight
    for start, holder in _holders(layer).items():
        part = {name.removeprefix(start): value for name, value in given.items() if name.startswith(start)}
        loaders |= {start + name: loader for name, loader in holder.expert_loaders(part, prefix + start).items()}
        dropped |= dict.fromkeys(prefix + start + COMPANIONS[name] for name in COMPANIONS if name in part)
    loaders |= {name: _filler(layer, name, prefix, given[name], own[name]) for name in given if name not in loaders}
    _check_other_layers(layer, load)
    return dropped | {prefix + name: StandIn(keys[name], list(given[name].shape), loaders[name]) for name in given}


def _holders(layer: Experts) -> dict[str, ExpertMatrices]:
    """The parts whose tensors may change their form, by the start of their keys."""
    return {"": layer} if layer.shared is None else {"": layer, "shared.": layer.shared}


def _has_room_for(layer: Experts, name: str, value: host.Array, own: paddle.Tensor | None) -> bool:
    for start, holder in _holders(layer).items():
        if name.removeprefix(start) in (*COMPANIONS, *COMPANIONS.values()):
            return holder.has_room_for(name.removeprefix(start), value)
    return list(value.shape) == getattr(own, "shape", None)


def _filler(layer: Experts, name: str, prefix: str, value: host.Array, own: paddle.Tensor | None) -> Callable[[], None]:
    if own is None:
        raise ValueError(f"the state_dict holds {prefix}{name} but the layer has none; build it with {KEYS[name]}")
    in_router = name.startswith("router.")
    may_widen = name in ("selection_bias", *FACTORS) or (in_router and layer.router_dtype is not None)
    hint = f"; to keep it, build the layer with router_dtype={dtype_name(value)!r}" if in_router else ""
    require_fit(f"{prefix}{name} in the state_dict", value, own.shape, dtype_name(own), may_widen, hint)
    return partial(host.fill, own, value)


def _require_same_share(layer: Experts, given: Mapping[str, host.Array]) -> None:
    """Another rank's experts have the right shapes."""
    incoming = host.as_array(given["shard_bounds"]).tolist() if "shard_bounds" in given else None
    own = layer.sharding.share.bounds if layer.sharding else None
    if incoming != own and given.keys() & {*QUANTIZABLE, "shard_bounds"}:
        theirs, ours = (f"the shard {bounds}" if bounds else "a whole layer" for bounds in (incoming, own))
        raise ValueError(f"the state_dict holds {theirs} but this is {ours}; load it with distributed.set_state_dicts")


def _check_other_layers(layer: Experts, load: Load) -> None:
    """Paddle finds a wrong dtype only when earlier layers have changed. So the last MoE layer checks them all."""
    layers = [each for each in load.model.sublayers(include_self=True) if isinstance(each, ChecksLoads)]
    if not layers or layer is not layers[-1]:
        return
    ours = {id(tensor) for each in layers for tensor in (*each.parameters(), *each.buffers())}
    for key, tensor in (*load.model.named_parameters(), *load.model.named_buffers()):
        key = key if load.by_key else tensor.name
        value = load.state.get(key)
        if id(tensor) not in ours and isinstance(value, host.Array) and list(value.shape) == tensor.shape:
            require_fit(f"{key} in the state_dict", value, tensor.shape, dtype_name(tensor))
