"""Checkpoints that compressed-tensors wrote, or that it and transformers decoded, against their decompressed twins."""

import importlib.util
import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import paddle_moe_ops as pmo
from paddle_moe_ops.checkpoint.projections import Projection, Selection
from paddle_moe_ops.checkpoint.reader import Checkpoint
from paddle_moe_ops.checkpoint.stored_layer import StoredLayer
from tests.checkpoint.schemes.small_qwen import IDS, LAYER, save
from tests.distributed.layers import part_of
from tests.distributed.test_shares import group
from tests.support import checkpoints
from tests.support.damage import json_with_a_change, may_be_refused, tensors_with_a_change
from tests.support.tensors import relative_error, to_numpy

pytestmark = pytest.mark.slow

# The formats of w1 and w2, then of the shared expert's, or one for all.
CASES = {
    **dict.fromkeys(("compressed-int4", "compressed-int4-asymmetric", "awq"), ("wint4",) * 4),
    **dict.fromkeys(("compressed-int8-channel", "compressed-int8-tensor", "compressed-w8a8"), ("wint8",) * 4),
    **dict.fromkeys(("compressed-fp8-tensor", "compressed-fp8-channel", "compressed-fp8-block"), ("fp8_block",) * 4),
    **dict.fromkeys(("fp8-float32", "fp8-bfloat16", "fp8-uint8"), ("fp8_block",) * 4),
    **dict.fromkeys(("compressed-nvfp4", "modelopt"), ("nvfp4",) * 4),
    "compressed-mxfp4": ("mxfp4",) * 4,
    "compressed-mixed": ("nvfp4", "wint4", "fp8_block", "fp8_block"),
    "deepseek-v4": ("mxfp4", "mxfp4", "fp8_block", "fp8_block"),
    "gpt-oss": ("mxfp4", "mxfp4"),
}
UP = f"{LAYER}.mlp.experts.1.up_proj"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    if not importlib.util.find_spec("compressed_tensors"):
        pytest.skip("needs the transformers extra")
    root = tmp_path_factory.mktemp("published")
    checkpoints.run_transformers(root, root, script=Path(__file__).with_name("oracle.py"))
    return root


def weights_of(layer):
    return [*layer.expert_weights(), *(layer.shared.expert_weights() if layer.shared else ())]


def formats_of(layer):
    return tuple(getattr(weight, "format", None) for weight in weights_of(layer))


def values_of(layer):
    return [to_numpy(w.dequantize() if isinstance(w, pmo.QuantizedWeight) else w).squeeze() for w in weights_of(layer)]


def assert_same_values(layer, twin):
    for found, expected in zip(values_of(layer), values_of(twin), strict=True):
        np.testing.assert_array_equal(found, expected)


def assert_logits(folder, twin):
    np.testing.assert_allclose(to_numpy(pmo.load(folder)(IDS)), np.load(twin / "logits.npy"), rtol=0, atol=1e-4)


def parts(folder):
    """Its tensors and its quantization_config."""
    tensors = {entry.name: entry.array().copy() for entry in Checkpoint(folder).shards.entries()}
    return tensors, json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("case", CASES)
def test_whole_models_give_the_logits_of_transformers(device, saved, case):
    assert_logits(saved / case, saved / f"{case}-decoded")
    assert formats_of(pmo.load(saved / case).layers[0].mlp) == CASES[case]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("keep", [True, False, None])
def test_every_value_is_the_oracles(saved, case, keep):
    layer = pmo.nn.MoE.from_pretrained(saved / case, 0, keep_quantized=keep)
    assert_same_values(layer, pmo.nn.MoE.from_pretrained(saved / f"{case}-decoded", 0))
    expanded = () if keep else CASES[case]
    if keep is None:
        expanded = ("mxfp4",) if case == "gpt-oss" else () if case.startswith("compressed") else ("fp8_block",)
    assert formats_of(layer) == tuple(None if format in expanded else format for format in CASES[case])


@pytest.mark.parametrize("case", CASES)
def test_the_memory_that_is_foretold_is_that_taken(saved, case):
    layer, stored = pmo.load(saved / case).layers[0].mlp, StoredLayer(Checkpoint(saved / case), 0, True)
    assert stored.routed.loaded_bytes("float32") == sum(weight.nbytes for weight in layer.expert_weights())


@pytest.mark.parametrize("case", ["awq", "compressed-fp8-channel", "fp8-float32", "modelopt", "gpt-oss"])
@pytest.mark.parametrize("mode", ["expert", "tensor"])
def test_a_rank_reads_its_share(saved, case, mode):
    whole = pmo.nn.MoE.from_pretrained(saved / f"{case}-decoded", 0)
    ranks = whole.intermediate_size // 64
    for rank in range(ranks):
        layer = pmo.nn.MoE.from_pretrained(saved / case, 0, keep_quantized=True, group=group(rank, ranks), mode=mode)
        for name, weight in zip(("w1", "w2"), layer.expert_weights(), strict=True):
            expected = part_of(name, to_numpy(getattr(whole, name)), mode, rank, ranks)
            np.testing.assert_array_equal(to_numpy(weight.dequantize()), expected)


@pytest.mark.parametrize("case", ["awq", "compressed-mixed", "deepseek-v4", "modelopt", "gpt-oss"])
def test_converting_one_is_converting_its_twin(saved, tmp_path, case):
    """What is kept or copied is still in the source's scheme."""
    for name in (case, f"{case}-decoded"):
        assert checkpoints.command("quantize", saved / name, tmp_path / name, "--format=wint8", "--rule=up=keep") == 0
    model, twin = pmo.load(tmp_path / case), pmo.load(tmp_path / f"{case}-decoded")
    assert formats_of(model.layers[0].mlp) == (CASES[case][0], "wint8", *CASES[case][2:])
    assert_same_values(model.layers[0].mlp, twin.layers[0].mlp)
    assert relative_error(to_numpy(model(IDS)), to_numpy(twin(IDS))) < 1e-4


def test_info_counts_the_packed_size(saved, capsys):
    assert checkpoints.command("info", saved / "compressed-mixed") == 0
    printed = capsys.readouterr().out
    assert "compressed-tensors; the routed experts load as 1" in printed
    assert printed.split()[-6:] == ["0", "nvfp4", "wint4", "126.1", "KiB", "4.67"]


def test_modelopts_side_file_with_mixed_layers_and_a_quantised_cache(saved, tmp_path):
    (tensors, _), (eight_bits, _) = parts(saved / "modelopt"), parts(saved / "compressed-fp8-tensor")
    tensors = {name: array for name, array in tensors.items() if "self_attn" not in name}
    tensors |= {name: array.squeeze() for name, array in eight_bits.items() if "self_attn" in name}
    twin = checkpoints.load(saved / "modelopt-decoded")
    twin |= {name: a for name, a in checkpoints.load(saved / "compressed-fp8-tensor-decoded").items() if "attn" in name}
    folder = save(tmp_path / "mixed", tensors | {f"{LAYER}.self_attn.k_proj.k_scale": np.float32(1)})
    layers = {f"{LAYER}.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16}, "q_proj": {"quant_algo": "FP8"}}
    keys = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8", "quantized_layers": layers}
    (folder / "hf_quant_config.json").write_text(json.dumps({"producer": {"name": "modelopt"}, "quantization": keys}))
    expected = to_numpy(pmo.load(save(tmp_path / "twin", twin))(IDS))
    assert relative_error(to_numpy(pmo.load(folder)(IDS)), expected) < 1e-4


def test_the_config_may_be_that_of_a_language_model_among_others(saved, tmp_path):
    config = json.loads((shutil.copytree(saved / "awq", tmp_path / "awq") / "config.json").read_text())
    (tmp_path / "awq/config.json").write_text(json.dumps({"model_type": "towers", "text_config": config}))
    assert_logits(tmp_path / "awq", saved / "awq-decoded")


@pytest.mark.parametrize(
    "case, keys, shape",
    [
        ("tensor", {"quant_method": "fp8", "activation_scheme": "static"}, lambda rows, *_: ()),
        ("channel", {"quant_method": "fp8"}, lambda rows, _: (rows, 1)),
        ("channel", {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, lambda rows, _: (rows,)),
        ("block", {"quant_algo": "FP8_PB_WO"}, lambda rows, columns: (rows, 1, columns, 1)),
    ],
)
def test_fp8_under_other_labels(saved, tmp_path, case, keys, shape):
    tensors, _ = parts(saved / f"compressed-fp8-{case}")
    tensors |= {name: array.reshape(shape(*array.shape)) for name, array in tensors.items() if "weight_scale" in name}
    assert_logits(save(tmp_path, tensors, keys), saved / f"compressed-fp8-{case}-decoded")


def test_block_fp8_with_the_inputs_first(saved, tmp_path):
    """As Qwen3-VL stacks its experts."""
    tensors, keys = parts(saved / "fp8-float32")
    for tail in ("", "_scale_inv"):
        pieces = [tensors.pop(f"{LAYER}.mlp.experts.{e}.down_proj.weight{tail}").T for e in range(3)]
        tensors[f"down{tail}"] = np.stack(pieces)
    stack = Checkpoint(save(tmp_path, tensors, keys)).find_matrices("down", (3, 192, 128), out_first=False)
    projection = Projection([[(stack, (expert,))] for expert in range(3)], (3, 192, 128))
    expected = to_numpy(pmo.nn.MoE.from_pretrained(saved / "fp8-float32-decoded", 0).w2)
    whole = Selection.whole(projection.shape)
    for found in (projection.read_packed(whole).dequantize(), projection.read_floats(whole, "float32")):
        np.testing.assert_array_equal(to_numpy(found), expected)


def test_fp8_in_groups_of_32_is_expanded_with_a_warning(saved):
    with pytest.warns(UserWarning, match="since fp8_block has no scales for groups of 32 inputs"):
        assert_logits(saved / "compressed-mxfp8", saved / "compressed-mxfp8-decoded")


def test_auto_rounds_awq_layout(saved, tmp_path):
    keys = {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq", "bits": 4, "group_size": 64}
    assert_logits(save(tmp_path, parts(saved / "awq")[0], keys | {"sym": False}), saved / "awq-decoded")


def test_compressed_tensors_own_order_of_the_inputs(saved, tmp_path):
    """Version 0.21 no longer writes it. The twin's columns and the packed nibbles are shuffled alike."""
    (tensors, keys), twin = parts(saved / "compressed-int4"), checkpoints.load(saved / "compressed-int4-decoded")
    for name in [name for name in tensors if name.endswith("weight_packed")]:
        pairs = tensors[name].view(np.uint8)
        order = np.random.default_rng(pairs.shape[1]).permutation(2 * pairs.shape[1])
        nibbles = np.dstack([pairs & 15, pairs >> 4]).reshape(len(pairs), -1).take(order, axis=1)
        tensors[name] = (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).view(np.int32)
        tensors[name.replace("packed", "g_idx")] = (order // 32).astype(np.int32)
        twin[name.removesuffix("_packed")] = twin[name.removesuffix("_packed")][:, order]
    keys["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    model, expected = pmo.load(save(tmp_path / "ordered", tensors, keys)), pmo.load(save(tmp_path / "twin", twin))(IDS)
    assert model.layers[0].mlp.row_order is not None
    assert relative_error(to_numpy(model(IDS)), to_numpy(expected)) < 1e-4


def test_experts_that_no_format_holds_together_are_expanded_with_a_warning(saved, tmp_path):
    (tensors, keys), twin = parts(saved / "modelopt"), checkpoints.load(saved / "modelopt-decoded")
    tensors = {name: array for name, array in tensors.items() if UP not in name} | {
        f"{UP}.weight": twin[f"{UP}.weight"]
    }
    with pytest.warns(UserWarning, match="routed experts are expanded to float32, since they mix float32 and nvfp4"):
        assert_logits(save(tmp_path, tensors, keys), saved / "modelopt-decoded")


def weights(**changes):
    return lambda keys: keys["config_groups"]["group_0"]["weights"].update(changes)


def top(**changes):
    return lambda keys: keys.update(changes)


@pytest.mark.parametrize(
    "case, change, message",
    [
        ("compressed-int4", weights(num_bits=8), r"weight_packed has shape \[192, 16\] but config.json implies"),
        ("compressed-int4", weights(group_size=64), r"weight_scale has shape \[192, 4\] but config.json implies"),
        ("compressed-int4", weights(symmetric=False), "weight_zero_point is missing"),
        ("compressed-int4", weights(actorder="group"), "weight_g_idx is missing"),
        ("compressed-int4-asymmetric", weights(symmetric=True), "weight_zero_point is no part of"),
        ("compressed-fp8-block", weights(strategy="channel"), "weight_scale has shape"),
        ("compressed-nvfp4", top(config_groups={}), "weight_packed is quantised, but config.json states no scheme"),
        ("awq", top(quant_method="gptq"), "qweight has shape"),
        ("awq", top(zero_point=False), "qzeros holds zero points other than 8"),
        ("modelopt", top(quant_algo="FP8"), r"weight has shape \[192, 64\]"),
        ("fp8-float32", top(weight_block_size=[64, 64]), "weight_scale_inv has shape"),
    ],
)
def test_a_label_that_the_tensors_contradict(saved, tmp_path, case, change, message):
    tensors, keys = parts(saved / case)
    change(keys)
    with pytest.raises(ValueError, match=message):
        pmo.nn.MoE.from_pretrained(save(tmp_path, tensors, keys), 0)


@pytest.mark.parametrize("keep", [True, False])
@pytest.mark.parametrize(
    "case, tensor, value, message",
    [
        ("compressed-mxfp4", "weight_scale", 255, "scale"),
        ("compressed-nvfp4", "weight_global_scale", 0, "weight_global_scale is 0.0, which cannot scale"),
        ("modelopt", "weight_scale", ml_dtypes.float8_e4m3fn(np.nan), "scale"),
        ("awq", "scales", np.inf, "scale"),
        ("compressed-int4", "weight_shape", 7, r"weight_shape is \[7, 128\] but the config implies \[192, 128\]"),
    ],
)
def test_a_value_that_cannot_be_right(saved, tmp_path, case, tensor, value, message, keep):
    tensors, keys = parts(saved / case)
    tensors[f"{UP}.{tensor}"].flat[0] = value
    with pytest.raises(ValueError, match=f"model.safetensors: .*{message}"):
        pmo.nn.MoE.from_pretrained(save(tmp_path, tensors, keys), 0, keep_quantized=keep)


@pytest.mark.parametrize("case", CASES)
def test_any_label_or_tensor_is_read_or_refused(saved, case, tmp_path):
    tensors, config = parts(saved / case)[0], json.loads((saved / case / "config.json").read_text())
    quantization, blocks = config["quantization_config"], {name: t for name, t in tensors.items() if "experts" in name}
    others = {name: tensor for name, tensor in tensors.items() if name not in blocks}
    twin = pmo.nn.MoE.from_pretrained(saved / f"{case}-decoded", 0)

    @settings(max_examples=30)
    @given(
        st.tuples(json_with_a_change(quantization), st.just(blocks))
        | st.tuples(st.just(quantization), tensors_with_a_change(blocks)),
        st.booleans(),
    )
    def check(changed, keep):
        shutil.rmtree(tmp_path)
        checkpoints.save(tmp_path, others | changed[1], config | {"quantization_config": changed[0]}, sharded=False)
        with may_be_refused(tmp_path):
            layer = pmo.nn.MoE.from_pretrained(tmp_path, 0, keep_quantized=keep)
            if changed[1] is blocks:  # a label only describes the tensors
                assert_same_values(layer, twin)
            assert [w.shape for w in values_of(layer)] == [w.shape for w in values_of(twin)]

    check()
