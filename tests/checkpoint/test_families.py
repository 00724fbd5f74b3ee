"""Checkpoints that transformers wrote, against the outputs of its own MoE blocks."""

import json
import shutil

import numpy as np
import pytest

import paddle_moe_ops as pmo
from tests.support import checkpoints
from tests.support.checkpoints import command
from tests.support.tensors import relative_error, rounded, to_numpy, to_tensor

pytestmark = pytest.mark.slow

FAMILIES = (
    "mixtral",
    "qwen2_moe",
    "qwen3_moe",
    "olmoe",
    "ernie4_5_moe",
    "deepseek_v3",
    "glm4_moe",
    "granitemoe",
    "gpt_oss",
    "qwen3_next",
    "qwen3_5_moe_text",
    "deepseek_v2",
    "minimax_m2",
)
NESTED = ("qwen3_5_moe",)
ENCODED = ("gpt_oss-mxfp4", "deepseek_v3-fp8")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("transformers")
    checkpoints.run_transformers(root, "tiny", root)
    return root


def expected_outputs(folder):
    arrays = dict(np.load(folder / "expected.npz"))
    return arrays.pop("x"), {int(layer): y for layer, y in arrays.items()}


def assert_matches(folder, x, outputs):
    assert len(outputs) == 2
    for layer in range(5):
        if layer in outputs:
            y = pmo.nn.MoE.from_pretrained(folder, layer=layer)(to_tensor(x))
            assert relative_error(to_numpy(y), outputs[layer]) < 1e-5
        else:
            with pytest.raises(ValueError, match=rf"layer {layer} (is dense|does not exist); the MoE layers are"):
                pmo.nn.MoE.from_pretrained(folder, layer=layer)


def test_every_family_is_covered():
    from paddle_moe_ops.checkpoint import families

    assert set(families.FAMILIES) == {*FAMILIES, "kimi_k2"}
    assert set(families.NESTED) == {*NESTED, "kimi_k25"}


@pytest.mark.parametrize("variant", ["", "-sharded", "-stacked"])
@pytest.mark.parametrize("family", [*FAMILIES, *NESTED])
def test_outputs_equal_those_of_transformers(device, saved, family, variant):
    folder = saved / f"{family}{variant}"
    assert (folder / checkpoints.INDEX).exists() == (variant == "-sharded")
    assert_matches(folder, *expected_outputs(folder))


def test_kimi_k2_is_deepseek_v3_under_another_name(saved, tmp_path):
    shutil.copytree(saved / "deepseek_v3", tmp_path, dirs_exist_ok=True)
    checkpoints.edit_json(tmp_path / "config.json", model_type="kimi_k2")
    assert_matches(tmp_path, *expected_outputs(tmp_path))


def test_kimi_k25_as_it_is_published(saved, tmp_path):
    """transformers saves the language model's layers under the vision tower's word for them."""
    source = saved / "kimi_k25"
    tensors = {name.replace("model.blocks", "model.layers"): array for name, array in checkpoints.load(source).items()}
    config = json.loads((source / "config.json").read_text())
    config["text_config"]["model_type"] = "kimi_k2"
    checkpoints.save(tmp_path, tensors, config, sharded=False)
    for folder in (tmp_path, saved / "kimi_k25-stacked"):
        assert_matches(folder, *expected_outputs(source))


def test_layers_that_predict_further_tokens_may_have_another_naming(saved, tmp_path):
    """As Qwen3.5 is published."""
    source = saved / "qwen3_5_moe-stacked"
    tensors = checkpoints.load(source) | {"mtp.layers.0.mlp.experts.0.gate_proj.weight": np.ones((64, 128), np.float32)}
    checkpoints.save(tmp_path, tensors, json.loads((source / "config.json").read_text()), sharded=False)
    assert_matches(tmp_path, *expected_outputs(source))


@pytest.mark.parametrize("name", NESTED)
def test_the_converter_keeps_the_other_towers_and_their_config(saved, tmp_path, name):
    assert command("quantize", saved / name, tmp_path, "--format=wint8") == 0
    before, after = (json.loads((folder / "config.json").read_text()) for folder in (saved / name, tmp_path))
    assert {"vision_config", "text_config"} < before.keys()
    assert {key: after[key] for key in before} == before
    kept = {key: array for key, array in checkpoints.load(saved / name).items() if ".experts." not in key}
    assert any("visual" in key or "vision" in key for key in kept)
    converted = checkpoints.load(tmp_path)
    assert all(converted[key].tobytes() == array.tobytes() for key, array in kept.items())


@pytest.mark.parametrize("name", ENCODED)
def test_mxfp4_and_block_scaled_fp8(device, saved, name):
    assert_matches(saved / name, *expected_outputs(saved / name))


@pytest.mark.parametrize("root", ["ernie", "model"])
def test_ernie_in_paddles_layout(device, saved, tmp_path, root):
    source = saved / "ernie4_5_moe"
    tensors = {name.replace("model", root, 1): array for name, array in checkpoints.load(source).items()}
    tensors = {name: array if "bias" in name else array.T for name, array in tensors.items()}
    for name in [name for name in tensors if ".gate_proj." in name]:
        halves = [tensors.pop(name), tensors.pop(name.replace("gate_proj", "up_proj"))]
        tensors[name.replace("gate_proj", "up_gate_proj")] = np.hstack(halves)
    checkpoints.save(tmp_path, tensors, json.loads((source / "config.json").read_text()), sharded=False)
    assert_matches(tmp_path, *expected_outputs(source))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name, layer", [("deepseek_v3", 2), ("gpt_oss", 0)])
def test_another_dtype_keeps_the_routing_exact(saved, name, layer, dtype):
    original = pmo.nn.MoE.from_pretrained(saved / name, layer).state_dict()
    for key, tensor in pmo.nn.MoE.from_pretrained(saved / name, layer, dtype=dtype).state_dict().items():
        expected = rounded(to_numpy(original[key]), "float32" if key.startswith(("router.", "selection")) else dtype)
        assert to_numpy(tensor).tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", [None, "bfloat16", "float16"])
def test_a_float32_router_over_bfloat16_experts_chooses_as_in_transformers(device, saved, tmp_path, dtype):
    source = saved / "ernie4_5_moe-mixed"
    expected = np.load(source / "routing.npz")
    assert command("quantize", source, tmp_path, "--format=wint8") == 0
    for folder in (source, tmp_path):
        layer = pmo.nn.MoE.from_pretrained(folder, 1, dtype=dtype)
        y, routing = layer(to_tensor(rounded(expected["x"], dtype or "bfloat16")), return_routing=True)
        assert to_numpy(y).dtype.name == (dtype or "bfloat16")
        np.testing.assert_array_equal(np.sort(to_numpy(routing.ids)), np.sort(expected["ids"]))


@pytest.mark.parametrize(
    "name", [*FAMILIES, *NESTED, *ENCODED, "mixtral-stacked", "granitemoe-stacked", "qwen2_moe-sharded"]
)
def test_a_converted_checkpoint_equals_the_quantised_layer(saved, tmp_path, name):
    x, outputs = expected_outputs(saved / name)
    first, last = outputs
    assert command("quantize", saved / name, tmp_path, "--format=keep", f"--rule={last}=wint2.75") == 0
    for layer, format in ((first, None), (last, "wint2.75")):
        original, converted = (pmo.nn.MoE.from_pretrained(folder, layer) for folder in (saved / name, tmp_path))
        original = original.quantize(format) if format else original
        assert to_numpy(converted(to_tensor(x))).tobytes() == to_numpy(original(to_tensor(x))).tobytes()


@pytest.mark.parametrize("name", ["mixtral", "granitemoe", *ENCODED])
def test_a_share_of_the_experts(saved, name):
    from paddle_moe_ops.checkpoint.reader import Checkpoint
    from paddle_moe_ops.checkpoint.stored_layer import Share, StoredLayer

    checkpoint = Checkpoint(saved / name)
    stored, share = StoredLayer(checkpoint, checkpoint.moe_layers[0]), Share([3, 1], range(10, 50))
    whole = pmo.nn.MoE.from_pretrained(saved / name, stored.number).state_dict()
    found = {key: stored.read_experts(key, "float32", share=share) for key in ("w1", "w2")}
    cuts = {"w1": np.s_[..., np.r_[10:50, 74:114]], "b1": np.s_[..., np.r_[10:50, 74:114]], "w2": np.s_[:, 10:50]}
    for key, tensor in (found | stored.read_rest("float32", share)).items():
        expected = to_numpy(whole[key])
        expected = expected[[3, 1]][cuts.get(key, ...)] if key in (*cuts, "b2") else expected
        np.testing.assert_array_equal(to_numpy(tensor), expected)
