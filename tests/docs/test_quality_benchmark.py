"""The benchmark behind docs/granite.md, on a small random model and without llama.cpp."""

import json

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from tests.support import checkpoints, text_models
from tests.support.tensors import to_numpy

pytest.importorskip("tokenizers")
from benchmarks.granite import __main__ as granite
from benchmarks.granite import ggml_experts, importance, report
from paddle_moe_ops.cli.models import open_model

WINDOWS = [[5, 9, 200, 31, 7, 64, 90], [17, 3, 120, 44]]


@pytest.fixture
def source(tmp_path):
    return text_models.save_granite(tmp_path / "source")


def test_importance_is_the_mean_square_of_each_experts_own_inputs(source):
    model, seen = pmo.load(source, dtype="float32"), []
    block = model.layers[-1].mlp  # the last, whose inputs have been through the stand-ins
    block.register_forward_pre_hook(lambda _, inputs: seen.append(to_numpy(inputs[0])[0]))
    for window in WINDOWS:
        model(paddle.to_tensor([window]))
    tokens, w1 = np.concatenate(seen), to_numpy(block.w1)
    ids = to_numpy(block(paddle.to_tensor(tokens), return_routing=True)[1].ids)

    found = importance.measure(open_model(source, None, "float32")[0], WINDOWS)
    of_w1, of_w2 = (found[name.format(len(model.layers) - 1)] for name in (importance.W1, importance.W2))
    for expert in np.unique(ids):
        inputs = tokens[(ids == expert).any(1)]
        gate, up = np.split(inputs @ w1[expert], 2, axis=1)
        np.testing.assert_allclose(of_w1[expert], np.square(inputs).mean(0), 1e-3, 1e-6)
        np.testing.assert_allclose(of_w2[expert], np.square(gate / (1 + np.exp(-gate)) * up).mean(0), 1e-3, 1e-6)


def test_an_expert_without_a_token_has_even_importance(source):
    found = importance.measure(open_model(source, None)[0], [[5]])[importance.W2.format(0)]
    assert (found == 1).all(1).sum() == len(found) - 2


def test_the_copy_differs_only_in_the_named_tensors(source, tmp_path):
    name, original = importance.W1.format(1), checkpoints.load(source)
    factors = 2.0 ** np.random.default_rng(0).integers(4, size=original[name].shape[::2])
    ggml_experts.write_copy(source, tmp_path / "copy", {name: factors}, np.multiply)
    copy = checkpoints.load(tmp_path / "copy")
    assert copy.keys() == original.keys()
    assert [key for key in copy if copy[key].tobytes() != original[key].tobytes()] == [name]
    np.testing.assert_array_equal(copy[name].astype(float), original[name].astype(float) * factors[:, None])


def test_a_row_is_made_once(source, tmp_path, monkeypatch, capsys):
    def run(module, *arguments):
        commands.append(arguments[0])
        assert checkpoints.command(*(word for word in arguments if word != "--device=cpu")) == 0
        return capsys.readouterr().out, {"cpu_seconds": 300, "peak_bytes": 7 << 20}

    commands = []
    monkeypatch.setattr(granite, "run", run)
    monkeypatch.setattr(granite, "TEXTS", tmp_path)
    (tmp_path / "evaluation.txt").write_text(text_models.TEXT[:20])
    (tmp_path / "long_evaluation.txt").write_text(text_models.TEXT[:40])
    for name in ["bf16", "wint2-plain"] * 2:
        granite.make_row(name, source, tmp_path, None)
    assert commands == ["perplexity", "perplexity", "quantize", "perplexity", "perplexity"]

    results = json.loads((tmp_path / "results.json").read_text())
    ours, original = results["wint2-plain"], results["bf16"]
    assert original["bits"] == 16
    assert ours["short"]["reference_perplexity"] == pytest.approx(original["short"]["perplexity"])
    assert ours["long"]["tokens"] > ours["short"]["tokens"]
    line = report.table(results).splitlines()[2]
    assert line.startswith(f"| `--format wint2` | {ours['bits']:.2f} | 0 | {ours['long']['perplexity']:.2f} |")
    assert line.endswith(f"| {ours['short']['kl_divergence']:.3f} | 5 CPU minutes, 7 MiB |")


def test_the_chart_joins_each_series_by_rising_bits():
    points = {"bf16": (16, 10), "bits-3": (3, 11), "bits-2.1": (2.1, 14), "wint2": (2.2, 15), "wint2-plain": (2.2, 70)}
    points |= {"Q4_K": (4.5, 10.5), "Q2_K": (2.6, 16)}
    results = {name: {"bits": x, "long": {"perplexity": y, "tokens": 9}} for name, (x, y) in points.items()}
    (axes,) = report.draw(results | {"IQ2_XS": {"bits": 2.3}}).axes
    assert [line.get_xydata().tolist() for line in axes.lines] == [
        [[2.1, 14], [3, 11]],
        [[2.2, 15]],
        [[2.6, 16], [4.5, 10.5]],
        [[0, 10], [1, 10]],
    ]
    with pytest.raises(ValueError, match="no row bf16"):
        report.draw({})
