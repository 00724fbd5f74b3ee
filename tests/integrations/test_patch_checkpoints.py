"""Quantised checkpoints in PaddleFormers 1.2.0: patch(experts=), load_patched, and the recipe in the docs."""

import json

import numpy as np
import paddle
import pytest
from paddle.base.framework import EagerParamBase

import paddle_moe_ops as pmo
from paddle_moe_ops._paddle.private import is_allocated
from paddle_moe_ops.checkpoint.projections import PackedProjection, Projection
from tests.checkpoint.schemes import small_qwen
from tests.support import checkpoints, documents
from tests.support.layer_cases import assert_all_close
from tests.support.patch_cases import (
    SIZES,
    assert_same_state,
    fused_ops,
    logits_of,
    require_paddleformers,
    seeded,
    seeded_adapters,
    state_of,
    step,
    text,
)
from tests.support.tensors import assert_same_bits, relative_error, to_numpy

require_paddleformers("1.2.0")
from paddleformers.peft import LoRAModel  # noqa: E402
from paddleformers.transformers import Ernie4_5_MoeConfig, GptOssConfig, GptOssForCausalLM  # noqa: E402
from paddleformers.transformers import Ernie4_5_MoeForCausalLM as Ernie  # noqa: E402

from tests.integrations.test_patch_ernie import ernie  # noqa: E402
from tests.integrations.test_patch_training import Texts, adapted, trainer_of  # noqa: E402

SHAPE = {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 192, "intermediate_size": 64}
SHAPE |= {"num_hidden_layers": 3, "moe_layer_end_index": 2, "dtype": "float32"}
ON_THE_CPU = {"fuse_rms_norm": False, "fuse_swiglu": False, "apply_rope_fusion": False, "_attn_implementation": "eager"}
ROUTED = [r".*\.experts\..*_proj"]


def save(model, folder):
    model.save_pretrained(str(folder))
    checkpoints.edit_json(folder / "config.json", **ON_THE_CPU)  # it leaves these out
    return folder


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save(ernie(**SHAPE), tmp_path_factory.mktemp("original"))


@pytest.fixture(scope="module")
def converted(original, tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")
    assert checkpoints.command("quantize", original, folder, "--format", "wint4") == 0
    return folder


def expanded(checkpoint):
    """A patched model whose float experts have the checkpoint's values."""
    model = ernie(**SHAPE)
    pmo.patch(model)
    for number in (1, 2):
        layer = pmo.nn.MoE.from_pretrained(checkpoint, number, keep_quantized=False)
        model.model.layers[number].mlp.experts.set_expert_weights(*layer.expert_weights())
    return model


def formats_of(model):
    return {weight.format for layer in model.model.layers[1:] for weight in layer.mlp.experts.expert_weights()}


def assert_same_logits(model, expected):
    assert relative_error(to_numpy(logits_of(model)), to_numpy(expected)) < 1e-4


@pytest.mark.parametrize("patch_first", [True, False])
def test_adapters_train_over_the_checkpoints_experts(converted, patch_first):
    model = ernie(**SHAPE)
    lora = None if patch_first else adapted(model, ROUTED)
    assert len(pmo.patch(model, experts=converted)) == 2
    lora = lora or adapted(model, ROUTED)
    assert formats_of(model) == {"wint4"}
    with fused_ops() as names:
        actual = step(seeded_adapters(model))
    assert names == ["pmo_moe_block"] * 2
    expected = step(seeded_adapters(adapted(expanded(converted), ROUTED).model))
    assert_all_close(actual, {key: expected[key] for key in actual}, 1e-4)
    assert all(".experts." in key and key.endswith(".weight") for key in expected.keys() - actual.keys())
    for method in (lora.merge, lora.get_merge_state_dict):
        with pytest.raises(ValueError, match="quantised"):
            method()


def test_loading_makes_no_float_expert_and_leaves_the_folder_alone(converted, monkeypatch):
    made, before = [], checkpoints.contents(converted)

    def keeping_results(function):
        return lambda *arguments, **keywords: made.append(function(*arguments, **keywords)) or made[-1]

    def float_experts():
        shaped = (tensor for tensor in made if tensor.shape[-2:] in ([64, 2 * 192], [192, 64]))
        return [tensor for tensor in shaped if is_allocated(tensor)]

    create = EagerParamBase.__init__
    monkeypatch.setattr(EagerParamBase, "__init__", lambda new, *a, **k: made.append(new) or create(new, *a, **k))
    for projection in (Projection, PackedProjection):
        monkeypatch.setattr(projection, "read_floats", keeping_results(projection.read_floats))
    model = pmo.load_patched(Ernie, converted)
    assert not float_experts()
    assert (type(model), formats_of(model), checkpoints.contents(converted)) == (Ernie, {"wint4"}, before)
    assert_same_logits(model, logits_of(expanded(converted)))
    assert float_experts()


def test_an_original_loads_as_from_pretrained_loads_it(original):
    assert_same_state(pmo.load_patched(Ernie, original), state_of(Ernie.from_pretrained(str(original))))


@pytest.mark.parametrize("case", ["v1", "desc_act"])
def test_a_published_checkpoint_with_quantised_attention(original, tmp_path, monkeypatch, case):
    tensors = checkpoints.load(original)
    for name in [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]:
        monkeypatch.setitem(small_qwen.LINEARS, name, tensors.pop(f"{name}.weight").shape)
        tensors |= {f"{name}.{part}": array for part, array in small_qwen.gptq_layer(case, name).items()}
    config = json.loads((original / "config.json").read_text())
    checkpoints.save(tmp_path, tensors, config | {"quantization_config": small_qwen.GPTQ_CASES[case][0]}, False)
    model = pmo.load_patched(Ernie, tmp_path)
    assert formats_of(model) == {"wint4"}
    assert_same_logits(model, pmo.load(tmp_path)(text()))
    with pytest.raises(ValueError, match=r"may quantise more than its routed experts.*pmo\.load_patched"):
        pmo.patch(Ernie(Ernie4_5_MoeConfig.from_pretrained(str(tmp_path))), experts=tmp_path)


def test_gpt_oss_keeps_its_mxfp4_under_trainer(tmp_path):
    sizes = SIZES | {"intermediate_size": 64, "num_experts": 3, "num_local_experts": 3, "num_experts_per_tok": 2}
    del sizes["moe_intermediate_size"]
    save(seeded(GptOssForCausalLM(GptOssConfig(**sizes | ON_THE_CPU))), tmp_path / "floats")
    tensors, random = checkpoints.load(tmp_path / "floats"), np.random.default_rng(0)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = random.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
        tensors[f"{name}_scales"] = random.integers(121, 124, (experts, outputs, inputs // 32), np.uint8)
    config = json.loads((tmp_path / "floats/config.json").read_text())
    folder = checkpoints.save(
        tmp_path / "mxfp4", tensors, config | {"quantization_config": {"quant_method": "mxfp4"}}, False
    )
    model, x = pmo.load_patched(GptOssForCausalLM, folder), paddle.linspace(-2, 2, 5 * 64).reshape([1, 5, 64]).sin()
    assert formats_of(model) == {"mxfp4"}
    expected = pmo.nn.MoE.from_pretrained(folder, 1)(x)
    assert relative_error(to_numpy(model.model.layers[1].mlp(x)[0]), to_numpy(expected)) < 1e-4

    lora = adapted(model, [r".*mlp\.experts"])
    trainer_of(lora, tmp_path / "output", "flex_checkpoint", max_steps=2).train()
    lora.save_pretrained(str(tmp_path / "adapter"))
    assert all(array.any() for array in checkpoints.load(tmp_path / "adapter").values())
    loaded = LoRAModel.from_pretrained(pmo.load_patched(GptOssForCausalLM, folder), str(tmp_path / "adapter"))
    assert_same_bits(to_numpy(logits_of(loaded)), to_numpy(logits_of(lora)))


def test_a_converted_checkpoint_never_runs_with_random_experts(converted):
    model = Ernie.from_pretrained(str(converted), load_checkpoint_format="")  # which passes over what it lacks
    for part in (model, model.model.layers[1].mlp):
        with pytest.raises(ValueError, match="so its own are random; pass experts=checkpoint"):
            pmo.patch(part)
    pmo.patch(model, experts=converted)
    assert formats_of(model) == {"wint4"}


def test_a_weight_that_paddleformers_passes_over_is_named(converted):
    with pytest.raises(ValueError, match=r"PaddleFormers did not load model\.layers\.0\.self_attn\.qkv_proj\.weight"):
        pmo.load_patched(Ernie, converted, load_checkpoint_format="")


def test_a_model_is_saved_without_its_quantised_experts(converted, tmp_path):
    model = pmo.load_patched(Ernie, converted)
    step(model)
    save(model, tmp_path)
    assert_same_logits(pmo.load_patched(Ernie, tmp_path, experts=converted), logits_of(model))
    with pytest.raises(ValueError, match="was saved without its quantised experts"):
        pmo.load_patched(Ernie, tmp_path)
    with pytest.raises(ValueError, match="so its own are random"):
        pmo.patch(Ernie.from_pretrained(str(tmp_path), load_checkpoint_format=""))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"moe_num_experts": 5}, r"have a w1 of shape \[5, 64, 384\], but those of .* have \[4, 64, 384\]"),
        ({"hidden_act": "relu"}, "have the activation .*relu.* but those of .*silu"),
        ({"moe_layer_start_index": 0}, "layer 0 is dense"),
    ],
)
def test_the_experts_of_another_model_are_refused(converted, change, message):
    model = ernie(**SHAPE | change)
    before = state_of(model)
    with pytest.raises(ValueError, match=message):
        pmo.patch(model, experts=converted)
    assert_same_state(model, before)


def test_a_fault_in_the_last_layer_leaves_the_model_unchanged(converted, tmp_path):
    tensors, model = checkpoints.load(converted), ernie(**SHAPE)
    tensors["model.layers.2.mlp.moe_statics.e_score_correction_bias"][...] = np.nan
    checkpoints.save(tmp_path, tensors, json.loads((converted / "config.json").read_text()), False)
    with pytest.raises(ValueError, match="holds NaN"):
        pmo.patch(model, experts=tmp_path)
    assert_same_state(model, state_of(ernie(**SHAPE)))


def test_bad_arguments(converted):
    with pytest.raises(ValueError, match="no layer's number to look up in the checkpoint; pass the whole model"):
        pmo.patch(ernie(**SHAPE).model.layers[1].mlp, experts=converted)
    with pytest.raises(ValueError, match="revision and k_order describe the checkpoint `experts`, which is None"):
        pmo.patch(ernie(), k_order="natural")
    with pytest.raises(TypeError, match="model_class is 'ernie' but must be a model's class"):
        pmo.load_patched("ernie", converted)


def test_the_recipe_in_the_docs_learns_and_resumes(original, converted, tmp_path, monkeypatch):
    monkeypatch.setattr(paddle.distributed.fleet, "get_hybrid_communicate_group", lambda: None)
    settings = {"device": "cpu", "bf16": False, "amp_master_grad": False, "report_to": []}
    settings |= {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2}
    given = {"original": str(original), "converted": converted, "dataset": Texts(), "settings": settings}
    runs = []
    for run, checkpoint in (("whole", None), ("rest", str(tmp_path / "whole/output/checkpoint-2"))):
        folders = {name: str(tmp_path / run / name) for name in ("saved", "output", "adapter")}
        paddle.seed(0)
        with paddle.utils.unique_name.guard():
            runs.append(documents.run_python("docs/paddleformers.md", checkpoint=checkpoint, **given, **folders))
    model = runs[0]["model"]
    assert_same_state(runs[1]["tuned"], state_of(model))
    assert_same_state(Ernie.from_pretrained(runs[0]["saved"]), state_of(ernie(**SHAPE)))
    assert formats_of(model.model) == {"wint4"}
    assert state_of(model)["model.model.layers.2.mlp.experts.1.down_proj.lora_B"].any()

    def loss():
        ids, labels = (paddle.to_tensor([Texts()[n][key] for n in range(8)]) for key in ("input_ids", "labels"))
        return float(model(input_ids=ids, labels=labels)[0])

    tuned = loss()
    model.disable_lora()
    assert tuned < loss()


def test_a_converted_shared_expert_is_expanded(original, tmp_path):
    assert checkpoints.command("quantize", original, tmp_path, "--format", "wint4", "--shared") == 0
    assert_same_logits(pmo.load_patched(Ernie, tmp_path), pmo.load(tmp_path)(text()))
    with pytest.raises(ValueError, match="may quantise more than its routed experts"):
        pmo.patch(Ernie(Ernie4_5_MoeConfig.from_pretrained(str(tmp_path))), experts=tmp_path)
