"""Checkpoints that transformers wrote, against the outputs of its own MoE blocks."""

import importlib.util
import json
import re
import shutil
from pathlib import Path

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
    "deepseek_v32",
    "glm4_moe_lite",
    "glm_moe_dsa",
    "dots1",
    "solar_open",
    "exaone_moe",
    "nemotron_h",
    "hunyuan_v1_moe",
    "lfm2_moe",
    "flex_olmo",
    "granitemoeshared",
    "granitemoe_swa",
    "granitemoehybrid",
)
NESTED = ("qwen3_5_moe", "qwen3_vl_moe", "glm4v_moe")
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

    assert set(families.FAMILIES) == {*FAMILIES, *(f"{name}_text" for name in NESTED), "kimi_k2"}


def test_every_other_moe_family_of_transformers_is_refused_with_what_is_missing(tmp_path):
    from paddle_moe_ops.checkpoint import families

    if not (spec := importlib.util.find_spec("transformers")):
        pytest.skip("needs the transformers extra")
    sources = [path.read_text("utf-8") for path in Path(spec.origin).parent.glob("models/*/configuration_*.py")]
    with_experts = [text for text in sources if re.search(r"^    (\w*experts\w*|moe_\w+): ", text, re.M)]
    model_types = {re.findall(r'^    model_type = "(.+)"', text, re.M)[-1] for text in with_experts}
    others = model_types - {*families.FAMILIES, *NESTED}
    assert len(others) > 40
    for model_type in others:
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
        with pytest.raises(ValueError, match=rf'model_type is "{model_type}" .*what is missing for this one is \w+'):
            pmo.nn.MoE.from_pretrained(tmp_path, 0)


@pytest.mark.parametrize("variant", ["", "-sharded", "-stacked"])
@pytest.mark.parametrize("family", [*FAMILIES, *NESTED])
def test_outputs_equal_those_of_transformers(device, saved, family, variant):
    folder = saved / f"{family}{variant}"
    assert (folder / checkpoints.INDEX).exists() == (variant == "-sharded")
    assert_matches(folder, *expected_outputs(folder))


def test_another_limit_and_alpha_of_gpt_oss(device, saved):
    assert_matches(saved / "gpt_oss-limit", *expected_outputs(saved / "gpt_oss-limit"))
    assert pmo.nn.MoE.from_pretrained(saved / "gpt_oss", 0).activation == "swiglu_clamped"


# How the hub's configs differ from those that transformers saves.
PUBLISHED_KEYS = [
    ("deepseek_v3", {"model_type": "kimi_k2"}),
    ("dots1", {"scoring_func": "noaux_tc", "topk_method": "noaux_tc", "moe_layer_freq": 1}),
    ("glm_moe_dsa", {"mlp_layer_types": None}),
    ("minimax_m2", {"scoring_func": "sigmoid", "use_routing_bias": True, "shared_intermediate_size": 0}),
    ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "*E-E", "num_hidden_layers": 4}),
    ("hunyuan_v1_moe", {"moe_intermediate_size": [64, 64], "num_shared_expert": [1, 1], "use_mixed_mlp_moe": True}),
]


@pytest.mark.parametrize("family, changes", PUBLISHED_KEYS)
def test_keys_as_they_are_published(saved, tmp_path, family, changes):
    shutil.copytree(saved / family, tmp_path, dirs_exist_ok=True)
    checkpoints.edit_json(tmp_path / "config.json", **changes)
    assert_matches(tmp_path, *expected_outputs(tmp_path))


@pytest.mark.parametrize("family", [*FAMILIES, *NESTED])
def test_absent_keys_have_the_defaults_of_transformers(saved, tmp_path, family):
    shutil.copytree(saved / family, tmp_path, dirs_exist_ok=True)
    config, chosen = (json.loads((tmp_path / name).read_text()) for name in ("config.json", "chosen.json"))
    text = config.get("text_config", config)
    for key in text.keys() - {*chosen, "model_type"}:
        del text[key]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_matches(tmp_path, *expected_outputs(tmp_path))


def test_qwen3_vl_with_the_input_axis_first(device, saved, tmp_path):
    """As it is published. w1 is square here, so only w2 shows the orientation, and a conversion must record it."""
    source, folder = saved / "qwen3_vl_moe-stacked", tmp_path / "published"
    tensors = {name: w.swapaxes(1, 2) if ".experts." in name else w for name, w in checkpoints.load(source).items()}
    checkpoints.save(folder, tensors, json.loads((source / "config.json").read_text()), sharded=False)
    x, outputs = expected_outputs(source)
    assert_matches(folder, x, outputs)
    assert command("quantize", folder, tmp_path / "converted", "--format=keep", "--rule=down=wint8") == 0
    y = pmo.nn.MoE.from_pretrained(tmp_path / "converted", 1)(to_tensor(x))
    assert relative_error(to_numpy(y), outputs[1]) < 0.02


def test_telling_the_orientation_opens_no_other_layers_shard(saved, tmp_path):
    source = saved / "qwen3_vl_moe-stacked"
    tensors = {name: w.swapaxes(1, 2) if ".experts." in name else w for name, w in checkpoints.load(source).items()}
    tensors = {name.replace("language_model.", ""): array for name, array in tensors.items() if ".layers." in name}
    checkpoints.save(tmp_path, tensors, json.loads((source / "config.json").read_text()))
    (tmp_path / "part-1.safetensors").unlink()
    x, outputs = expected_outputs(source)
    assert relative_error(to_numpy(pmo.nn.MoE.from_pretrained(tmp_path, 2)(to_tensor(x))), outputs[2]) < 1e-5


def test_a_shared_expert_beside_the_block_is_not_passed_over(saved, tmp_path):
    shutil.copytree(saved / "granitemoeshared", tmp_path, dirs_exist_ok=True)
    checkpoints.edit_json(tmp_path / "config.json", shared_intermediate_size=0)
    with pytest.raises(ValueError, match=r"layers.0.shared_mlp.input_linear.weight belongs to a shared expert, but"):
        pmo.nn.MoE.from_pretrained(tmp_path, 0)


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


@pytest.mark.parametrize("place", ["top", "text_config"])
def test_a_nested_config_states_its_quantisation_in_either_place(saved, tmp_path, place):
    from paddle_moe_ops.checkpoint.reader import Checkpoint

    source, folder = saved / "deepseek_v3-fp8", tmp_path / "nested"
    text = json.loads((source / "config.json").read_text())
    config = {"model_type": "kimi_k25", "text_config": text}
    if place == "top":
        config["quantization_config"] = text.pop("quantization_config")
    tensors = {f"language_model.{entry.name}": entry.array() for entry in Checkpoint(source).shards.entries()}
    checkpoints.save(folder, tensors, config, sharded=False)
    x, outputs = expected_outputs(source)
    assert_matches(folder, x, outputs)
    assert command("quantize", folder, tmp_path / "converted", "--format=wint8") == 0
    y = pmo.nn.MoE.from_pretrained(tmp_path / "converted", 2)(to_tensor(x))  # its shared expert is still fp8
    assert relative_error(to_numpy(y), outputs[2]) < 0.02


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
    "name",
    [*FAMILIES, *NESTED, *ENCODED, "gpt_oss-limit", "mixtral-stacked", "granitemoe-stacked", "qwen2_moe-sharded"],
)
def test_a_converted_checkpoint_equals_the_quantised_layer(saved, tmp_path, name):
    x, outputs = expected_outputs(saved / name)
    first, last = outputs
    assert command("quantize", saved / name, tmp_path, "--format=keep", f"--rule={last}=wint2.75") == 0
    for layer, format in ((first, None), (last, "wint2.75")):
        original, converted = (pmo.nn.MoE.from_pretrained(folder, layer) for folder in (saved / name, tmp_path))
        original = original.quantize(format) if format else original
        assert to_numpy(converted(to_tensor(x))).tobytes() == to_numpy(original(to_tensor(x))).tobytes()


@pytest.mark.parametrize("name", ["mixtral", "granitemoe", "nemotron_h", *ENCODED])
def test_a_share_of_the_experts(saved, name):
    from paddle_moe_ops.checkpoint.reader import Checkpoint
    from paddle_moe_ops.checkpoint.stored_layer import Share, StoredLayer

    checkpoint = Checkpoint(saved / name)
    stored, share = StoredLayer(checkpoint, checkpoint.moe_layers[0]), Share([3, 1], range(10, 50))
    whole = pmo.nn.MoE.from_pretrained(saved / name, stored.number).state_dict()
    found = {key: stored.read_experts(key, "float32", share=share) for key in ("w1", "w2")}
    columns = np.r_[10:50] if name == "nemotron_h" else np.r_[10:50, 74:114]  # it has no gate half
    cuts = {"w1": np.s_[..., columns], "b1": np.s_[..., columns], "w2": np.s_[:, 10:50]}
    for key, tensor in (found | stored.read_rest("float32", share)).items():
        expected = to_numpy(whole[key])
        expected = expected[[3, 1]][cuts.get(key, ...)] if key in (*cuts, "b2") else expected
        np.testing.assert_array_equal(to_numpy(tensor), expected)
