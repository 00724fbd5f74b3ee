"""The programs in examples/."""

import numpy as np
import paddle
import pytest
from paddle.nn import functional

import paddle_moe_ops as pmo
from examples import demo
from examples import train_language_model as example


class PlainMoE(paddle.nn.Layer):
    """The same parameters, through Paddle's own operators: every expert sees every token."""

    def __init__(self, moe):
        super().__init__()
        self.router, self.w1, self.w2 = moe.router.weight, moe.w1, moe.w2

    def forward(self, x, return_routing):
        logits = x @ self.router
        best, ids = logits.topk(example.TOP_K)
        weights = functional.softmax(best)
        mixture = (functional.one_hot(ids.detach(), example.EXPERTS) * weights.unsqueeze(-1)).sum(-2)
        y = 0
        for expert in range(example.EXPERTS):
            gate, up = (x @ self.w1[expert]).chunk(2, -1)
            y = y + mixture[..., expert : expert + 1] * ((functional.silu(gate) * up) @ self.w2[expert])
        return y, pmo.nn.Routing(logits, weights, ids.detach(), None)


class PlainModel(example.LanguageModel):
    def __init__(self):
        super().__init__()
        for block in self.blocks:
            block.moe = PlainMoE(block.moe)

    def router_loss(self, routing):
        shares = functional.one_hot(routing.ids, example.EXPERTS).mean([0, 1, 2])
        balance = example.EXPERTS * (shares * functional.softmax(routing.logits).mean([0, 1])).sum()
        return 0.01 * balance + 0.001 * routing.logits.logsumexp(-1).square().mean()


def test_the_language_model_follows_plain_paddle_step_for_step(monkeypatch):
    monkeypatch.setattr(example, "BATCH", 4)
    losses = []
    for model in (example.LanguageModel, PlainModel):
        paddle.seed(0)
        losses.append(list(example.train(model(), example.load_text()[0], 40)))
    np.testing.assert_allclose(*losses, rtol=1e-3)
    assert losses[0][-1] < 0.6 * losses[0][0]


def test_the_language_model_as_a_program(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["train_language_model.py", "--steps", "20"])
    example.main()
    assert float(capsys.readouterr().out.split("Held-out loss: ")[1].split()[0]) < 4


@pytest.mark.skipif(paddle.is_compiled_with_cuda(), reason="it serves on the CPU through oneDNN: see serve.py")
def test_the_demo(capsys):
    demo.main()
    rows = {line[:18].strip(): line[18:].split() for line in capsys.readouterr().out.splitlines()[3:6]}
    assert list(rows) == ["float32", "wint2", "wint2, predictor"]
    assert all(float(row[1]) < 1e-5 for row in rows.values())
    assert float(rows["wint2, predictor"][0]) < float(rows["float32"][0]) / 14
