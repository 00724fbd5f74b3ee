"""One layer of the decoder."""

from collections.abc import Callable

import paddle

from paddle_moe_ops.model.parts import RMSNorm
from paddle_moe_ops.model.positions import Positions
from paddle_moe_ops.ops.decoding import add_scaled


class DecoderLayer(paddle.nn.Layer):
    """Hidden states, float32 [B, T, H], to the same. `mlp` is the MoE block or a dense one, and may be replaced.

    Calling the layer is `feed_forward(attend(x))`. Without `positions`, each row of x starts a sequence.
    """

    def __init__(
        self,
        attention: paddle.nn.Layer,
        mlp: paddle.nn.Layer,
        norms: tuple[RMSNorm, RMSNorm],
        mlp_dtype: str,
        residual_multiplier: float,
        find_positions: Callable[..., Positions],
    ) -> None:
        super().__init__()
        self.attention_norm, self.attention, self.mlp_norm, self.mlp = norms[0], attention, norms[1], mlp
        self.mlp_dtype, self.residual_multiplier, self.find_positions = mlp_dtype, residual_multiplier, find_positions

    def forward(self, x: paddle.Tensor, positions: Positions | None = None) -> paddle.Tensor:
        return self.feed_forward(self.attend(x, positions))

    def attend(self, x: paddle.Tensor, positions: Positions | None = None) -> paddle.Tensor:
        """The hidden states after attention."""
        update = self.attention(self.attention_norm(x), positions or self.find_positions(x))
        return add_scaled(x, update, self.residual_multiplier)

    def mlp_input(self, attended: paddle.Tensor) -> paddle.Tensor:
        """What `mlp` is given, in its dtype, for a result of `attend`."""
        return self.mlp_norm(attended, self.mlp_dtype)

    def feed_forward(self, attended: paddle.Tensor) -> paddle.Tensor:
        return add_scaled(attended, self.mlp(self.mlp_input(attended)), self.residual_multiplier)
