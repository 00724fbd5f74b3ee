"""paddle-moe-ops quantize."""

import json

import numpy as np
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops.nn.encoding import EncodingOptions
from paddle_moe_ops.nn.quantizing import quantize_experts
from tests.support import checkpoints
from tests.support.checkpoints import (
    HIDDEN,
    calibration_states,
    command,
    ernie_tensors,
    failure,
    formats_in,
    save,
    stacked,
    weight_bytes,
)
from tests.support.moe_cases import FORMATS
from tests.support.tensors import assert_same_bits, relative_error, rounded, to_numpy, to_tensor

load = pmo.nn.MoE.from_pretrained


@pytest.mark.parametrize("format, k_order", [*((format, "natural") for format in FORMATS), ("wint2", "permuted")])
def test_the_result_loads_as_the_quantised_weights(device, source, out, format, k_order):
    assert command("quantize", source, out, "--format", format, "--k-order", k_order, "--device", device) == 0
    layer = load(source, 3)
    layer.set_expert_weights(*(to_tensor(stacked(ernie_tensors(), 3, name)) for name in ("up_gate_proj", "down_proj")))
    expected = quantize_experts(layer, {"w1": format, "w2": format}, options=EncodingOptions(k_order))
    for weight, name in zip(load(out, 3).expert_weights(), ("w1", "w2"), strict=True):
        assert weight_bytes(weight) == weight_bytes(expected[name])


def test_what_is_written(source, out):
    assert command("quantize", source, out, "--format=wint2", "--k-order=permuted") == 0
    tensors, stem = checkpoints.load(out), "ernie.layers.2.mlp.experts.3.down_proj."
    assert {name[len(stem) :]: (a.dtype.name, a.shape) for name, a in tensors.items() if name.startswith(stem)} == {
        "quant_weight": ("uint8", (48, 128)),
        "weight_scale": ("uint8", (2, 128)),
        "super_scales": ("bfloat16", (128,)),
        "code_scale": ("float32", (128,)),
        "code_zp": ("float32", (128,)),
    }
    for name, array in ernie_tensors().items():
        if ".experts." in name:
            assert name not in tensors
        else:
            assert_same_bits(tensors[name], array)
    assert json.loads((out / "config.json").read_text()) == checkpoints.ERNIE | {
        "is_quantized": True,
        "quantization_config": {
            "quant_method": "paddle_moe_ops",
            "format_version": 1,
            "k_order": "permuted",
            "naming": "paddle",
            "dtype": "bfloat16",
            "calibrated": False,
            "formats": {layer: {"up_gate_proj": "wint2", "down_proj": "wint2"} for layer in "123"},
            "source": {},
        },
    }
    shards = [f"model-0000{number}-of-00005.safetensors" for number in range(1, 6)]
    assert sorted(path.name for path in out.iterdir()) == ["config.json", *shards, checkpoints.INDEX, "tokenizer.json"]
    assert {path.stat().st_mode for path in out.iterdir()} == {(source / "config.json").stat().st_mode}
    with pytest.raises(ValueError, match="states the row order 'permuted', but k_order is 'natural'"):
        load(out, 2, k_order="natural")


def test_the_closing_table(source, out, capsys):
    assert command("quantize", source, out, "--format=wint2.5", "--rule=3=keep") == 0
    output = capsys.readouterr()
    rows = {line.split()[0]: line.split()[1:] for line in output.out.splitlines() if line}
    assert "100%" in output.err
    assert rows["2"][:-1] == ["wint2.5", "wint2.5", "576.0", "KiB", "94.0", "KiB", "2.61"]
    assert rows["3"] == ["bfloat16", "bfloat16", "576.0", "KiB", "576.0", "KiB", "16.00", "0.000"]
    layers = [load(folder, 2) for folder in (out, source)]
    x = to_tensor(rounded(np.random.default_rng(7).standard_normal((256, HIDDEN)), "bfloat16"))
    for layer in layers:
        layer.shared = None
    assert float(rows["2"][-1]) == pytest.approx(relative_error(*(to_numpy(layer(x)) for layer in layers)), rel=0.05)


def test_calibration(device, source, out, tmp_path):
    states, file = calibration_states(), tmp_path / "states.safetensors"
    checkpoints.safetensors.save_file(states, file)
    assert command("quantize", source, out, "--format=wint2", "--rule=3:up=keep", "--calibration", file) == 0
    for layer in (1, 2):
        expected = load(source, layer).quantize("wint2", calibration=states[f"layers.{layer}"])
        assert [*map(weight_bytes, load(out, layer).expert_weights())] == [
            *map(weight_bytes, expected.expert_weights())
        ]
    assert formats_in(out)[2] == [None, "wint2"]
    assert json.loads((out / "config.json").read_text())["quantization_config"]["calibrated"] is True


def test_smooth_scale_is_written_and_loaded(device, source, out, tmp_path):
    from paddle_moe_ops.checkpoint.reader import Checkpoint
    from paddle_moe_ops.checkpoint.stored_layer import Share, StoredLayer

    states, file = calibration_states(), tmp_path / "states.safetensors"
    checkpoints.safetensors.save_file(states, file)
    assert command("quantize", source, out, "--format=w8a8", "--rule=3:down=wint4", "--calibration", file) == 0
    expected, found = load(source, 2).quantize("w8a8", states["layers.2"]).state_dict(), load(out, 2).state_dict()
    assert set(found) == set(expected)
    for key, tensor in expected.items():
        assert_same_bits(to_numpy(found[key]), to_numpy(tensor))
    part = StoredLayer(Checkpoint(out), 2).read_rest("bfloat16", Share([2, 0], range(64, 128)))
    assert_same_bits(to_numpy(part["smooth_scale"]), to_numpy(expected["smooth_scale"])[[2, 0], 64:128])
    assert load(out, 3).smooth_scale is None
    shard, name = out / "model-00004-of-00005.safetensors", "ernie.layers.2.mlp.experts.1.down_proj.smooth_scale"
    tensors = checkpoints.safetensors.load_file(shard)
    checkpoints.safetensors.save_file(tensors | {name: tensors[name] * np.inf}, shard)
    with pytest.raises(ValueError, match=f"{name} holds NaN or infinity"):
        load(out, 2)


@pytest.mark.parametrize(
    "states, message",
    [
        (None, "the tensor layers.3 is missing"),
        (np.zeros((5, 64), np.float32), "layers.3 has shape [5, 64] but must be [tokens, 128]"),
        (np.zeros((0, HIDDEN), np.float32), "layers.3 has shape [0, 128]"),
        (np.zeros((5, HIDDEN), np.int32), "layers.3 is int32"),
        (np.full((5, HIDDEN), np.inf, np.float16), "layers.3 holds NaN or infinity"),
    ],
)
def test_bad_calibration_states(source, out, tmp_path, capsys, states, message):
    file, arrays = tmp_path / "states.safetensors", calibration_states() | {"layers.3": states}
    checkpoints.safetensors.save_file({name: array for name, array in arrays.items() if array is not None}, file)
    assert f"{file}: {message}" in failure(capsys, "quantize", source, out, "--format=wint2", "--calibration", file)
    assert not out.exists()


@pytest.mark.parametrize("name", ["layers.4", "layers.2.mask"])
def test_calibration_states_of_another_model(source, out, tmp_path, capsys, name):
    file = tmp_path / "states.safetensors"
    checkpoints.safetensors.save_file(calibration_states() | {name: np.ones((5, HIDDEN), np.float32)}, file)
    line = failure(capsys, "quantize", source, out, "--format=wint2", "--calibration", file)
    assert f"{name} names no layer of this model, whose layers are 0-3" in line
    assert not out.exists()


def test_a_tensor_that_the_index_omits_is_copied(out, tmp_path):
    source = save(tmp_path / "model", ernie_tensors() | {"ernie.layers.2.step": np.float32([7])})
    listed = json.loads((source / checkpoints.INDEX).read_text())["weight_map"]
    del listed["ernie.layers.2.step"]
    checkpoints.edit_json(source / checkpoints.INDEX, weight_map=listed)
    assert command("quantize", source, out, "--format=wint8") == 0
    assert checkpoints.load(out)["ernie.layers.2.step"] == 7


def test_later_rules_win(source, out):
    rules = ["--rule=down=wint2.5", "--rule=0-1=wint2.75", "--rule=3:up=keep"]
    assert command("quantize", source, out, "--format=wint2", *rules) == 0
    assert formats_in(out) == [["wint2.75", "wint2.75"], ["wint2", "wint2.5"], [None, "wint2.5"]]
    assert_same_bits(to_numpy(load(out, 3).w1), stacked(ernie_tensors(), 3, "up_gate_proj"))


@pytest.mark.parametrize(
    "option, message",
    [
        *((f"--rule={rule}", "must look like") for rule in ("wint2", "=wint2", "1:=wint2", "1down=wint2", "-1=wint2")),
        *((f"--rule={rule}", "must end in one of =wint2,") for rule in ("1", "1=wint3")),
        *((f"--rule={rule}", "matches no MoE layer; they are 1-3") for rule in ("0=wint2", "3-1=wint2", "9=wint2")),
        ("--rule=1-3=keep", "nothing to convert"),
        ("--device=gpu:99", "--device is 'gpu:99' but this Paddle has only cpu"),
    ],
)
def test_bad_options(source, out, capsys, option, message):
    assert message in failure(capsys, "quantize", source, out, "--format=wint2", option)
    assert not out.exists()


def test_a_converted_checkpoint_is_not_converted_again(source, out, tmp_path, capsys):
    assert command("quantize", source, out, "--format=wint2") == 0
    assert "is already quantised" in failure(capsys, "quantize", out, tmp_path / "again", "--format=wint2")


@pytest.mark.parametrize("format, group_size", [("mxfp4", None), ("nvfp4", None), ("fp8_block", None), ("wint4", 32)])
def test_the_published_formats_are_written_too(source, out, format, group_size):
    options = [f"--group-size={group_size}"] * bool(group_size)
    assert command("quantize", source, out, "--format", format, *options) == 0
    expected = pmo.nn.MoE.from_pretrained(source, 2).quantize(format, group_size=group_size).expert_weights()
    found = pmo.nn.MoE.from_pretrained(out, 2).expert_weights()
    assert [*map(weight_bytes, found)] == [*map(weight_bytes, expected)]


@pytest.mark.parametrize("format", ["wint2", "w8a8"])
def test_a_converted_checkpoint_expands_when_asked(source, out, tmp_path, format):
    checkpoints.safetensors.save_file(calibration_states(), tmp_path / "states")
    assert command("quantize", source, out, "--format", format, "--calibration", tmp_path / "states") == 0
    packed, plain = (pmo.nn.MoE.from_pretrained(out, 2, dtype="float32", keep_quantized=keep) for keep in (True, False))
    w1, w2 = (to_numpy(weight.dequantize()) for weight in packed.expert_weights())
    np.testing.assert_array_equal(to_numpy(plain.w1), w1)
    factors = to_numpy(packed.smooth_scale)[..., None] if format == "w8a8" else 1
    np.testing.assert_array_equal(to_numpy(plain.w2), w2 * factors)
    assert plain.smooth_scale is None
