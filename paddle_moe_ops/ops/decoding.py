"""The small steps between a whole model's products: one call each where `runs_fused`, else Paddle's operators."""

import paddle

from paddle_moe_ops._paddle.calls import call_for_results, wanted_gradients
from paddle_moe_ops._paddle.dtypes import FLOATS


def runs_fused(x: paddle.Tensor, *others: paddle.Tensor | None) -> bool:
    """Whether these tensors are eager, on the CPU, and need no gradient."""
    return paddle.in_dynamic_mode() and x.place.is_cpu_place() and not wanted_gradients(x, *others)


def rms_norm(x: paddle.Tensor, weight: paddle.Tensor, epsilon: float, dtype: str = "float32") -> paddle.Tensor:
    """Over the last axis. x and weight are float32, and the result is `dtype`."""
    if runs_fused(x, weight):
        return call_for_results("pmo_rms_norm", x, weight, float(epsilon), FLOATS.index(dtype))[0]
    return (x * ((x * x).mean(-1, keepdim=True) + epsilon).rsqrt() * weight).astype(dtype)


def add_scaled(x: paddle.Tensor, update: paddle.Tensor, scale: float) -> paddle.Tensor:
    """float32 x plus `scale` times an update of its shape, which may have 16 bits."""
    if runs_fused(x, update):
        return call_for_results("pmo_add_scaled", x, update, float(scale))[0]
    update = update.astype("float32")
    return x + (update if scale == 1 else update * scale)


def attention_step(
    qkv: paddle.Tensor,
    tables: tuple[paddle.Tensor, paddle.Tensor, paddle.Tensor],
    keys: paddle.Tensor,
    values: paddle.Tensor,
    sinks: paddle.Tensor | None,
    seen: range,
) -> paddle.Tensor:
    """Attention for one new token of each sequence, as [B, 1, heads * D]. Only where `runs_fused`.

    Args:
        qkv: [B, 1, (heads + 2 * kv_heads) * D].
        tables: cosines and sines [1, D], and int32 partners [D]. A query or key x becomes
            x * cosines + x[partners] * sines.
        keys, values: contiguous [B, kv_heads, slots, D]. The token's own are written into them.
        sinks: one more score for each head, which has no value.
        seen: the slots that the token attends to, of which the last is its own.
    """
    return call_for_results("pmo_attention_step", qkv, *tables, keys, values, sinks, seen.start, seen.stop - 1)[0]
