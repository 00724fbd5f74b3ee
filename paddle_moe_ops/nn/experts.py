"""The routed experts. Sharding, loading, calibration and the PaddleFormers patch use only what is public here."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol, TypeAlias

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops._paddle.dtypes import dtype_name
from paddle_moe_ops._paddle.layer import ExactBufferLayer
from paddle_moe_ops._paddle.load_hook import guard_smooth_scale
from paddle_moe_ops.formats import FORMATS, QuantizedWeight
from paddle_moe_ops.nn.axes import AXES, QUANTIZABLE, Share
from paddle_moe_ops.nn.stored import require_fit, require_like, stored_weight
from paddle_moe_ops.ops.activations import Activation, find_kind, name_and_bits
from paddle_moe_ops.ops.arguments import flag, integer
from paddle_moe_ops.ops.fused_moe import Options, run_fused_moe
from paddle_moe_ops.ops.signature import Tensors
from paddle_moe_ops.quant.metric import finite_floats

Weight: TypeAlias = paddle.Tensor | QuantizedWeight


class Sharding(Protocol):
    """What the experts need of the way in which they are spread over a group."""

    mode: str
    share: Share
    cut_names: tuple[str, ...]  # the tensors that differ from rank to rank, where they exist

    def mark(self, parameters: list[paddle.Tensor]) -> None: ...

    def run(self, layer: "Experts", x: paddle.Tensor, weights: paddle.Tensor, ids: paddle.Tensor) -> paddle.Tensor: ...


class Experts(ExactBufferLayer):
    """Holds the tensors of `AXES` under those names, or None. A quantised weight is a uint8 buffer.

    It is a base class and no sublayer, so that they are keys of the layer itself. A subclass creates w1, w2, b1 and b2.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        activation: str | Activation,
        gated: bool,
        dtype: str,
    ) -> None:
        super().__init__(dtype=dtype)
        self.hidden_size = integer("hidden_size", hidden_size)
        self.intermediate_size = integer("intermediate_size", intermediate_size)
        self.num_experts, self.activation, self.gated = num_experts, activation, flag("gated", gated)
        if (kind := find_kind(name_and_bits(activation)[0])).needs_gate and not gated:
            raise ValueError(f"gated is False but must be True for the activation {kind.name}")
        self.whole = Share(range(num_experts), range(self.intermediate_size))
        self.sharding: Sharding | None = None
        self.smooth_scale = self.expert_mask = None
        self._shapes = {name: self.expert_shape(name) for name in AXES}
        self._formats: dict[str, str | None] = dict.fromkeys(QUANTIZABLE)
        self._op_attributes: dict[str, list[int]] = {name: [] for name in QUANTIZABLE}

    @property
    def dtype(self) -> str:
        """The dtype of the tokens, and of every parameter but those of a router with its own `router_dtype`."""
        own = self.parameters(include_sublayers=False)
        return dtype_name(own[0]) if own else host.numpy_type(self._dtype).name

    def expert_shape(self, name: str, share: Share | None = None) -> list[int]:
        """The shape of a share of this tensor before quantisation; by default, of the layer's own share."""
        experts, channels = map(len, share or (self.sharding.share if self.sharding else self.whole))
        halves = 2 if self.gated and AXES[name].halves else 1
        sizes = {"expert": experts, "hidden": self.hidden_size, "channel": halves * channels}
        return [sizes[axis] for axis in AXES[name].names]

    def expert_tensors(self) -> dict[str, Weight]:
        """Those that the layer has, as `fused_moe` takes them. They share the layer's memory."""
        return {name: self._weight(name) for name in AXES if getattr(self, name) is not None}

    def expert_weights(self) -> tuple[Weight, Weight]:
        """w1 and w2 of `expert_tensors`."""
        return self._weight("w1"), self._weight("w2")

    def run_experts(
        self, x: paddle.Tensor, weights: paddle.Tensor, ids: paddle.Tensor, adds_b2: bool = True
    ) -> paddle.Tensor:
        """`fused_moe` on the layer's own share, with no communication."""
        self._note_tracing()
        b2 = self.b2 if adds_b2 else None
        tensors = Tensors(
            x, self.w1, self.w2, weights, ids, self.b1, b2, self.expert_mask, smooth_scale=self.smooth_scale
        )
        name, bits = name_and_bits(self.activation)
        return run_fused_moe(tensors, Options(name, bits, self._op_attributes["w1"], self._op_attributes["w2"]))

    def set_expert_weights(self, w1: Weight, w2: Weight, smooth_scale: paddle.Tensor | None = None) -> None:
        """Replace w1 and w2 by copies of these, quantised or not. Plain ones must have the layer's dtype.

        `smooth_scale` belongs to its w2, so the layer's earlier one is dropped in any case.
        """
        factors = _checked_factors(smooth_scale, getattr(w2, "format", None), self._shapes["smooth_scale"])
        require_like("w1", w1, self._shapes["w1"], self.dtype)
        require_like("w2", w2, self._shapes["w2"], self.dtype)
        if w2 is self.w1:  # which is about to be overwritten
            w2 = w2.clone()
        self._copy_in("w1", w1)
        self._copy_in("w2", w2)
        self._set_smooth_scale(factors)

    def adopt_experts(self, tensors: Mapping[str, Weight], sharding: Sharding | None = None) -> None:
        """Take over the memory of these tensors, but for `smooth_scale`, which is copied. A parameter stays itself.

        With a `sharding`, they are its share, and the layer is sharded from now on. If one is refused, nothing changes.
        """
        shapes = {name: self.expert_shape(name, sharding.share if sharding else None) for name in AXES}
        weights = dict(tensors)
        w2_format = getattr(weights["w2"], "format", None) if "w2" in weights else self._formats["w2"]
        factors = _checked_factors(weights.pop("smooth_scale", None), w2_format, shapes["smooth_scale"])
        for name, weight in weights.items():
            if name not in AXES or getattr(self, name) is None:
                raise ValueError(f"tensors holds {name} but the layer's experts have none")
            require_like(name, weight, shapes[name], self.dtype, AXES[name].quantizable)
        self._drop_graphs()
        self._shapes, self.sharding = shapes, sharding or self.sharding
        for name, weight in weights.items():
            if isinstance(weight, QuantizedWeight):
                self._set_quantized(name, weight, host.contiguous(weight.data).detach())
            else:
                host.share_memory(self._plain(name), weight)
        if "w2" in tensors or factors is not None:
            self._set_smooth_scale(factors)
        if sharding:
            self._set_buffer("shard_bounds", host.as_tensor(np.array(sharding.share.bounds, np.int32), self.w1.place))
            if sharding.mode == "expert":
                mask = np.isin(self.whole.experts, sharding.share.experts).astype(np.int32)
                self._set_buffer("expert_mask", host.as_tensor(mask, self.w1.place), persistable=False)
        self._mark_shards()

    def expert_loaders(self, state: Mapping[str, Any], prefix: str) -> dict[str, Callable[[], None]]:
        """For each tensor in `state` that may change the layer's form, a function that loads it and cannot refuse."""
        loaders: dict[str, Callable[[], None]] = {}
        formats = dict(self._formats)
        for name in (name for name in QUANTIZABLE if name in state):
            value = state[name]
            if dtype_name(value) == "uint8":
                value = stored_weight(prefix + name, value, self._shapes[name])
            else:
                require_fit(f"{prefix}{name} in the state_dict", value, self._shapes[name], self.dtype)
            formats[name] = getattr(value, "format", None)
            loaders[name] = partial(self._load_weight, name, value, keeps_smooth_scale="smooth_scale" in state)
        if "smooth_scale" in state:
            factors = _checked_factors(state["smooth_scale"], formats["w2"], self._shapes["smooth_scale"])
            loaders["smooth_scale"] = partial(self._load_smooth_scale, factors)
        return loaders

    def _weight(self, name: str) -> Weight:
        format, tensor = self._formats.get(name), getattr(self, name)
        return QuantizedWeight(format, self._shapes[name], tensor) if format else tensor

    def _copy_in(self, name: str, weight: host.Array | QuantizedWeight) -> None:
        if isinstance(weight, QuantizedWeight):
            self._set_quantized(name, weight, host.as_tensor(host.as_array(weight.data), self.w1.place))
        else:
            host.fill(self._plain(name), weight)
        self._mark_shards()

    def _set_quantized(self, name: str, weight: QuantizedWeight, data: paddle.Tensor) -> None:
        self._dtype = self.dtype  # for when no parameter is left to tell it
        self._set_buffer(name, data)
        self._formats[name], self._op_attributes[name] = weight.format, weight.op_attribute
        if FORMATS[weight.format].quantizes_activations:
            guard_smooth_scale()

    def _plain(self, name: str) -> paddle.Tensor:
        """The parameter of this name, which replaces any quantised weight."""
        if self._formats.get(name):
            self._drop_graphs()
            zeros = paddle.nn.initializer.Constant(0)
            setattr(self, name, self.create_parameter(self._shapes[name], dtype=self.dtype, default_initializer=zeros))
            self._formats[name], self._op_attributes[name] = None, []
        return getattr(self, name)

    def _set_smooth_scale(self, factors: np.ndarray | None) -> None:
        if factors is not None or self.smooth_scale is not None:
            self._set_buffer("smooth_scale", None if factors is None else host.as_tensor(factors, self.w2.place))

    # These two keep a tensor's memory where they can, since a CUDA graph may hold it.
    def _load_weight(self, name: str, value: host.Array | QuantizedWeight, keeps_smooth_scale: bool) -> None:
        if isinstance(value, QuantizedWeight) and value.op_attribute == self._op_attributes[name]:
            host.fill(getattr(self, name), value.data)
        else:
            self._copy_in(name, value)
        if name == "w2" and not keeps_smooth_scale:
            self._set_smooth_scale(None)

    def _load_smooth_scale(self, factors: np.ndarray | None) -> None:
        if self.smooth_scale is None:
            self._set_smooth_scale(factors)
        else:
            host.fill(self.smooth_scale, factors)

    def _mark_shards(self) -> None:
        if self.sharding:
            named = self.named_parameters(include_sublayers=False)
            self.sharding.mark([parameter for name, parameter in named if name in self.sharding.cut_names])
            self._rank_buffers = (*self.sharding.cut_names, "shard_bounds")


def _checked_factors(smooth_scale: Any, w2_format: str | None, shape: list[int]) -> np.ndarray | None:
    """A float32 [E, I] copy."""
    if smooth_scale is None:
        return None
    host.require_array(smooth_scale, "smooth_scale")
    if not (w2_format and FORMATS[w2_format].quantizes_activations):
        raise ValueError("smooth_scale is given, so w2 must be quantised to w8a8 or fp8")
    if list(smooth_scale.shape) not in (shape, [shape[0], 1, shape[1]]):
        raise ValueError(f"smooth_scale has shape {list(smooth_scale.shape)} but must have shape {shape}")
    return finite_floats(smooth_scale, "smooth_scale").astype(np.float32).reshape(shape)
