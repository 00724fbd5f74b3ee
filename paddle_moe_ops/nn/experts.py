"""The routed experts. Sharding, loading, calibration and the PaddleFormers patch use only what is public here."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Protocol

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops.formats import FORMATS, QuantizedWeight
from paddle_moe_ops.nn.axes import AXES, FACTORS, Share
from paddle_moe_ops.nn.matrices import ExpertMatrices, Loaders, Weight
from paddle_moe_ops.nn.row_order import checked_order, pairs_in_order, sum_pairs
from paddle_moe_ops.nn.stored import require_like
from paddle_moe_ops.ops.activations import Activation, find_kind, name_and_bits
from paddle_moe_ops.ops.arguments import flag, integer
from paddle_moe_ops.ops.fused_call import Options, run_fused_moe
from paddle_moe_ops.ops.fused_moe import LoRA
from paddle_moe_ops.ops.signature import Tensors
from paddle_moe_ops.quant.metric import finite_floats


class Sharding(Protocol):
    """What the experts need of the way in which they are spread over a group."""

    mode: str
    share: Share
    cut_names: tuple[str, ...]  # the tensors that differ from rank to rank, where they exist

    def mark(self, parameters: list[paddle.Tensor]) -> None: ...

    def run(self, layer: "Experts", x: paddle.Tensor, weights: paddle.Tensor, ids: paddle.Tensor) -> paddle.Tensor: ...


class Experts(ExpertMatrices):
    """Holds the tensors of `AXES` under those names, or None.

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
        super().__init__(activation, dtype)
        self.hidden_size = integer("hidden_size", hidden_size)
        self.intermediate_size = integer("intermediate_size", intermediate_size)
        self.num_experts, self.gated = num_experts, flag("gated", gated)
        if (kind := find_kind(name_and_bits(activation)[0])).needs_gate and not gated:
            raise ValueError(f"gated is False but must be True for the activation {kind.name}")
        self.whole = Share(range(num_experts), range(self.intermediate_size))
        self.sharding: Sharding | None = None
        self.smooth_scale = self.expert_mask = None
        self.lora: Any = None  # see TunableExperts
        self._shapes = {name: self.expert_shape(name) for name in AXES}

    def expert_shape(self, name: str, share: Share | None = None) -> list[int]:
        """The shape of a share of this tensor before quantisation; by default, of the layer's own share."""
        experts, channels = map(len, share or (self.sharding.share if self.sharding else self.whole))
        halves = 2 if self.gated and AXES[name].halves else 1
        sizes = {"expert": experts, "hidden": self.hidden_size, "channel": halves * channels}
        sizes |= {} if self.lora is None else self.lora.ranks
        return [sizes.get(axis, 0) for axis in AXES[name].names]

    def expert_tensors(self) -> dict[str, Weight]:
        """Those that the layer has, as `fused_moe` takes them. They share the layer's memory."""
        return {name: self._weight(name) for name in AXES if self._has(name)}

    def op_arguments(
        self, x: paddle.Tensor, weights: Any, ids: Any, adds_b2: bool = True, lora: LoRA | None = None
    ) -> tuple[Tensors, Options]:
        """Those of the layer's own share. `lora` stands in for its own adapters."""
        (name, bits), (w1_format, w2_format) = name_and_bits(self.activation), self.op_formats()
        b2 = self.b2 if adds_b2 else None
        routed = x, self.w1, self.w2, weights, ids, self.b1, b2, self.expert_mask, None, None, self.smooth_scale
        if self.lora is None and lora is None:
            return Tensors(*routed), Options(name, bits, w1_format, w2_format)
        a1, b1, a2, b2, scale = self.lora.factors() if lora is None else lora
        return Tensors(*routed, a1, b1, a2, b2), Options(name, bits, w1_format, w2_format, None, scale)

    def run_experts(
        self,
        x: paddle.Tensor,
        weights: paddle.Tensor,
        ids: paddle.Tensor,
        adds_b2: bool = True,
        lora: LoRA | None = None,
    ) -> paddle.Tensor:
        """`fused_moe` on the layer's own share, with no communication."""
        tensors, options = self.op_arguments(x, weights, ids, adds_b2, lora)
        if self.row_order is None:
            return self.run_op(tensors, options)
        pairs = pairs_in_order(tensors, self.row_order, self.sharding.share.experts.start if self.sharding else 0)
        return sum_pairs(self.run_op(pairs, options))

    def set_expert_weights(self, w1: Weight, w2: Weight, smooth_scale: paddle.Tensor | None = None) -> None:
        """Replace w1 and w2 by copies of these, quantised or not. Plain ones must have the layer's dtype.

        `smooth_scale` belongs to its w2, so the layer's earlier one is dropped in any case.
        """
        if self.row_order is not None:  # neither keeping nor dropping it would suit every w1
            raise ValueError(
                "the layer's w1 has a row_order; to replace its weights, load it with keep_quantized=False"
            )
        factors = _checked_factors(smooth_scale, getattr(w2, "format", None), self._shapes["smooth_scale"])
        require_like("w1", w1, self._shapes["w1"], self.dtype)
        require_like("w2", w2, self._shapes["w2"], self.dtype)
        if w2 is self.w1:  # which is about to be overwritten
            w2 = w2.clone()
        self._copy_in("w1", w1)
        self._copy_in("w2", w2)
        self._set_companion("smooth_scale", factors)

    def adopt_experts(self, tensors: Mapping[str, Weight], sharding: Sharding | None = None) -> None:
        """Take over the memory of these tensors, but for COMPANIONS, which are copied. A parameter stays itself.

        With a `sharding`, they are its share, and the layer is sharded from now on. If one is refused, nothing changes.
        """
        shapes = {name: self.expert_shape(name, sharding.share if sharding else None) for name in AXES}
        weights = dict(tensors)
        w2_format = getattr(weights["w2"], "format", None) if "w2" in weights else self._formats["w2"]
        factors = _checked_factors(weights.pop("smooth_scale", None), w2_format, shapes["smooth_scale"])
        if (order := weights.pop("row_order", None)) is not None:
            w1_format = getattr(weights["w1"], "format", None) if "w1" in weights else self._formats["w1"]
            order = checked_order("row_order", order, w1_format, shapes["row_order"])
        for name, weight in weights.items():
            if name not in AXES or not self._has(name):
                raise ValueError(f"tensors holds {name} but the layer's experts have none")
            require_like(
                name, weight, shapes[name], "float32" if name in FACTORS else self.dtype, AXES[name].quantizable
            )
        self._drop_graphs()
        self._shapes, self.sharding = shapes, sharding or self.sharding
        for name, weight in weights.items():
            self._adopt(name, weight)
        if "w2" in tensors or factors is not None:
            self._set_companion("smooth_scale", factors)
        if order is not None:
            self._set_companion("row_order", order)
        if sharding:
            self._set_buffer("shard_bounds", host.as_tensor(np.array(sharding.share.bounds, np.int32), self.w1.place))
            if sharding.mode == "expert":
                mask = np.isin(self.whole.experts, sharding.share.experts).astype(np.int32)
                self._set_buffer("expert_mask", host.as_tensor(mask, self.w1.place), persistable=False)
        self._mark_shards()

    def expert_loaders(self, state: Mapping[str, Any], prefix: str) -> Loaders:
        loaders = super().expert_loaders(state, prefix)
        if "smooth_scale" in state:
            w2_format, shape = self._format_after("w2", state), self._shapes["smooth_scale"]
            factors = _checked_factors(state["smooth_scale"], w2_format, shape)
            loaders["smooth_scale"] = partial(self._load_companion, "smooth_scale", factors)
        return loaders

    def run_op(self, tensors: Tensors, options: Options) -> paddle.Tensor:
        """The step of `run_experts` that a subclass may replace. The tokens' channels are in w1's order by now."""
        return run_fused_moe(tensors, options)

    def _has(self, name: str) -> bool:
        return (self.lora if name in FACTORS else getattr(self, name)) is not None

    def _copy_in(self, name: str, weight: host.Array | QuantizedWeight) -> None:
        super()._copy_in(name, weight)
        self._mark_shards()

    def _mark_shards(self) -> None:
        if self.sharding:
            named = self.named_parameters()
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
