"""Puts the parts of a decoder layer together from the tensors that checkpoints give them."""

import numpy as np
import paddle

from paddle_moe_ops.model.architectures import SLIDING
from paddle_moe_ops.model.attention import Attention, HeadSizes
from paddle_moe_ops.model.delta import DeltaSizes, GatedDelta
from paddle_moe_ops.model.description import Description
from paddle_moe_ops.model.latent import LatentAttention, LatentSizes
from paddle_moe_ops.model.parts import DenseMLP, RMSNorm
from paddle_moe_ops.model.weights import Weights

_LATENT_EPSILON = 1e-6  # DeepSeek's norms of the latents take no notice of rms_norm_eps


def read_norm(weights: Weights, model: Description, name: str, width: int) -> RMSNorm:
    return _norm(weights, name, width, model.epsilon, model.row.norm_offset)


def read_dense_mlp(weights: Weights, model: Description) -> DenseMLP:
    hidden, width = model.hidden_size, model.dense_width
    parts = {"mlp.gate_proj": width, "mlp.up_proj": width}
    gate_up = weights.dense(parts, hidden, fused="mlp.up_gate_proj")  # Paddle's; the gate is first, despite the name
    return DenseMLP(gate_up, weights.dense({"mlp.down_proj": hidden}, width), model.activation)


def read_attention(weights: Weights, model: Description, layer_type: str) -> Attention:
    hidden, heads, head_dim = model.hidden_size, model.heads, model.head_dim
    q, kv = heads * head_dim, model.kv_heads * head_dim
    parts, order = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}, None
    fused = "" if weights.out_first else "self_attn.qkv_proj"  # Paddle's layout
    if kv == q and f"{fused}.weight" in weights:  # for which ERNIE's implementations disagree
        raise weights.fault(f"{fused}.weight", "has no one order with as many key heads as query heads")
    if model.gated:
        parts["self_attn.q_proj"] = 2 * q
        queries, gates = _ungrouped(heads, [head_dim, head_dim])
        order = np.concatenate([queries, 2 * q + np.arange(2 * kv), gates])
    widths = {None: {}, "per_head": {"q": head_dim, "k": head_dim}, "per_layer": {"q": q, "k": kv}}[model.qk_norm]
    return Attention(
        HeadSizes(heads, model.kv_heads, head_dim),
        weights.dense(parts, hidden, model.input_bias, order, fused=fused),
        weights.dense({"self_attn.o_proj": hidden}, q, model.output_bias),
        norms=tuple(read_norm(weights, model, f"self_attn.{name}_norm", width) for name, width in widths.items()),
        sinks=paddle.to_tensor(weights.vector("self_attn.sinks", heads)) if model.row.sinks else None,
        gated=model.gated,
        clip=model.clip,
        window=model.window if layer_type == SLIDING else 0,
    )


def read_latent_attention(weights: Weights, model: Description, sizes: LatentSizes) -> LatentAttention:
    hidden, heads, q = model.hidden_size, model.heads, model.heads * model.head_dim

    def widening(name: str, rank: int, width: int) -> paddle.nn.Layer:
        norm = _norm(weights, f"self_attn.{name}_a_layernorm", rank, _LATENT_EPSILON)
        return paddle.nn.Sequential(norm, weights.dense({f"self_attn.{name}_b_proj": width}, rank))

    parts = {"self_attn.q_a_proj": sizes.q_rank} if sizes.q_rank else {"self_attn.q_proj": q}
    parts["self_attn.kv_a_proj_with_mqa"] = sizes.kv_rank + sizes.turned
    return LatentAttention(
        heads,
        sizes,
        weights.dense(parts, hidden, model.input_bias, unbiased="self_attn.q_proj"),
        widening("q", sizes.q_rank, q) if sizes.q_rank else paddle.nn.Identity(),
        widening("kv", sizes.kv_rank, heads * (sizes.unturned + sizes.value)),
        weights.dense({"self_attn.o_proj": hidden}, heads * sizes.value, model.output_bias),
    )


def read_gated_delta(weights: Weights, model: Description, sizes: DeltaSizes) -> GatedDelta:
    key_heads, heads, key_dim, value_dim, taps = sizes
    channels, values = sizes.channels, heads * value_dim
    parts, order = {"qkv": channels, "z": values, "b": heads, "a": heads}, None
    if model.row.grouped_delta:
        parts, group = {"qkvz": channels + values, "ba": 2 * heads}, heads // key_heads
        qkvz = _ungrouped(key_heads, [key_dim, key_dim, group * value_dim, group * value_dim])
        order = np.concatenate([*qkvz, channels + values + np.concatenate(_ungrouped(key_heads, [group, group]))])
    vectors = (
        np.ascontiguousarray(weights.vector("linear_attn.conv1d.weight", channels, 1, taps)[:, 0].T),
        weights.vector("linear_attn.A_log", heads),
        weights.vector("linear_attn.dt_bias", heads),
    )
    inputs = {f"linear_attn.in_proj_{name}": outputs for name, outputs in parts.items()}
    return GatedDelta(
        sizes,
        weights.dense(inputs, model.hidden_size, order=order),
        tuple(map(paddle.to_tensor, vectors)),
        model.activation,
        _norm(weights, "linear_attn.norm", value_dim, model.epsilon),
        weights.dense({"linear_attn.out_proj": model.hidden_size}, values),
    )


def _norm(weights: Weights, name: str, width: int, epsilon: float, offset: float = 0.0) -> RMSNorm:
    return RMSNorm(paddle.to_tensor(weights.vector(f"{name}.weight", width) + np.float32(offset)), epsilon)


def _ungrouped(groups: int, widths: list[int]) -> list[np.ndarray]:
    """The rows of each field, in a matrix that holds one group's fields, then the next group's."""
    rows = np.arange(groups * sum(widths)).reshape(groups, -1)
    return [field.ravel() for field in np.split(rows, np.cumsum(widths)[:-1], axis=1)]
