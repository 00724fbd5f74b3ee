"""DeepSeek's multi-head latent attention: queries, keys and values come from narrow projections of the token."""

from typing import NamedTuple

import paddle

from paddle_moe_ops.model.attention import attend
from paddle_moe_ops.model.parts import Dense
from paddle_moe_ops.model.positions import Positions


class LatentSizes(NamedTuple):
    q_rank: int  # 0 where the queries come straight from the token
    kv_rank: int
    unturned: int  # a head's first channels
    turned: int  # its last, which carry the position; in a key they are the same for every head
    value: int


class LatentAttention(paddle.nn.Layer):
    """`down` gives the queries or their latent, the latent of the keys and values, and the keys' turned channels.

    `q_up` and `kv_up` normalise and widen the latents. The cache holds the widened keys and values.
    """

    def __init__(
        self,
        heads: int,
        sizes: LatentSizes,
        down: Dense,
        q_up: paddle.nn.Layer,
        kv_up: paddle.nn.Layer,
        output: Dense,
    ) -> None:
        super().__init__()
        self.heads, self.sizes = heads, sizes
        self.down, self.q_up, self.kv_up, self.output = down, q_up, kv_up, output

    def forward(self, x: paddle.Tensor, positions: Positions) -> paddle.Tensor:
        heads, (q_rank, kv_rank, unturned, turned, value) = self.heads, self.sizes
        q, latent, shared = self.down(x).split([q_rank or heads * (unturned + turned), kv_rank, turned], -1)
        q = self.q_up(q).reshape([0, 0, heads, unturned + turned]).transpose([0, 2, 1, 3])
        kv = self.kv_up(latent).reshape([0, 0, heads, unturned + value]).transpose([0, 2, 1, 3])
        k, v = kv.split([unturned, value], -1)
        k = paddle.concat([k, shared.unsqueeze(1).tile([1, heads, 1, 1])], -1)
        k, v = positions.remember(self, 0, positions.turn(k), v)
        return self.output(attend(positions.turn(q), k, v, positions))
