"""GPTQ and AutoRound, against what auto-round's layers made of the same tensors."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import paddle_moe_ops as pmo
from paddle_moe_ops.checkpoint.reader import Checkpoint
from tests.checkpoint.schemes import small_qwen
from tests.checkpoint.schemes.small_qwen import GPTQ_CASES, IDS, LAYER, LINEARS, gptq_tensors
from tests.support import checkpoints, text_models
from tests.support.damage import json_with_a_change, may_be_refused, tensors_with_a_change
from tests.support.tensors import relative_error, to_numpy

PRODUCTS = Path(__file__).with_name("gptq_products.npz")
UP = f"{LAYER}.mlp.experts.1.up_proj"


def save(folder, case, tensors=None, **changes):
    return small_qwen.save(folder, tensors or gptq_tensors(case), GPTQ_CASES[case][0] | changes)


def matrix(folder, name):
    return Checkpoint(folder).find_matrices(f"{name}.weight", LINEARS[name][::-1], True).read(())


def twin(folder):
    decoded = {f"{name}.weight": matrix(folder, name).T for name in LINEARS}
    return small_qwen.save(folder.with_name("twin"), small_qwen.float_tensors() | decoded)


def difference(*folders):
    return relative_error(*(to_numpy(pmo.load(folder)(IDS)) for folder in folders))


@pytest.mark.parametrize("case", GPTQ_CASES)
def test_each_layer_is_auto_rounds_and_the_packed_model_is_made_of_them(device, tmp_path, case):
    folder = save(tmp_path / "model", case)
    products = np.concatenate([small_qwen.probe(name)[0] @ matrix(folder, name) for name in LINEARS])
    np.testing.assert_allclose(products, np.load(PRODUCTS)[case], rtol=0, atol=1e-5)
    assert difference(folder, twin(folder)) < 1e-4
    layer = pmo.nn.MoE.from_pretrained(folder, 0)
    assert {weight.format[:4] for part in (layer, layer.shared) for weight in part.expert_weights()} == {"wint"}
    assert (layer.row_order is not None) == (layer.shared.row_order is not None) == (case == "desc_act")


def test_a_rank_reads_its_share_of_the_orders(tmp_path):
    from tests.distributed.test_shares import group

    folder = save(tmp_path, "desc_act")
    for mode in ("expert", "tensor"):
        read = pmo.nn.MoE.from_pretrained(folder, 0, group=group(1, 3), mode=mode).state_dict()
        cut = pmo.distributed.shard(pmo.nn.MoE.from_pretrained(folder, 0), group(1, 3), mode).state_dict()
        assert {key: to_numpy(read[key]).tobytes() for key in read} == {
            key: to_numpy(cut[key]).tobytes() for key in cut
        }


def test_gate_and_up_in_different_orders_load_only_expanded(tmp_path):
    tensors = gptq_tensors("desc_act")
    folder = save(tmp_path, "desc_act", tensors | {f"{UP}.g_idx": tensors[f"{UP}.g_idx"][::-1]})
    with pytest.raises(ValueError, match=rf"{UP}.g_idx has another order of its inputs \(desc_act\) than .*gate_proj"):
        pmo.nn.MoE.from_pretrained(folder, 0)
    w1 = pmo.nn.MoE.from_pretrained(folder, 0, keep_quantized=False).w1
    np.testing.assert_array_equal(to_numpy(w1)[1, :, small_qwen.WIDTH :], matrix(folder, UP))


def test_a_zero_point_that_v1_cannot_hold_is_read_as_0_with_a_warning(tmp_path):
    tensors, results = gptq_tensors("v1"), []
    for word in (0, -1):  # zero points of 1, then of 0
        tensors[f"{UP}.qzeros"][:] = word
        with pytest.warns(UserWarning, match="some zero points are read as 0") if word else np.errstate():
            results.append(matrix(save(tmp_path / str(word), "v1", tensors), UP))
    np.testing.assert_array_equal(results[1] - results[0], tensors[f"{UP}.scales"].repeat(64, axis=0))


def test_the_biases_of_zero_that_autogptq_saves_are_passed_over(tmp_path):
    tensors = {f"{name}.bias": np.zeros(shape[0], np.float16) for name, shape in LINEARS.items()} | gptq_tensors("v1")
    assert difference(save(tmp_path / "biased", "v1", tensors), save(tmp_path / "plain", "v1")) == 0
    tensors[f"{UP}.bias"][5] = 1
    with pytest.raises(ValueError, match=f"{UP}.bias is no part of"):
        pmo.load(save(tmp_path / "biased", "v1", tensors))


@pytest.mark.parametrize(
    "case, changes, message",
    [
        ("v1-symmetric", {"format": "gptq_v2"}, "qzeros holds the zero points of GPTQ v1, but the config says v2"),
        ("auto-round", {"packing_format": "auto_round"}, "the zero points of GPTQ v1, but the config says v2"),
        ("v1", {"sym": True}, "qzeros holds zero points other than 8, but sym is true"),
        ("desc_act", {"desc_act": False}, "g_idx puts the inputs in another order, but desc_act is false"),
        ("auto-round", {"desc_act": True}, "g_idx is missing"),
        ("v1", {"bits": 8}, r"qweight has shape \[16, 192\] but config.json implies \[32, 192\]"),
        ("v1", {"group_size": 32}, r"scales has shape \[2, 192\] but config.json implies \[4, 192\]"),
        ("dynamic", {"dynamic": None}, f"{UP}.qweight has shape"),
        ("v1", {"dynamic": {"up": {"group_size": 96}}}, "scales that fit more than one of the group sizes"),
    ],
)
def test_a_label_that_the_tensors_contradict(tmp_path, case, changes, message):
    with pytest.raises(ValueError, match=message):
        pmo.nn.MoE.from_pretrained(save(tmp_path, case, **changes), 0)


def test_a_symmetric_v2_file_that_is_labelled_v1(tmp_path):
    tensors = gptq_tensors("v1-symmetric")
    tensors[f"{UP}.qzeros"].view(np.uint8)[:] = 0x88
    with pytest.raises(ValueError, match="the zero points of GPTQ v2, but the config says v1"):
        pmo.load(save(tmp_path, "v1-symmetric", tensors))


def test_groups_of_unequal_sizes(tmp_path):
    tensors = gptq_tensors("desc_act")
    tensors[f"{UP}.g_idx"][3] = 99
    with pytest.raises(ValueError, match=f"{UP}.g_idx must put 32 inputs in each group"):
        pmo.load(save(tmp_path, "desc_act", tensors))


def test_the_side_file_stands_for_the_config_or_completes_it(tmp_path):
    keys, expected = GPTQ_CASES["v2"][0], save(tmp_path / "whole", "v2")
    side = json.dumps({key: value for key, value in keys.items() if key != "quant_method"})
    for name, section in {"alone": None, "both": keys | {"format": None}}.items():
        folder = small_qwen.save(tmp_path / name, gptq_tensors("v2"), section)
        (folder / "quantize_config.json").write_text(side, "utf-16")
        assert checkpoints.command("quantize", folder, tmp_path / f"{name}-out", "--format=wint8") == 0
        assert difference(folder, expected) == 0
        assert difference(tmp_path / f"{name}-out", expected) < 0.02
    save(folder, "v2", format="gptq")
    with pytest.raises(
        ValueError, match=r'quantize_config.json: format is "gptq_v2" but must be the same as in config'
    ):
        pmo.load(folder)


def test_a_side_file_that_is_left_beside_floats_is_passed_over(tmp_path):
    (small_qwen.save(tmp_path, small_qwen.float_tensors()) / "quantize_config.json").write_text('{"bits": 3}')
    assert pmo.nn.MoE.from_pretrained(tmp_path, 0).w2.shape == [3, 192, 128]


def test_a_kept_down_projection_that_is_out_of_order_is_expanded(tmp_path):
    folder = save(tmp_path / "model", "desc_act")
    assert checkpoints.command("quantize", folder, tmp_path / "out", "--format=keep", "--rule=up=wint8") == 0
    with pytest.warns(UserWarning, match="are expanded to float32, since their inputs are out of order"):
        assert difference(tmp_path / "out", folder) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("rule", [[], ["--rule=up=keep"], ["--shared"]])
def test_a_budget_of_bits_takes_it_as_its_source(tmp_path, rule):
    """The model runs packed and in its own orders, for the sensitivities, the calibration and the scales' training."""
    (text := tmp_path / "text.txt").write_text(text_models.TEXT)
    words = {
        name: np.tile(small_qwen.float_tensors()[name], (10, 1))
        for name in ("lm_head.weight", "model.embed_tokens.weight")
    }
    folder = save(tmp_path / "model", "desc_act", gptq_tensors("desc_act") | words)
    checkpoints.edit_json(text_models.save_tokenizer(folder) / "config.json", vocab_size=320)
    options = ["--bits=4.5", "--text", text, "--tokens=256", "--training-tokens=256", *rule]
    assert checkpoints.command("quantize", folder, tmp_path / "out", *options) == 0
    assert difference(tmp_path / "out", folder) < 0.1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", ["v1", "desc_act", "dynamic", "auto-round-v2"])
def test_any_label_or_tensor_is_read_or_refused(tmp_path, case):
    label, tensors = GPTQ_CASES[case][0], gptq_tensors(case)
    labels = json_with_a_change(label, ["checkpoint_format", "format", "packing_format", "is_marlin_format"])

    @settings(max_examples=60)
    @given(st.tuples(st.just(tensors), labels) | st.tuples(tensors_with_a_change(tensors), st.just(label)))
    def check(changed):
        with may_be_refused(small_qwen.save(tmp_path, *changed)):
            assert np.isfinite(to_numpy(pmo.load(tmp_path)(IDS))).all()

    check()
