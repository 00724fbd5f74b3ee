"""What an MoE layer accepts from a state_dict. `_loading` tells how it stays unchanged if it refuses."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops._paddle.dtypes import dtype_name
from paddle_moe_ops.formats import QuantizedWeight
from paddle_moe_ops.nn._base import Load, load_in_progress
from paddle_moe_ops.nn._expert_weights import EXPERT_WEIGHTS, ExpertWeightsLayer
from paddle_moe_ops.nn._loading import (
    Array,
    StandIn,
    fill,
    require_fit,
    require_same_dtypes,
    stored_dtype,
    stored_weight,
)

# What a state_dict may hold for a layer, and the option that a layer needs to take it. smooth_scale follows its w2.
_KEYS = {
    **dict.fromkeys(("shard_bounds", "w1", "w2", "smooth_scale", "router.weight"), ""),
    **dict.fromkeys(("b1", "b2"), "expert_bias=True"),
    **dict.fromkeys(("shared.w1", "shared.w2"), "shared_intermediate_size"),
    "shared.gate": "shared_gate=True",
    "router.bias": "router_bias=True",
    "selection_bias": "selection_bias=True",
}


class LoadingLayer(ExpertWeightsLayer):
    """Takes the form of the weights that it loads, so a quantised model loads without being quantised again."""

    router_dtype: str | None

    # Reached by a parent's loaders too. Paddle would skip a tensor of another shape with only a warning.
    def _state_dict_impl(
        self,
        destination: Any = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        prefix, load = structured_name_prefix, load_in_progress()
        tensors = super()._state_dict_impl(destination, include_sublayers, prefix, *arguments, **keywords)
        if load is None or not paddle.in_dynamic_mode():
            return tensors
        own = {name: attrgetter(name)(self) if prefix + name in tensors else None for name in _KEYS}
        keys = {name: prefix + name if load.by_key else getattr(own[name], "name", "") for name in _KEYS}
        given = {name: load.state[key] for name, key in keys.items() if load.state.get(key) is not None}
        for name, value in given.items():
            host.require_array(value, f"{prefix}{name} in the state_dict")
        if load.skips_other_shapes:
            given = {name: value for name, value in given.items() if self._has_room_for(name, value, own[name])}
        if "w2" in given:
            for collected in (tensors, destination or {}):  # which are two in Paddle 2
                collected.pop(prefix + "smooth_scale", None)
        for name, write in self._checked_writes(given, own, prefix).items():
            tensors[prefix + name] = StandIn(keys[name], list(given[name].shape), write)
        self._check_other_layers(load)
        return tensors

    def _has_room_for(self, name: str, value: Array, own: paddle.Tensor | None) -> bool:
        if name in EXPERT_WEIGHTS and stored_dtype(value) != "uint8":
            return list(value.shape) == self._shapes[name]
        if name in EXPERT_WEIGHTS:
            try:
                return bool(stored_weight(name, value, self._shapes[name]))
            except ValueError:
                return False
        shape = self._shapes["w2"][:2] if name == "smooth_scale" else getattr(own, "shape", None)
        return list(value.shape) == shape

    def _checked_writes(
        self, given: dict[str, Array], own: dict[str, paddle.Tensor | None], prefix: str
    ) -> dict[str, Callable[[], None]]:
        """For each given tensor, a function that loads it and has nothing left to refuse."""
        self._require_same_share(given)
        writes: dict[str, Callable[[], None]] = {}
        w2_format = self._formats["w2"]
        for name, value in given.items():
            key, target = prefix + name, own[name]
            if name in EXPERT_WEIGHTS:
                if stored_dtype(value) == "uint8":
                    value = stored_weight(key, value, self._shapes[name])
                else:
                    require_fit(key, value, self._shapes[name], self.dtype)
                w2_format = getattr(value, "format", None) if name == "w2" else w2_format
                writes[name] = partial(self._load_weight, name, value, keeps_smooth_scale="smooth_scale" in given)
            elif name == "smooth_scale":
                writes[name] = partial(self._load_smooth_scale, self._checked_smooth_scale(value, w2_format))
            elif target is None:
                raise ValueError(f"the state_dict holds {key} but the layer has none; build it with {_KEYS[name]}")
            else:
                exact = name == "selection_bias" or (name.startswith("router.") and self.router_dtype is not None)
                hint = f"; to keep it, build the layer with router_dtype={stored_dtype(value)!r}"
                require_fit(key, value, target.shape, dtype_name(target), exact, hint * name.startswith("router."))
                writes[name] = partial(fill, target, value)
        return writes

    def _require_same_share(self, given: dict[str, Array]) -> None:
        """Another rank's experts have the right shapes."""
        incoming = host.as_array(given["shard_bounds"]).tolist() if "shard_bounds" in given else None
        own = self._sharding and self._sharding.share.bounds
        if incoming != own and given.keys() & {*EXPERT_WEIGHTS, "shard_bounds"}:
            theirs, ours = (f"the shard {bounds}" if bounds else "a whole layer" for bounds in (incoming, own))
            raise ValueError(
                f"the state_dict holds {theirs} but this is {ours}; load it with distributed.set_state_dicts"
            )

    def _check_other_layers(self, load: Load) -> None:
        """The model's last MoE layer does this for all."""
        layers = [layer for layer in load.model.sublayers(include_self=True) if isinstance(layer, ExpertWeightsLayer)]
        if layers and self is layers[-1]:
            ours = {id(tensor) for layer in layers for tensor in (*layer.parameters(), *layer.buffers())}
            named = (*load.model.named_parameters(), *load.model.named_buffers())
            others = {key if load.by_key else tensor.name: tensor for key, tensor in named if id(tensor) not in ours}
            require_same_dtypes(others, load.state)

    def _load_weight(self, name: str, value: Array | QuantizedWeight, keeps_smooth_scale: bool) -> None:
        if isinstance(value, QuantizedWeight) and value.op_attribute == self._op_attributes[name]:
            fill(getattr(self, name), value.data)  # it keeps its memory, which a CUDA graph may hold
        else:
            self._set_weight(name, value)
        if name == "w2" and not keeps_smooth_scale:
            self._set_smooth_scale(None)

    def _load_smooth_scale(self, factors: paddle.Tensor) -> None:
        if self.smooth_scale is None:
            self._set_smooth_scale(factors)
        else:
            fill(self.smooth_scale, factors)
