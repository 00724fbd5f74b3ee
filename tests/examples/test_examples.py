"""The programs in examples/."""

import os
import shutil
import subprocess
import sys

import numpy as np
import paddle
import pytest
from paddle.nn import functional

import paddle_moe_ops as pmo
from examples import demo
from examples import train_language_model as example

pytestmark = pytest.mark.slow


def run_quietly(*arguments, **settings):
    """In a new process, since Paddle gives each warning once."""
    environment = os.environ | settings | {"OMP_NUM_THREADS": "1"}  # Paddle warns of any other count
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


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
def test_the_demo_prints_its_results_and_no_warning(tmp_path):
    for program in ("cat", "grep"):  # what importing Paddle runs, and no ccache
        (tmp_path / program).symlink_to(shutil.which(program))
    lines = run_quietly(demo.__file__, PATH=str(tmp_path))
    rows = {line[:18].strip(): line[18:].split() for line in lines[3:6]}
    assert list(rows) == ["float32", "wint2", "wint2, predictor"]
    assert all(float(row[1]) < 1e-5 for row in rows.values())
    assert float(rows["wint2, predictor"][0]) < float(rows["float32"][0]) / 14


@pytest.mark.skipif(paddle.is_compiled_with_cuda(), reason="a CUDA build of Paddle logs what devices it finds")
def test_a_layer_with_a_shared_expert_is_exported_with_no_warning(tmp_path):
    program = f"""
import paddle_moe_ops as pmo, paddle
layer = pmo.nn.MoE(64, 64, 4, 2, shared_intermediate_size=64)
paddle.jit.save(layer, {str(tmp_path / "moe")!r}, [paddle.static.InputSpec([None, 64], "float32")])
"""
    assert run_quietly("-c", program) == []
