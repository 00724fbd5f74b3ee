"""A small DLRM that learns made-up clicks, which depend on a dense input and on whether two categories match."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

import paddle_moe_ops as pmo

DENSE_INPUTS, TABLES, CATEGORIES, WIDTH = 4, 5, 4, 16


class DLRM(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.bottom = nn.Sequential(nn.Linear(DENSE_INPUTS, WIDTH), nn.ReLU())
        self.tables = nn.LayerList([nn.Embedding(CATEGORIES, WIDTH) for _ in range(TABLES)])
        pairs = (TABLES + 1) * TABLES // 2
        self.top = nn.Sequential(nn.Linear(WIDTH + pairs, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, dense: paddle.Tensor, categories: list[paddle.Tensor]) -> paddle.Tensor:
        embedded = [table(column) for table, column in zip(self.tables, categories, strict=True)]
        features = paddle.stack([self.bottom(dense), *embedded], axis=1)
        return self.top(pmo.dot_interaction(features))


def train(steps: int = 200, batch: int = 256) -> list[float]:
    """Return each step's loss."""
    paddle.seed(0)
    rng = np.random.default_rng(0)
    model = DLRM()
    optimizer = paddle.optimizer.Adam(0.02, parameters=model.parameters())
    losses = []
    for _ in range(steps):
        dense, categories = rng.normal(size=(batch, DENSE_INPUTS)), rng.integers(0, CATEGORIES, (TABLES, batch))
        clicked = (categories[0] == categories[1]) | (dense[:, 0] > 0.5)
        logits = model(paddle.to_tensor(dense, "float32"), [paddle.to_tensor(column) for column in categories])
        loss = F.binary_cross_entropy_with_logits(logits, paddle.to_tensor(clicked[:, None].astype("float32")))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses


if __name__ == "__main__":
    for step, loss in list(enumerate(train()))[::20]:
        print(f"step {step:3}  loss {loss:.3f}")
