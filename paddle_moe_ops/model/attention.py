"""Softmax attention in which groups of query heads share a key head."""

from typing import NamedTuple

import paddle
from paddle.nn import functional

from paddle_moe_ops.model.parts import Dense, RMSNorm, parameter
from paddle_moe_ops.model.positions import Positions
from paddle_moe_ops.ops.attention import fused_attention, has_fused_attention
from paddle_moe_ops.ops.decoding import attention_step, runs_fused


class HeadSizes(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int


def attend(
    q: paddle.Tensor,
    k: paddle.Tensor,
    v: paddle.Tensor,
    positions: Positions,
    window: int = 0,
    sinks: paddle.Tensor | None = None,
) -> paddle.Tensor:
    """q is [B, heads, T, D], and k and v are [B, kv_heads, keys, any]. The result has the heads side by side."""
    if has_fused_attention(q, sinks):
        return fused_attention(q, k, v, sinks, positions.first_slot(window), window)
    heads, width, mask = q.shape[1], v.shape[3], positions.mask(window)
    # The query heads that share a key head are stacked as its rows, so that no key is repeated.
    scores = paddle.matmul(q.reshape([0, k.shape[1], -1, k.shape[3]]), k, transpose_y=True) + mask
    y = paddle.matmul(functional.softmax(scores), v).reshape([0, heads, -1, width])
    if sinks is not None:  # one more score for each head, which takes its share of the softmax and has no value
        y = y * functional.sigmoid(scores.logsumexp(-1).reshape([0, heads, -1, 1]) - sinks.reshape([heads, 1, 1]))
    return y.transpose([0, 2, 1, 3]).reshape([0, 0, heads * width])


class Attention(paddle.nn.Layer):
    """`qkv` gives the queries, keys and values side by side, and then the output's gates if it has any.

    `norms` are those of the queries and the keys, over one head or over them all. `window` is 0 for no limit.
    """

    def __init__(
        self,
        sizes: HeadSizes,
        qkv: Dense,
        output: Dense,
        *,
        norms: tuple[RMSNorm, ...],
        sinks: paddle.Tensor | None,
        gated: bool,
        clip: float | None,
        window: int,
    ) -> None:
        super().__init__()
        self.sizes, self.gated, self.clip, self.window = sizes, gated, clip, window
        self.qkv, self.output, self.sinks = qkv, output, parameter(self, sinks)
        self.q_norm = norms[0] if norms else None
        self.k_norm = norms[1] if norms else None

    def forward(self, x: paddle.Tensor, positions: Positions) -> paddle.Tensor:
        heads, kv_heads, head_dim = self.sizes
        qkv, gates = self.qkv(x), None
        if self.gated:
            qkv, gates = qkv.split([(heads + 2 * kv_heads) * head_dim, heads * head_dim], -1)
        if self.q_norm is not None and self.k_norm is not None:
            q, k, v = qkv.split([heads * head_dim, kv_heads * head_dim, kv_heads * head_dim], -1)
            qkv = paddle.concat([_normalize(self.q_norm, q), _normalize(self.k_norm, k), v], -1)
        if self.clip is not None:
            qkv = qkv.clip(-self.clip, self.clip)
        y = self._attend(qkv, positions)
        return self.output(y if gates is None else y * functional.sigmoid(gates))

    def _attend(self, qkv: paddle.Tensor, positions: Positions) -> paddle.Tensor:
        heads, kv_heads, head_dim = self.sizes
        if positions.is_decoding and runs_fused(qkv, self.sinks):
            keys, values = positions.make_room(self, self.window, [(kv_heads, head_dim)] * 2)
            return attention_step(qkv, positions.tables, keys, values, self.sinks, positions.slots_seen(self.window))
        qkv = qkv.reshape([0, 0, heads + 2 * kv_heads, head_dim]).transpose([0, 2, 1, 3])
        qk, v = qkv.split([heads + kv_heads, kv_heads], 1)
        q, k = positions.turn(qk).split([heads, kv_heads], 1)
        k, v = positions.remember(self, self.window, k, v)
        return attend(q, k, v, positions, self.window, self.sinks)


def _normalize(norm: RMSNorm, x: paddle.Tensor) -> paddle.Tensor:
    width, whole = norm.weight.shape[0], x.shape[2]
    return norm(x.reshape([0, 0, whole // width, width])).reshape([0, 0, whole])
