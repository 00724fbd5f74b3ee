"""The Mixture-of-Experts layer."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops._paddle.dtypes import dtype_name
from paddle_moe_ops._paddle.layer import Unallocated
from paddle_moe_ops._paddle.recompute import HiddenRouting, prepare_recompute
from paddle_moe_ops._paddle.state import ChecksLoads, Load, StandIn
from paddle_moe_ops._paddle.tracing import eager_under_sot
from paddle_moe_ops.nn.axes import AXES, COMPANIONS
from paddle_moe_ops.nn.block import fits_one_op, is_still, run_as_one_op
from paddle_moe_ops.nn.encoding import EncodingOptions
from paddle_moe_ops.nn.experts import Sharding
from paddle_moe_ops.nn.lora import TunableExperts
from paddle_moe_ops.nn.matrices import Weight
from paddle_moe_ops.nn.parts import Router, SharedExpert, create_matrix
from paddle_moe_ops.nn.quantizing import adopt_quantized, quantize_experts, wanted_formats
from paddle_moe_ops.nn.state import KEYS, SHARED_MATRICES, stand_ins
from paddle_moe_ops.nn.stored import require_like
from paddle_moe_ops.ops.activations import Activation
from paddle_moe_ops.ops.arguments import choice, constant, finite, flag, float_name, integer
from paddle_moe_ops.ops.losses import check_logits, count_pairs
from paddle_moe_ops.ops.route import GROUP_SCORES, MAX_EXPERTS, MAX_TOP_K, SCORINGS, route

_Layer = TypeVar("_Layer", bound="MoE")


class Routing(NamedTuple):
    """What the router decided. The leading axes are those of the tokens."""

    logits: paddle.Tensor  # [..., E] float32, without the selection bias; has a gradient
    weights: paddle.Tensor  # [..., k] float32; has a gradient
    ids: paddle.Tensor  # [..., k] int32, best first
    counts: paddle.Tensor  # [E] int32: each expert's tokens, without those that token_mask leaves out


@eager_under_sot  # which would turn a named tuple of its own making into a plain one, at a break or on returning it
def _routing(*fields: paddle.Tensor) -> Routing:
    routing = Routing(*fields)
    return cast(Routing, HiddenRouting(routing)) if prepare_recompute() else routing


class MoE(ChecksLoads, TunableExperts):
    """A router, its experts and optionally a shared expert: [..., hidden_size] to [..., hidden_size].

    Args:
        hidden_size: H, the width of a token.
        intermediate_size: I, the width inside one expert.
        num_experts: E.
        top_k: experts per token.
        activation: as in `fused_moe`; the shared expert uses it too.
        gated: whether w1 has a gate half and an up half.
        scoring, renormalize, num_groups, top_groups, group_score, scale: as in `route`.
        selection_bias: add a float32 buffer [E] of zeros, which steers the choice of experts.
        router_bias: add a bias to the logits.
        expert_bias: add b1 and b2.
        shared_intermediate_size: the width of an expert that every token visits, or 0 for none.
        shared_gate: weight that expert by sigmoid(x @ shared.gate).
        weight_attr: a ParamAttr or an initializer for every matrix. Xavier-uniform by default.
        dtype: float32, float16 or bfloat16. Paddle's default dtype by default.
        router_dtype: such as "float32": the router's weight and bias have it, and casts of the layer leave them alone.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        activation: str | Activation = "silu",
        gated: bool = True,
        scoring: str = "softmax",
        renormalize: bool = True,
        num_groups: int = 1,
        top_groups: int = 1,
        group_score: str = "top2",
        scale: float = 1.0,
        selection_bias: bool = False,
        router_bias: bool = False,
        expert_bias: bool = False,
        shared_intermediate_size: int = 0,
        shared_gate: bool = False,
        weight_attr: Any = None,
        dtype: Any = None,
        router_dtype: Any = None,
    ) -> None:
        dtype, attr = checked_dtype(dtype), _checked_attr(weight_attr)
        experts = integer("num_experts", num_experts, 1, MAX_EXPERTS)
        super().__init__(hidden_size, intermediate_size, experts, activation, gated, dtype)
        shared = integer("shared_intermediate_size", shared_intermediate_size, 0)
        if flag("shared_gate", shared_gate) and not shared:
            raise ValueError("shared_gate is True but there is no shared expert; set shared_intermediate_size")
        self.top_k, self.num_groups, self.top_groups = checked_choice(experts, top_k, num_groups, top_groups)
        self.scoring = SCORINGS[choice("scoring", scoring, SCORINGS)]
        self.group_score = GROUP_SCORES[choice("group_score", group_score, GROUP_SCORES)]
        self.router_dtype = None if router_dtype is None else float_name("router_dtype", router_dtype)
        self.renormalize, self.scale = flag("renormalize", renormalize), finite("scale", scale)

        hidden, halves = self.hidden_size, 2 if gated else 1
        self.router = Router(
            hidden, experts, flag("router_bias", router_bias), attr, self.router_dtype or dtype, bool(self.router_dtype)
        )
        self.w1 = create_matrix(self, "w1", self.expert_shape("w1"), attr, dtype)
        self.w2 = create_matrix(self, "w2", self.expert_shape("w2"), attr, dtype)
        self.b1 = self.b2 = self.selection_bias = self.shared = None
        if flag("expert_bias", expert_bias):
            self.b1 = self.create_parameter(self.expert_shape("b1"), dtype=dtype, is_bias=True)
            self.b2 = self.create_parameter(self.expert_shape("b2"), dtype=dtype, is_bias=True)
        if flag("selection_bias", selection_bias):
            self._set_buffer("selection_bias", paddle.to_tensor(np.zeros(experts, np.float32)))
        if shared:
            self.shared = SharedExpert(
                [hidden, halves * shared], [shared, hidden], activation, shared_gate, attr, dtype
            )

    @classmethod
    def from_weights(
        cls: type[_Layer], weights: Mapping[str, Weight], *sizes: int, sharding: Sharding | None = None, **options: Any
    ) -> _Layer:
        """Build a layer that shares these tensors' memory. No experts are allocated, initialised or copied.

        Args:
            weights: every tensor of the layer, by its key in the state_dict. Each w1 and w2 may be a QuantizedWeight.
            sizes, options: the constructor's arguments, without `weight_attr`.
            sharding: how the layer is spread over a group, if the experts' tensors are one rank's share.
        """
        layer = cls(*sizes, **options, weight_attr=Unallocated())  # type: ignore[misc]
        own = {key: tensor for key, tensor in layer.state_dict().items() if key in KEYS}  # a subclass may have more
        optional = {*COMPANIONS.values(), *(["shared.row_order"] if layer.shared is not None else [])}
        if weights.keys() - optional != own.keys():
            raise ValueError(
                f"weights holds {sorted(weights)} but must hold {sorted(own)}, for a layer of these options"
            )
        for key in own.keys() - {*AXES, *SHARED_MATRICES}:
            require_like(key, weights[key], own[key].shape, dtype_name(own[key]), quantizable=False)
            host.share_memory(own[key], weights[key])
        if layer.shared is not None:
            layer.shared.adopt(weights)
        layer.adopt_experts({name: weights[name] for name in AXES if name in weights}, sharding)
        return layer

    @classmethod
    def from_pretrained(
        cls,
        checkpoint: str | os.PathLike[str],
        layer: int,
        *,
        dtype: Any = None,
        revision: str | None = None,
        k_order: str | None = None,
        keep_quantized: bool | None = None,
        group: Any = None,
        mode: str = "expert",
        tokens: str = "split",
    ) -> "MoE":
        """Load one MoE block of a safetensors checkpoint onto the current device. Needs the `models` extra.

        Args:
            checkpoint: a folder, or a name on the Hugging Face hub, from which only the needed shards are fetched.
            layer: the decoder layer's number, from 0, as in the tensors' names.
            dtype: float32, float16 or bfloat16. By default the stored experts' or, if they are quantised, the config's.
            revision: a commit, branch or tag of a checkpoint on the hub. The latest commit by default.
            k_order: "natural" or "permuted", for wint2 weights whose checkpoint does not state their row order.
            keep_quantized: whether quantised experts stay packed, or are dequantised to parameters. By default block
                fp8 and gpt-oss's MXFP4 are dequantised, and all else stays packed.
            group, mode, tokens: as in `distributed.shard`. With a group, only this rank's share is read.
        """
        # Imported here because they build on this module, and need optional packages.
        from paddle_moe_ops.checkpoint.load import load_layer
        from paddle_moe_ops.checkpoint.reader import Checkpoint
        from paddle_moe_ops.checkpoint.stored_layer import StoredLayer

        keep = None if keep_quantized is None else flag("keep_quantized", keep_quantized)
        stored = StoredLayer(Checkpoint(checkpoint, revision=revision), layer, keep)
        return load_layer(cls, stored, dtype, k_order, group, mode, tokens)

    def forward(
        self, x: paddle.Tensor, return_routing: bool = False, token_mask: paddle.Tensor | None = None
    ) -> paddle.Tensor | tuple[paddle.Tensor, Routing]:
        """The result y, or with `return_routing` the pair of y and a `Routing`.

        `token_mask` has the tokens' shape. Where it is zero or False, a token is left out of `routing.counts`.
        """
        if fits_one_op(self) and is_still(self.choose_experts, _CHOOSE_EXPERTS):
            results = run_as_one_op(self, x, return_routing, token_mask)
            return (results[0], _routing(*results[1:])) if return_routing else results[0]
        logits = self.router(x)
        if token_mask is not None:
            check_logits(logits, token_mask)
        weights, ids = self.choose_experts(logits)
        y = self.run_experts(x, weights, ids) if self.sharding is None else self.sharding.run(self, x, weights, ids)
        if self.shared is not None:
            y = self.shared(x, y)
        if return_routing:
            return y, _routing(logits, weights, ids, count_pairs(ids, self.num_experts, token_mask))
        return y

    def quantize(
        self,
        format: str | None,
        calibration: paddle.Tensor | np.ndarray | None = None,
        *,
        group_size: int | None = None,
        zero_point: bool = False,
        shared: bool | str = False,
    ) -> "MoE":
        """Quantise the experts in place, and return the layer. If that fails, the layer is unchanged.

        Args:
            format: that of the routed experts, or None to leave them as they are and quantise only the shared one.
            calibration: inputs of this layer, [..., H]. With them the error of the output is kept small, not that of
                the weights, and routed experts in w8a8 or fp8 get a `smooth_scale`.
            group_size, zero_point: as in `quantize`, for whichever of the formats take them.
            shared: True to give the shared expert the same format, or the name of another.
        """
        if self.sharding and (self.sharding.mode == "tensor" or calibration is not None):
            raise ValueError("a sharded layer is quantised only in expert mode with no calibration; quantise it first")
        formats, options = wanted_formats(self, format, shared), EncodingOptions("natural", group_size, zero_point)
        options.check(formats.values())
        adopt_quantized(self, quantize_experts(self, formats, calibration, options))
        return self

    def choose_experts(self, logits: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
        """`route` with the layer's settings: each token's weights and ids."""
        if self.top_k == 1 and self.renormalize and (not self.training or self.router.weight.stop_gradient):
            logits = constant(logits)  # their gradient is zero, of which route warns those who train the router
        return route(
            logits,
            self.top_k,
            scoring=self.scoring,
            renormalize=self.renormalize,
            bias=self.selection_bias,
            num_groups=self.num_groups,
            top_groups=self.top_groups,
            group_score=self.group_score,
            scale=self.scale,
        )

    def _stand_ins(self, load: Load, prefix: str, tensors: Mapping[str, Any]) -> Mapping[str, StandIn | None]:
        return stand_ins(self, load, prefix, tensors)

    def extra_repr(self) -> str:
        names = ("hidden_size", "intermediate_size", "num_experts", "top_k", "activation")
        settings = {name: getattr(self, name) for name in names} | self._formats
        return ", ".join(f"{name}={value}" for name, value in settings.items() if value)


_CHOOSE_EXPERTS = MoE.choose_experts


def checked_dtype(dtype: Any) -> str:
    return float_name("dtype", paddle.get_default_dtype() if dtype is None else dtype)


def _checked_attr(weight_attr: Any) -> paddle.ParamAttr:
    if weight_attr is None or isinstance(weight_attr, paddle.nn.initializer.Initializer):
        return paddle.ParamAttr(initializer=weight_attr)
    if not isinstance(weight_attr, paddle.ParamAttr):
        raise TypeError(f"weight_attr is {weight_attr!r} but must be a ParamAttr, an initializer or None")
    return weight_attr


def checked_choice(experts: int, top_k: int, num_groups: int, top_groups: int) -> tuple[int, int, int]:
    num_groups = integer("num_groups", num_groups, 1, experts)
    if experts % num_groups:
        raise ValueError(f"num_groups is {num_groups} but must divide num_experts, which is {experts}")
    top_groups = integer("top_groups", top_groups, 1, num_groups)
    return integer("top_k", top_k, 1, min(MAX_TOP_K, experts // num_groups * top_groups)), num_groups, top_groups
