"""A Mixture-of-Experts layer with a capacity, written as ERNIE writes it: dispatch, batched experts, combine.

Run it to watch the layer learn a piecewise linear function.
"""

import numpy as np
import paddle
import paddle.nn.functional as F

import paddle_moe_ops as pmo


class CapacityMoE(paddle.nn.Layer):
    def __init__(self, hidden: int, intermediate: int, experts: int, k: int, capacity_factor: float) -> None:
        super().__init__()
        self.experts, self.k, self.capacity_factor = experts, k, capacity_factor
        self.router = self._weight(hidden, experts)
        self.w1 = self._weight(experts, hidden, 2 * intermediate)
        self.w2 = self._weight(experts, intermediate, hidden)

    def _weight(self, *shape: int) -> paddle.Tensor:
        return self.create_parameter(shape, default_initializer=paddle.nn.initializer.Normal(std=shape[-2] ** -0.5))

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        tokens, hidden = x.shape
        capacity = max(int(self.capacity_factor * tokens / self.experts), 1)
        scores = F.softmax(x @ self.router)
        rows, weights, scatter_index, _, _ = pmo.moe_gate_dispatch(
            x, scores, None, k=self.k, capacity=capacity, use_pad=True
        )
        weights = weights / weights.sum(-1, keepdim=True).clip(min=1e-12)
        gate, up = (rows.reshape([self.experts, capacity, hidden]) @ self.w1).chunk(2, axis=-1)
        rows = (F.silu(gate) * up) @ self.w2
        return pmo.moe_combine(rows.reshape([-1, hidden]), weights, scatter_index.T)


def train(steps: int = 300, hidden: int = 16) -> list[float]:
    """Return each step's loss."""
    paddle.seed(0)
    rng = np.random.default_rng(0)
    maps = rng.normal(0, hidden**-0.5, (2, hidden, hidden))
    layer = CapacityMoE(hidden, intermediate=32, experts=4, k=2, capacity_factor=2)
    optimizer = paddle.optimizer.Adam(0.01, parameters=layer.parameters())
    losses = []
    for _ in range(steps):
        x = rng.normal(size=(256, hidden))
        target = np.where(x[:, :1] > 0, x @ maps[0], x @ maps[1])
        loss = F.mse_loss(layer(paddle.to_tensor(x, "float32")), paddle.to_tensor(target, "float32"))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses


if __name__ == "__main__":
    for step, loss in list(enumerate(train()))[::30]:
        print(f"step {step:3}  loss {loss:.3f}")
