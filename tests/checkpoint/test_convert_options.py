"""paddle-moe-ops quantize --shared and --zero-point."""

import json
import re

import numpy as np
import pytest

import paddle_moe_ops as pmo
from tests.support import checkpoints, text_models
from tests.support.checkpoints import command, failure, weight_bytes
from tests.support.tensors import assert_same_bits, relative_error, rounded, to_numpy, to_tensor

load = pmo.nn.MoE.from_pretrained


def weights(layer):
    return [*layer.expert_weights(), *layer.shared.expert_weights()]


def formats(folder, layer):
    return [getattr(weight, "format", None) for weight in weights(load(folder, layer))]


def section(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def printed(capsys):
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize(
    ("flags", "format", "options"),
    [
        ("--format=wint2 --shared", "wint2", {"shared": True}),
        ("--format=keep --shared=fp8", None, {"shared": "fp8"}),
        ("--format=wint8 --zero-point", "wint8", {"zero_point": True}),
        (
            "--format=mxfp4 --shared=wint4 --zero-point --group-size=64",
            "mxfp4",
            {"shared": "wint4", "zero_point": True, "group_size": 64},
        ),
    ],
)
def test_the_result_is_what_the_layers_method_gives(device, source, out, flags, format, options):
    assert command("quantize", source, out, *flags.split(), "--device", device) == 0
    expected = load(source, 2).quantize(format, **options)
    assert [*map(weight_bytes, weights(load(out, 2)))] == [*map(weight_bytes, weights(expected))]
    assert section(out)["format_version"] == 2  # which 0.1.0 refuses


def test_what_is_written_and_reported(source, out, capsys):
    assert command("quantize", source, out, "--format=wint4", "--rule=2:down=keep", "--shared") == 0
    assert formats(out, 2) == ["wint4", None, "wint4", None]
    stem = "ernie.layers.2.mlp.shared_experts."
    assert {name.removeprefix(stem) for name in checkpoints.load(out) if name.startswith(stem)} == {
        *("up_gate_proj.quant_weight", "up_gate_proj.weight_scale", "down_proj.weight")
    }
    sizes = [array.nbytes for name, array in checkpoints.load(out).items() if "experts" in name]
    bits, lines = 8 * sum(sizes) / (3 * 5 * 3 * checkpoints.HIDDEN * checkpoints.WIDTH), printed(capsys)
    assert "1 shared wint4 wint4 144.0 KiB 37.0 KiB 4.11" in lines
    assert any(line.startswith(f"all 2.1 MiB {sum(sizes) / 1024:.1f} KiB {bits:.2f}") for line in lines)
    assert command("info", out) == 0
    assert "shared experts 3 in wint4, 146.8 KiB" in printed(capsys)


def test_a_shared_expert_in_the_other_row_order_expands(source, out):
    assert command("quantize", source, out, "--format=keep", "--shared=wint2", "--k-order=permuted") == 0
    packed, expanded = (load(out, 1, dtype="float32", keep_quantized=keep) for keep in (True, False))
    assert weights(packed)[2].k_order == "permuted"
    assert_same_bits(to_numpy(expanded.shared.w1), weights(packed)[2].dequantize_expert(0))


def test_calibration_reaches_the_shared_expert(tmp_path, source, out):
    checkpoints.safetensors.save_file(states := checkpoints.calibration_states(), tmp_path / "states")
    flags = "--format=keep", "--shared=wint4", "--calibration", tmp_path / "states"
    assert command("quantize", source, out, *flags) == 0
    expected = load(source, 3).quantize(None, states["layers.3"], shared="wint4")
    assert [*map(weight_bytes, weights(load(out, 3)))] == [*map(weight_bytes, weights(expected))]


def test_a_whole_model_loads(tmp_path, out):
    source, ids = text_models.save_ernie(tmp_path / "model"), to_tensor(np.arange(12)[None])
    assert command("quantize", source, out, "--format=wint8", "--shared", "--zero-point", "--group-size=32") == 0
    model = pmo.load(out, dtype="float32")
    assert [weight.format for weight in weights(model.layers[1].mlp)] == ["wint8"] * 4
    assert 0 < relative_error(to_numpy(model(ids)), to_numpy(pmo.load(source, dtype="float32")(ids))) < 0.03


@pytest.mark.parametrize("flag", ["--shared", "--shared=wint8"])
def test_a_budget_counts_the_shared_experts(tmp_path, out, capsys, flag):
    from paddle_moe_ops.checkpoint.budget import ERRORS

    source, name = text_models.save_ernie(tmp_path / "model"), "model.layers.1.mlp.shared_experts.down_proj.weight"
    tensors = checkpoints.load(source)
    tensors[name] = rounded(np.float32(tensors[name]) / 100, "bfloat16")
    checkpoints.safetensors.save_file(tensors, source / "model.safetensors")
    assert command("quantize", source, out, "--bits=4.5", "--tokens=200", "--training-tokens=100", flag) == 0
    stored = sum(array.nbytes for name, array in checkpoints.load(out).items() if "experts" in name)
    bits = 8 * stored / (2 * 5 * 3 * text_models.SIZE**2)
    assert 4 < bits <= 4.5
    assert re.search(rf"^all .* {bits:.2f} ", "\n".join(printed(capsys)), re.MULTILINE)
    if flag == "--shared":
        quiet, loud = ([list(ERRORS).index(format) for format in formats(out, layer)[2:]] for layer in (1, 2))
        assert max(quiet) < min(loud)
    else:
        assert formats(out, 1)[2:] == ["wint8"] * 2


def test_a_resumed_run_keeps_no_layer_with_other_options(tmp_path, source, out, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    for flag in "--zero-point", "--shared":
        with monkeypatch.context() as patch:
            patch.setattr("paddle_moe_ops.checkpoint.convert.Conversion._write_descriptions", interrupt)
            assert command("quantize", source, out / flag, "--format=wint4") == 130
        for folder in out / flag, tmp_path / flag:
            assert command("quantize", source, folder, "--format=wint4", flag) == 0
        assert checkpoints.contents(out / flag) == checkpoints.contents(tmp_path / flag)


def test_missing_zero_points_are_an_error(source, out):
    assert command("quantize", source, out, "--format=wint4") == 0
    checkpoints.edit_json(out / "config.json", quantization_config=section(out) | {"zero_point": True})
    with pytest.raises(ValueError, match=r"up_gate_proj\.zero_point is missing"):
        load(out, 1)


@pytest.mark.parametrize(
    ("save", "flags", "message"),
    [
        (text_models.save_granite, "--format=wint4 --shared", "describes no shared expert, so leave out --shared"),
        (text_models.save_granite, "--format=wint2 --zero-point", "zero_point is True but wint2 has none"),
        (text_models.save_ernie, "--bits=3 --shared=wint8", "--bits is 3 but with --shared wint8 the experts take 3.7"),
    ],
)
def test_bad_options(tmp_path, out, capsys, save, flags, message):
    assert message in failure(capsys, "quantize", save(tmp_path / "model"), out, *flags.split())
    assert not out.exists()
