"""paddle-moe-ops quantize, calibrating on text."""

import json
import weakref
from functools import partial

import numpy as np
import paddle
import pytest
from tqdm import tqdm

import paddle_moe_ops as pmo
from tests.support import checkpoints, text_models
from tests.support.checkpoints import command, contents, failure, weight_bytes
from tests.support.tensors import assert_same_bits, to_numpy
from tests.support.text_models import TEXT, save_ernie, save_granite


@pytest.fixture
def source(tmp_path):
    return save_granite(tmp_path / "source")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(TEXT)
    return path


@pytest.fixture
def encoded(monkeypatch):
    """The inputs that the converter gave each layer. A layer in `encoded.stop_at` is interrupted."""
    from paddle_moe_ops.checkpoint import convert

    class Record(dict):
        stop_at = None

    def recording(stored, formats, options, inputs):
        if stored.number == record.stop_at:
            raise KeyboardInterrupt
        record[stored.number] = inputs
        return encode_layer(stored, formats, options, inputs)

    record, encode_layer = Record(), convert.encode_layer
    monkeypatch.setattr(convert, "encode_layer", recording)
    return record


@paddle.no_grad()  # as in calibration: with gradients Paddle casts, and 2.6 truncates to bfloat16 on the CPU
def block_inputs(folder, windows, number):
    model, seen = pmo.load(folder), []
    model.layers[number].mlp.register_forward_pre_hook(lambda _, inputs: seen.append(to_numpy(inputs[0])[0]))
    for window in windows:
        model([window])
    return np.concatenate(seen).astype(np.float32)


@pytest.mark.parametrize("save", [save_granite, save_ernie])
@pytest.mark.parametrize("rules", [[], ["--rule=1=keep"]])
def test_each_layer_sees_the_quantised_ones_before_it(device, tmp_path, out, text, encoded, save, rules):
    from paddle_moe_ops.checkpoint.reader import Checkpoint
    from paddle_moe_ops.model.calibrating.text_calibration import TextCalibration
    from paddle_moe_ops.nn.quantizing import quantize_experts

    source = save(tmp_path / "source")
    assert command("quantize", source, out, "--format=wint2", "--text", text, "--training-tokens=0", *rules) == 0
    windows = TextCalibration.read(Checkpoint(source), text, 2**16).windows
    states = encoded[2].astype(np.float32)
    assert np.abs(states - block_inputs(out, windows, 2)).mean() < 2e-3
    if save is save_granite or not rules:
        assert np.abs(states - block_inputs(source, windows, 2)).mean() > 5e-2
    expected = quantize_experts(pmo.nn.MoE.from_pretrained(source, 2), {"w1": "wint2", "w2": "wint2"}, encoded[2])
    found = pmo.nn.MoE.from_pretrained(out, 2).expert_weights()
    assert [*map(weight_bytes, found)] == [*map(weight_bytes, expected.values())]
    assert json.loads((out / "config.json").read_text())["quantization_config"]["calibrated"] is True


@pytest.mark.parametrize("save", [save_granite, save_ernie])
def test_the_built_in_text_gives_a_model_that_needs_no_other_file(
    device, tmp_path, out, encoded, capsys, monkeypatch, save
):
    source = save(tmp_path / "source")
    assert command("quantize", source, out, "--format=wint2", "--calibrate", "--tokens=700") == 0
    assert {len(inputs) for inputs in encoded.values()} == {700}
    error = capsys.readouterr().err
    assert "Calibrating on 700 tokens" in error
    assert "Warning" not in error
    source.rename(tmp_path / "gone")
    assert text_models.chat(monkeypatch, out, "Hello\n", "--max-tokens=2") == 0


@pytest.mark.parametrize("format", ["wint2", "w8a8"])
def test_a_resumed_run_gives_the_same_bytes(tmp_path, source, out, text, encoded, capsys, format):
    options = ("--format", format, "--text", text)
    assert command("quantize", source, tmp_path / "whole", *options) == 0
    encoded.stop_at = 2
    assert command("quantize", source, out, *options) == 130
    encoded.stop_at = None
    encoded.clear()
    assert command("quantize", source, out, *options) == 0
    assert list(encoded) == [2]
    assert "Resumed: 2 of 3 layers" in capsys.readouterr().out
    assert contents(out) == contents(tmp_path / "whole")


@pytest.mark.parametrize(
    "change, again",
    [
        ("text", [0, 1, 2, 3]),
        ("--tokens=100", [0, 1, 2, 3]),
        ("embedding", [0, 1, 2, 3]),
        ("--rule=1=wint8", [1, 2, 3]),
    ],
)
def test_a_change_redoes_every_layer_after_it(tmp_path, out, text, encoded, change, again):
    source, options = save_granite(tmp_path / "source", layers=4), ["--format=wint4", "--text", text]
    encoded.stop_at = 3
    assert command("quantize", source, out, *options) == 130
    if change == "text":
        text.write_text(TEXT.replace("fox", "cat"))
    elif change == "embedding":
        tensors = checkpoints.load(source)
        tensors["model.embed_tokens.weight"] = -tensors["model.embed_tokens.weight"]
        checkpoints.safetensors.save_file(tensors, source / "model.safetensors")
    else:
        options.append(change)
    encoded.stop_at = None
    encoded.clear()
    assert command("quantize", source, out, *options) == 0
    assert list(encoded) == again


def test_one_block_is_in_memory_at_a_time(source, out, text, monkeypatch):
    alive, counts, initialize = weakref.WeakSet(), [], pmo.nn.MoE.__init__

    def counting(self, *arguments, **keywords):
        initialize(self, *arguments, **keywords)
        alive.add(self)
        counts.append(len(alive))

    monkeypatch.setattr(pmo.nn.MoE, "__init__", counting)
    assert command("quantize", source, out, "--format=wint4", "--text", text) == 0
    assert command("perplexity", out, "--text", text, "--reference", source) == 0
    assert set(counts) == {1}


@pytest.mark.parametrize("format, warned", [("wint2", True), ("wint2.75", True), ("wint4", False)])
def test_few_bits_without_calibration_warn(source, out, capsys, format, warned):
    assert command("quantize", source, out, "--format", format) == 0
    assert (f"{format} needs calibrating" in capsys.readouterr().err) == warned


@pytest.mark.parametrize("size", [64, 128])
def test_group_size_is_for_the_formats_that_take_it(tmp_path, out, size):
    source = checkpoints.save(tmp_path / "source")
    assert command("quantize", source, out, "--format=wint4", "--rule=1:up=wint2", "--group-size", size) == 0
    expected = pmo.nn.MoE.from_pretrained(source, 1).quantize("wint4", group_size=size).expert_weights()[1]
    w1, w2 = pmo.nn.MoE.from_pretrained(out, 1).expert_weights()
    assert w1.format == "wint2"
    assert_same_bits(to_numpy(w2.data), to_numpy(expected.data))


def test_progress_can_be_turned_off(source, out, capsys, monkeypatch):
    monkeypatch.setattr("paddle_moe_ops.checkpoint.convert.tqdm", partial(tqdm, disable=True))  # as by TQDM_DISABLE
    assert command("quantize", source, out, "--format=wint8") == 0
    assert not capsys.readouterr().err


def test_another_group_size_is_not_resumed(source, out, encoded):
    encoded.stop_at = 2
    assert command("quantize", source, out, "--format=wint4") == 130
    encoded.stop_at = None
    encoded.clear()
    assert command("quantize", source, out, "--format=wint4", "--group-size=64") == 0
    assert list(encoded) == [0, 1, 2]


@pytest.mark.parametrize(
    "options, message",
    [
        (["--calibrate", "--calibration=states"], "pass one of them"),
        (["--tokens=5"], "--tokens is for --calibrate or --text"),
        (["--calibrate", "--tokens=0"], "--tokens is 0 but must be from 1"),
        (["--format=fp8", "--group-size=64"], "group_size is 64 but must be None for fp8"),
        (["--revision=main"], "which needs a name on the hub"),
    ],
)
def test_bad_options(source, out, capsys, options, message):
    assert message in failure(capsys, "quantize", source, out, "--format=wint2", *options)
    assert not out.exists()
