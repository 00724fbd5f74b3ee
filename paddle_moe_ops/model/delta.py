"""Linear attention by the gated delta rule, as in Qwen3-Next. Each head keeps a matrix S in place of keys and values.

For each token S decays, learns a correction u = strength * (v - k @ S) as S += outer(k, u), and answers q @ S.
"""

from typing import NamedTuple

import paddle
from paddle.nn import functional

from paddle_moe_ops.model.parts import Activation, Dense, RMSNorm, parameter
from paddle_moe_ops.model.positions import Positions

_CHUNK = 64  # tokens that are solved for together, at a cost that grows with its square


class DeltaSizes(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the causal convolution

    @property
    def channels(self) -> int:
        """Of the queries, keys and values together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


class GatedDelta(paddle.nn.Layer):
    """`inputs` gives, side by side: queries, keys, values, the output's gates, strengths and time steps.

    `vectors` are the convolution's [taps, channels], the logarithm of each head's rate of decay, and its step's bias.
    """

    def __init__(
        self,
        sizes: DeltaSizes,
        inputs: Dense,
        vectors: tuple[paddle.Tensor, ...],
        activation: Activation,
        norm: RMSNorm,
        output: Dense,
    ) -> None:
        super().__init__()
        self.sizes, self.activation = sizes, activation
        self.inputs, self.norm, self.output = inputs, norm, output
        self.convolution, self.log_rate, self.step_bias = (parameter(self, vector) for vector in vectors)

    def forward(self, x: paddle.Tensor, positions: Positions) -> paddle.Tensor:
        key_heads, heads, key_dim, value_dim, taps = self.sizes
        cache, channels = positions.cache, self.sizes.channels
        recent, state = cache.state(self, (None, None)) if cache else (None, None)
        qkv, gates, strengths, steps = self.inputs(x).split([channels, heads * value_dim, heads, heads], -1)

        padded = paddle.concat([qkv[:, :1] * 0.0] * (taps - 1) + [qkv] if recent is None else [recent, qkv], 1)
        terms = [padded[:, tap : (tap + 1 - taps) or None] * self.convolution[tap] for tap in range(taps)]
        qk, v = self.activation(paddle.add_n(terms)).split([2 * key_heads * key_dim, heads * value_dim], -1)
        qk = qk.reshape([0, 0, 2 * key_heads, 1, key_dim])
        qk = (qk * ((qk * qk).sum(-1, keepdim=True) + 1e-6).rsqrt()).tile([1, 1, 1, heads // key_heads, 1])
        q, k = _by_head(qk, 2 * heads, key_dim).split(2, 1)
        log_decays = -self.log_rate.exp() * functional.softplus(steps + self.step_bias)
        scalars = _by_head(functional.sigmoid(strengths), heads, 1), _by_head(log_decays, heads, 1)

        y, state = _in_chunks([q * key_dim**-0.5, k, _by_head(v, heads, value_dim), *scalars], state)
        if cache:
            cache.states[self] = padded[:, 1 - taps :].clone(), state  # a view would keep all of `padded`
        y = self.norm(y.transpose([0, 2, 1, 3])).reshape([0, 0, heads * value_dim])
        return self.output(y * functional.silu(gates))


def _by_head(x: paddle.Tensor, heads: int, width: int) -> paddle.Tensor:
    return x.reshape([0, 0, heads, width]).transpose([0, 2, 1, 3])


def _in_chunks(inputs: list[paddle.Tensor], state: paddle.Tensor | None) -> tuple[paddle.Tensor, paddle.Tensor]:
    tokens, outputs = inputs[0].shape[2], []
    if tokens <= _CHUNK:  # or -1, in a graph that takes any length
        return _delta_rule(inputs, state)
    for first in range(0, tokens, _CHUNK):
        y, state = _delta_rule([tensor[:, :, first : first + _CHUNK] for tensor in inputs], state)
        outputs.append(y)
    return paddle.concat(outputs, 2), state


def _delta_rule(inputs: list[paddle.Tensor], state: paddle.Tensor | None) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Each input is [B, heads, T, any]. A correction depends on the earlier ones linearly: a triangular system."""
    q, k, v, strengths, log_decays = inputs
    overlaps = paddle.matmul(k, k, transpose_y=True)
    # decays[i, j] is what is left at token i of token j's correction. A difference of running sums would lose digits.
    decays = log_decays.expand_as(overlaps).tril(-1).cumsum(2).exp().tril()
    left = log_decays.cumsum(2).exp()  # of the state that the chunk began with
    errors = v if state is None else v - left * paddle.matmul(k, state)
    corrections = strengths * errors
    if k.shape[2] != 1:
        earlier = decays.tril(-1)  # all but the diagonal of ones
        corrections = paddle.linalg.solve(decays - earlier + strengths * earlier * overlaps, corrections)
    y = paddle.matmul(decays * paddle.matmul(q, k, transpose_y=True), corrections)
    learnt = paddle.matmul(k * decays[:, :, -1].unsqueeze(-1), corrections, transpose_x=True)
    if state is None:
        return y, learnt
    return y + left * paddle.matmul(q, state), state * left[:, :, -1:] + learnt
