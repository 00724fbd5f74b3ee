"""paddle-moe-ops quantize --bits, and the scales that it and --text train."""

import itertools
import json
import re

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops.nn.encoding import EncodingOptions
from tests.support import checkpoints
from tests.support.checkpoints import command, contents, failure
from tests.support.tensors import rounded, to_numpy
from tests.support.text_models import EXPERTS, LAYERS, SIZE, TEXT, save_ernie, save_granite

QUIET = 1  # a layer whose experts hardly add anything
WEIGHTS = LAYERS * EXPERTS * 3 * SIZE**2


@pytest.fixture
def source(tmp_path):
    folder = save_granite(tmp_path / "source")
    tensors, name = checkpoints.load(folder), f"model.layers.{QUIET}.block_sparse_moe.output_linear.weight"
    tensors[name] = rounded(np.float32(tensors[name]) / 100, "bfloat16")
    checkpoints.safetensors.save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(TEXT)
    return path


def stored_formats(folder):
    formats = json.loads((folder / "config.json").read_text())["quantization_config"]["formats"]
    return {int(layer): [names.get("up_gate_proj"), names.get("down_proj")] for layer, names in formats.items()}


def stored_bits(folder):
    files = (checkpoints.safetensors.deserialize(path.read_bytes()) for path in folder.glob("*.safetensors"))
    return 8 * sum(len(tensor["data"]) for file in files for name, tensor in file if ".experts." in name) / WEIGHTS


def divergence(capsys, folder, source, text):
    capsys.readouterr()
    assert command("perplexity", folder, "--text", text, "--reference", source, "--json") == 0
    return json.loads(capsys.readouterr().out)["kl_divergence"]


def test_the_bits_go_where_they_count(device, source, out, text, capsys):
    assert command("quantize", source, out, "--bits=4.5", "--text", text, "--training-tokens=300") == 0
    formats, printed = stored_formats(out), capsys.readouterr().out
    assert set(formats[QUIET]) <= {"trellis2", "trellis2.5"}
    assert set(formats[0]) <= {"trellis4", "wint8"}
    assert stored_bits(out) <= 4.5
    assert re.search(rf"up in {formats[0][0]}: 0\b", printed)
    assert re.search(r"held out from calibration: perplexity [\d.]+, from [\d.]+; KL divergence [\d.]+\.\n$", printed)


def test_bits_alone_calibrate_and_a_rule_overrides(tmp_path, out, capsys):
    source = save_ernie(tmp_path / "source")
    options = ("--bits=4.5", "--tokens=300", "--training-tokens=0", "--rule=2:down=wint4")
    assert command("quantize", source, out, *options) == 0
    assert stored_formats(out)[2][1] == "wint4"
    assert "Calibrating on 300 tokens" in capsys.readouterr().err


@pytest.mark.parametrize("bits", [2.1, 2.5, 3.3, 4.5])
def test_no_choice_within_the_budget_is_better(tmp_path, bits):
    from paddle_moe_ops.checkpoint.budget import ERRORS, SMALLEST, Budget, expert_bytes
    from paddle_moe_ops.checkpoint.plan import Plan, plan_formats
    from paddle_moe_ops.checkpoint.reader import Checkpoint

    folder = save_granite(tmp_path / "source", layers=2)
    checkpoints.edit_json(folder / "config.json", hidden_size=1024, intermediate_size=512)
    checkpoint = Checkpoint(folder)
    plan = Plan(plan_formats(checkpoint.moe_layers, SMALLEST, []))
    sensitivities = dict(zip(plan.formats, (1, 30, 4, 0.2), strict=True))

    def loss(formats):
        in_memory = expert_bytes(checkpoint, Plan(formats)) + 4 * EXPERTS * 128
        fits = 8 * in_memory <= bits * 2 * checkpoint.weights_per_layer
        return sum(ERRORS[formats[key]] * sensitivities[key] for key in formats) if fits else np.inf

    best = min(loss(dict(zip(plan.formats, names, strict=True))) for names in itertools.product(ERRORS, repeat=4))
    assert loss(Budget(bits, checkpoint, plan, []).spend(sensitivities)) == pytest.approx(best)
    assert best < np.inf


@pytest.mark.parametrize(
    "format, size, zero_point",
    [
        *((name, None, False) for name in ("trellis2.5", "wint2", "wint2.75", "w8a8", "mxfp4", "nvfp4", "fp8_block")),
        *(("wint4", 64, False), ("wint8", 32, False), ("wint4", 32, True), ("wint8", None, True)),
    ],
)
def test_a_budget_never_counts_too_few_bytes(source, out, text, format, size, zero_point):
    from paddle_moe_ops.checkpoint.budget import expert_bytes
    from paddle_moe_ops.checkpoint.plan import Plan, plan_formats
    from paddle_moe_ops.checkpoint.reader import Checkpoint

    options = EncodingOptions(group_size=size, zero_point=zero_point)
    group = [f"--group-size={size}"] * bool(size) + ["--zero-point"] * zero_point
    assert command("quantize", source, out, "--format", format, "--text", text, "--training-tokens=0", *group) == 0
    counted = expert_bytes(Checkpoint(source), Plan(plan_formats(range(LAYERS), format, []), options))
    assert 1 <= 8 * counted / WEIGHTS / stored_bits(out) < 1.2


def test_a_sensitivity_foretells_the_divergence(device, source, text):
    """With inputs that no feedback can exploit much, plain noise does what the encoder's would."""
    from paddle_moe_ops.checkpoint.reader import Checkpoint
    from paddle_moe_ops.model.calibrating.text_calibration import TextCalibration

    calibration = TextCalibration.read(Checkpoint(source), text, 512)
    foretold, generator, error = calibration.sensitivities(), np.random.default_rng(0), 1e-3

    def logs(model):
        logits = np.concatenate([to_numpy(model([window]))[0] for window in calibration.windows]).astype(np.float64)
        return logits - np.log(np.exp(logits).sum(1, keepdims=True))

    with paddle.no_grad():
        exact = logs(pmo.load(source, dtype="float32"))
        for name in ("w1", "w2"):
            model = pmo.load(source, dtype="float32")
            weight = getattr(model.layers[-1].mlp, name)
            values = to_numpy(weight)
            weight.set_value(values + np.float32(generator.normal(0, values.std() * error**0.5, values.shape)))
            measured = (np.exp(exact) * (exact - logs(model))).sum(1).mean()
            assert 0.5 < error * foretold[LAYERS - 1, name] / measured < 1.3
            assert foretold[QUIET, name] < foretold[0, name] / 1000


@pytest.mark.parametrize("options", [["--format=wint2"], ["--format=trellis2", "--rule=0=keep", "--rule=1:down=w8a8"]])
def test_training_changes_only_scales_and_brings_the_model_nearer(device, tmp_path, source, out, text, capsys, options):
    untrained, options = tmp_path / "untrained", [*options, "--text", text]
    assert command("quantize", source, untrained, *options, "--training-tokens=0") == 0
    assert command("quantize", source, out, *options) == 0
    before, after = checkpoints.load(untrained), checkpoints.load(out)
    changed = {name.rpartition(".")[2] for name in before if before[name].tobytes() != after[name].tobytes()}
    assert changed in ({"super_scales"}, {"weight_scale"})
    assert sorted(contents(out)) == sorted(contents(untrained))
    assert divergence(capsys, out, source, text) < 0.97 * divergence(capsys, untrained, source, text)


def test_a_run_killed_while_it_writes_trained_scales_resumes(tmp_path, source, out, text, capsys, monkeypatch):
    from paddle_moe_ops.checkpoint.convert import Conversion

    options, write = ("--bits=4", "--text", text, "--training-tokens=500"), Conversion._write_trained

    def interrupted(self, layer, scales):
        if layer == 1:
            raise KeyboardInterrupt
        write(self, layer, scales)

    assert command("quantize", source, tmp_path / "whole", *options) == 0
    with monkeypatch.context() as patch:
        patch.setattr(Conversion, "_write_trained", interrupted)
        assert command("quantize", source, out, *options) == 130
    assert command("quantize", source, out, *options) == 0
    assert "Resumed: 3 of 3 layers" in capsys.readouterr().out
    assert contents(out) == contents(tmp_path / "whole")


def test_a_text_too_short_to_hold_any_out(source, out, text, capsys):
    text.write_text("Hello")
    assert command("quantize", source, out, "--bits=3", "--text", text) == 0
    assert "too short to hold any of it out" in capsys.readouterr().out


def test_too_little_memory_for_training_is_found_first(source, out, capsys, monkeypatch):
    monkeypatch.setattr("paddle_moe_ops.model.calibrating.scale_training.host_bytes", lambda: 1000)
    assert "--training-tokens 0 leaves that step out" in failure(capsys, "quantize", source, out, "--bits=3")
    assert not out.exists()


@pytest.mark.parametrize(
    "options, message",
    [
        *(([f"--bits={bits}"], "but must be from 2 to 4.5") for bits in ("0", "1.9", "4.6", "nan")),
        (["--bits=2.4"], "in trellis2, the smallest format, the experts take 2.5, scales included"),
        (["--bits=3", "--rule=0=keep"], "with these rules the experts take 7"),
        (["--bits=3", "--calibration=states"], "--bits runs the model on a text"),
        (["--bits=3", "--training-tokens=-1"], "--training-tokens is -1"),
        (["--format=wint2", "--training-tokens=5"], "--training-tokens is for"),
    ],
)
def test_bad_options(source, out, capsys, options, message):
    assert message in failure(capsys, "quantize", source, out, *options)
    assert not out.exists()


@pytest.mark.parametrize("options", [[], ["--bits=3", "--format=wint2"]])
def test_bits_or_a_format_is_required(source, out, capsys, options):
    with pytest.raises(SystemExit, match="2"):
        command("quantize", source, out, *options)
    assert re.search("--bits.*--format|--format.*--bits", capsys.readouterr().err.splitlines()[-1])
