"""The routed experts' weights of a layer, which are parameters when plain and uint8 buffers when quantised."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import paddle

from paddle_moe_ops._library import traced_whole
from paddle_moe_ops.formats import FORMATS, QuantizedWeight
from paddle_moe_ops.nn._base import ExactBufferLayer, Load, drop_graphs_holding, load_in_progress
from paddle_moe_ops.nn._loading import (
    Array,
    StandIn,
    fill,
    require_fit,
    require_same_dtypes,
    stored_dtype,
    stored_weight,
)
from paddle_moe_ops.nn._parts import Router, create_matrix
from paddle_moe_ops.ops._arguments import dtype_name
from paddle_moe_ops.quant import host
from paddle_moe_ops.quant.metric import finite_floats

if TYPE_CHECKING:
    from paddle_moe_ops.distributed.sharding import Sharding

_EXPERT_WEIGHTS = ("w1", "w2")
# What a state_dict may hold for a layer, and the option that a layer needs to take it. smooth_scale follows its w2.
_KEYS = {
    **dict.fromkeys(("shard_bounds", "w1", "w2", "smooth_scale", "router.weight"), ""),
    **dict.fromkeys(("b1", "b2"), "expert_bias=True"),
    **dict.fromkeys(("shared.w1", "shared.w2"), "shared_intermediate_size"),
    "shared.gate": "shared_gate=True",
    "router.bias": "router_bias=True",
    "selection_bias": "selection_bias=True",
}
_Weight: TypeAlias = paddle.Tensor | QuantizedWeight


class ExpertWeightsLayer(ExactBufferLayer):
    """Holds w1 and w2. The router's weight, which is never quantised, tells the layer's device."""

    router: Router
    router_dtype: str | None
    _traced = False
    _sharding: "Sharding | None" = None

    def _create_expert_weights(
        self, w1_shape: list[int], w2_shape: list[int], attr: paddle.ParamAttr, dtype: str
    ) -> None:
        self._shapes = {"w1": w1_shape, "w2": w2_shape}
        self._formats: dict[str, str | None] = dict.fromkeys(_EXPERT_WEIGHTS)
        self._op_attributes: dict[str, list[int]] = {"w1": [], "w2": []}
        self.w1 = create_matrix(self, "w1", w1_shape, attr, dtype)
        self.w2 = create_matrix(self, "w2", w2_shape, attr, dtype)
        self.smooth_scale = None

    @property
    def dtype(self) -> str:
        """The dtype of the tokens, and of every parameter but those of a router with its own `router_dtype`."""
        own = self.parameters(include_sublayers=False)
        return dtype_name(own[0]) if own else host.numpy_type(self._dtype).name

    def expert_weights(self) -> tuple[_Weight, _Weight]:
        """w1 and w2 as `fused_moe` takes them. They share the layer's memory."""
        w1, w2 = (
            QuantizedWeight(format, self._shapes[name], getattr(self, name)) if format else getattr(self, name)
            for name, format in self._formats.items()
        )
        return w1, w2

    def set_expert_weights(self, w1: _Weight, w2: _Weight, smooth_scale: paddle.Tensor | None = None) -> None:
        """Replace w1 and w2 by copies of these, quantised or not. Plain ones must have the layer's dtype.

        `smooth_scale` belongs to its w2, so the layer's earlier one is dropped in any case.
        """
        factors = self._checked_smooth_scale(smooth_scale, getattr(w2, "format", None))
        self._check_weight("w1", w1)
        self._check_weight("w2", w2)
        if w2 is self.w1:  # which is about to be overwritten
            w2 = w2.clone()
        self._set_weight("w1", w1)
        self._set_weight("w2", w2)
        self._set_smooth_scale(factors)

    def _checked_smooth_scale(self, value: Any, w2_format: str | None) -> paddle.Tensor | None:
        """A float32 [E, I] copy on the layer's device."""
        if value is None:
            return None
        host.require_array(value, "smooth_scale")
        if not (w2_format and FORMATS[w2_format].quantizes_activations):
            raise ValueError("smooth_scale is given, so w2 must be quantised to w8a8 or fp8")
        experts, width, _ = self._shapes["w2"]
        if list(value.shape) not in ([experts, width], [experts, 1, width]):
            raise ValueError(f"smooth_scale has shape {list(value.shape)} but must have shape {[experts, width]}")
        factors = finite_floats(value, "smooth_scale").astype(np.float32).reshape(experts, width)
        return host.as_tensor(factors, self.router.weight.place)

    def _set_smooth_scale(self, factors: paddle.Tensor | None) -> None:
        if factors is not None:
            self._set_buffer("smooth_scale", factors)
        elif self.smooth_scale is not None:
            self._drop_graphs()
            del self.smooth_scale
            self.smooth_scale = None

    def _check_weight(self, name: str, weight: _Weight) -> None:
        if not isinstance(weight, paddle.Tensor | QuantizedWeight):
            raise TypeError(f"{name} is a {type(weight).__name__} but must be a paddle.Tensor or a QuantizedWeight")
        if list(weight.shape) != self._shapes[name]:
            raise ValueError(f"{name} has shape {list(weight.shape)} but must have shape {self._shapes[name]}")
        if isinstance(weight, QuantizedWeight):
            weight.check_headers(name)
        elif dtype_name(weight) != self.dtype:
            raise TypeError(f"{name} is {dtype_name(weight)} but must be {self.dtype}, like the layer")

    def _set_weight(self, name: str, weight: Array | QuantizedWeight) -> None:
        """Copy in a weight that has been checked."""
        place, dtype = self.router.weight.place, self.dtype
        if isinstance(weight, QuantizedWeight):
            self._set_buffer(name, host.as_tensor(host.as_array(weight.data), place))
            self._formats[name], self._op_attributes[name] = weight.format, weight.op_attribute
            self._dtype = dtype  # for when no parameter is left to tell it
        else:
            if self._formats[name]:
                self._drop_graphs()
                zeros = paddle.nn.initializer.Constant(0)
                setattr(self, name, self.create_parameter(self._shapes[name], dtype=dtype, default_initializer=zeros))
                self._formats[name], self._op_attributes[name] = None, []
            fill(getattr(self, name), weight)
        if self._sharding:
            self._sharding.mark(self)

    def _set_buffer(self, name: str, tensor: paddle.Tensor) -> None:
        self._drop_graphs()
        super()._set_buffer(name, tensor)

    @traced_whole
    def _note_tracing(self) -> None:
        if not paddle.in_dynamic_mode():
            self._traced = True

    def _drop_graphs(self) -> None:
        """A traced graph would go on running the tensors and formats that it saw."""
        if self._traced:
            drop_graphs_holding(self.router.weight)
            self._traced = False

    def _adopt(self, name: str, value: _Weight) -> None:
        """Make a tensor of the layer take over this one's memory and shape. A parameter keeps its identity."""
        if isinstance(value, QuantizedWeight):
            self._check_weight(name, value)
            self._set_weight(name, value)
            return
        target = self.state_dict()[name]
        if not target.stop_gradient:
            target.clear_gradient(False)
        target.get_tensor()._share_data_with(value.get_tensor())

    # What DataParallel broadcasts. Buffers cannot be marked like parameters: Paddle 2's take no attributes.
    def _obtain_parameters_buffers(
        self, destination: Any = None, include_sublayers: bool = True, structured_name_prefix: str = ""
    ) -> Any:
        tensors = super()._obtain_parameters_buffers(None, include_sublayers, structured_name_prefix)
        for name in (*self._sharding.cut_names, "shard_bounds") if self._sharding else ():
            if name in self._buffers:
                tensors.pop(structured_name_prefix + name, None)
        destination = {} if destination is None else destination
        destination.update(tensors)
        return destination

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
        if name in _EXPERT_WEIGHTS and stored_dtype(value) != "uint8":
            return list(value.shape) == self._shapes[name]
        if name in _EXPERT_WEIGHTS:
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
            if name in _EXPERT_WEIGHTS:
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
        if incoming != own and given.keys() & {*_EXPERT_WEIGHTS, "shard_bounds"}:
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
