"""Train a small Mixture-of-Experts language model on the bytes of Python's reference manual, which ships with Python.

It takes about two minutes on two CPU cores and needs no network.
"""

import argparse
from collections.abc import Iterator
from pydoc_data.topics import topics

import numpy as np
import paddle
from paddle.nn import functional
from tqdm import tqdm

import paddle_moe_ops as pmo

VOCABULARY, CONTEXT, BATCH = 256, 64, 16
HIDDEN, HEADS, LAYERS = 96, 4, 2
INTERMEDIATE, EXPERTS, TOP_K = 128, 8, 2


class Block(paddle.nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.moe_norm = paddle.nn.LayerNorm(HIDDEN), paddle.nn.LayerNorm(HIDDEN)
        self.attention = paddle.nn.MultiHeadAttention(HIDDEN, HEADS)
        self.moe = pmo.nn.MoE(HIDDEN, INTERMEDIATE, EXPERTS, TOP_K)

    def forward(self, x: paddle.Tensor, mask: paddle.Tensor) -> tuple[paddle.Tensor, pmo.nn.Routing]:
        x = x + self.attention(self.attention_norm(x), attn_mask=mask)
        y, routing = self.moe(self.moe_norm(x), return_routing=True)
        return x + y, routing


class LanguageModel(paddle.nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.positions = paddle.nn.Embedding(VOCABULARY, HIDDEN), paddle.nn.Embedding(CONTEXT, HIDDEN)
        self.blocks = paddle.nn.LayerList([Block() for _ in range(LAYERS)])
        self.head = paddle.nn.Sequential(paddle.nn.LayerNorm(HIDDEN), paddle.nn.Linear(HIDDEN, VOCABULARY))

    def forward(self, text: paddle.Tensor) -> tuple[paddle.Tensor, list[pmo.nn.Routing]]:
        length = text.shape[1]
        x = self.bytes(text) + self.positions(paddle.arange(length))
        mask, routings = paddle.triu(paddle.full([length, length], -1e9), 1), []
        for block in self.blocks:
            x, routing = block(x, mask)
            routings.append(routing)
        return self.head(x), routings

    def router_loss(self, routing: pmo.nn.Routing) -> paddle.Tensor:
        return 0.01 * pmo.load_balancing_loss(routing.logits, routing.ids) + 0.001 * pmo.router_z_loss(routing.logits)


def load_text() -> tuple[np.ndarray, np.ndarray]:
    """Training and held-out bytes. Topics repeat each other, so each paragraph is taken once."""
    paragraphs = list(dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n")))
    held_out = paragraphs[::20]
    del paragraphs[::20]
    training, validation = (np.frombuffer("\n\n".join(part).encode(), np.uint8) for part in (paragraphs, held_out))
    return training, validation


def predict(model: LanguageModel, text: np.ndarray, starts: np.ndarray) -> tuple[paddle.Tensor, list[pmo.nn.Routing]]:
    """The cross-entropy of each next byte, over the windows that begin at `starts`."""
    windows = text[starts[:, None] + np.arange(CONTEXT + 1)].astype(np.int64)
    logits, routings = model(paddle.to_tensor(windows[:, :-1]))
    return functional.cross_entropy(logits, paddle.to_tensor(windows[:, 1:])), routings


def train(model: LanguageModel, text: np.ndarray, steps: int) -> Iterator[float]:
    """Yields each step's loss."""
    schedule = paddle.optimizer.lr.OneCycleLR(6e-3, steps, phase_pct=0.1)
    optimizer = paddle.optimizer.AdamW(schedule, beta2=0.99, parameters=model.parameters())
    generator = np.random.default_rng(0)
    for _ in range(steps):
        loss, routings = predict(model, text, generator.integers(0, len(text) - CONTEXT, BATCH))
        loss += sum(map(model.router_loss, routings))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        schedule.step()
        yield loss.item()


def generate(model: LanguageModel, prompt: str, length: int) -> str:
    text = list(prompt.encode())
    for _ in range(length):
        logits, _ = model(paddle.to_tensor([text[-CONTEXT:]]))
        text.append(paddle.multinomial(functional.softmax(logits[0, -1] / 0.6)).item())
    return bytes(text).decode(errors="replace")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500, help="at least 20 (default: %(default)s)")
    steps = parser.parse_args().steps
    if steps < 20:
        parser.error(f"--steps is {steps} but must be at least 20")
    paddle.seed(0)
    model, (training, validation) = LanguageModel(), load_text()
    progress = tqdm(train(model, training, steps), "training", steps, unit="step")
    for loss in progress:
        progress.set_postfix(loss=f"{loss:.3f}", refresh=False)

    with paddle.no_grad():
        loss, routings = predict(model, validation, np.arange(0, len(validation) - CONTEXT, CONTEXT))
        print(f"Held-out loss: {loss.item():.3f} nats a byte; guessing gives {np.log(VOCABULARY):.3f}")
        for layer, routing in enumerate(routings):
            counts = routing.counts.numpy()
            print(f"Experts' shares in layer {layer}:", *(f"{share:.0%}" for share in counts / counts.sum()))
        print(f"\n{generate(model, 'The function ', 200)}")


if __name__ == "__main__":
    main()
