"""A whole model's attention over many tokens, on the CPU, where Paddle's operators take ten times as long."""

import paddle

from paddle_moe_ops._paddle.calls import call, wanted_gradients


def has_fused_attention(q: paddle.Tensor, sinks: paddle.Tensor | None) -> bool:
    return paddle.in_dynamic_mode() and q.place.is_cpu_place() and not wanted_gradients(sinks)


def fused_attention(
    q: paddle.Tensor, k: paddle.Tensor, v: paddle.Tensor, sinks: paddle.Tensor | None, first_slot: int, window: int
) -> paddle.Tensor:
    """Causal attention in float32, as [B, T, heads * any]. Only where `has_fused_attention`.

    Args:
        q: [B, heads, T, D], already scaled.
        k, v: [B, kv_heads, slots, D] and [B, kv_heads, slots, any].
        sinks: one more score for each head, which has no value and gets no gradient.
        first_slot: that of the first query's own key.
        window: the slots that a query sees, its own included, or 0 for all up to its own.
    """
    sinks = paddle.empty([0], "float32") if sinks is None else sinks
    return call("pmo_attention", q, k, v, sinks, first_slot, window)[0]
