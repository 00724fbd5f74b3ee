"""LoRAModel of PaddleFormers 1.2.0 on patched experts, against its own layers."""

import copy
import warnings
from types import MethodType, SimpleNamespace

import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops.ops.fused_moe import MAX_RANK
from tests.support.layer_cases import assert_all_close
from tests.support.patch_cases import (
    assert_same_state,
    fused_ops,
    logits_of,
    require_paddleformers,
    seeded_adapters,
    state_of,
    step,
)
from tests.support.tensors import assert_same_bits, relative_error, to_numpy, to_tensor

require_paddleformers("1.2.0")
from paddleformers.peft import LoRAModel  # noqa: E402

from tests.integrations.test_patch_ernie import X, dense_forward, ernie, gpt_oss, holder, run_holder  # noqa: E402
from tests.integrations.test_patch_training import adapted, patched, small, trainer_of  # noqa: E402

ALL = [".*_proj"]
ROUTED = [r".*\.experts\..*_proj"]


def unpatched(seed=0):
    """It runs on the CPU, with the block's own experts."""
    model = ernie(seed, router_aux_loss_coef=0.0)
    block = model.model.layers[1].mlp
    block.forward = MethodType(dense_forward, block)
    return model


def in_order(model, patch_first, targets, **options):
    lora = adapted(patched(model), targets, **options) if patch_first else patched(adapted(model, targets, **options))
    return seeded_adapters(lora)


def configured(layer):
    """LoRAModel reads this of a model."""
    layer.config = SimpleNamespace(tensor_model_parallel_size=-1)
    return layer


def assert_close(actual, expected):
    assert relative_error(to_numpy(actual), to_numpy(expected)) < 1e-5


@pytest.fixture(autouse=True)
def bincount_on_the_cpu(monkeypatch):
    bincount = lambda ids, _, high, __: paddle.bincount(ids.detach(), None, high)  # noqa: E731
    monkeypatch.setattr("paddleformers.nn.moe.topk_gate.int_bincount", bincount)


@pytest.mark.parametrize(
    ("patch_first", "targets", "options"),
    [
        (True, ALL, {"rslora": True, "lora_plus_scale": 3.0}),
        (False, ALL, {"rslora": True, "lora_plus_scale": 3.0}),
        (True, [r".*experts\.1\d\.down_proj"], {}),
    ],
)
def test_adapters_on_a_list_of_experts(patch_first, targets, options):
    model = in_order(ernie(router_aux_loss_coef=0.0), patch_first, targets, **options)
    with fused_ops() as names:
        changes = step(model)
    assert names == ["pmo_moe_block"]
    assert_all_close(changes, step(seeded_adapters(adapted(unpatched(), targets, **options))), 1e-4)
    assert {key[-6:] for key in changes if ".experts." in key and changes[key].any()} == {"lora_A", "lora_B"}


@pytest.mark.parametrize("patch_first", [True, False])
def test_adapters_on_moe_experts(patch_first):
    model = in_order(configured(holder()), patch_first, ["experts"]).model
    original = seeded_adapters(adapted(configured(holder()), ["experts"])).model
    with fused_ops() as names:
        changes = step(model, run_holder)
    assert names == ["pmo_moe_block"]
    assert changes["experts.down_proj_lora_A"].any()
    assert_all_close(changes, step(original, run_holder), 1e-5)


@pytest.mark.parametrize("patch_first", [True, False])
def test_a_pattern_that_misses_moe_experts_is_not_silent(patch_first):
    with pytest.warns(UserWarning, match=r"'\.\*down_proj' in target_modules .* so they get no adapter"):
        in_order(configured(holder()), patch_first, [".*down_proj"])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*get no adapter")
        in_order(configured(holder()), patch_first, [".*down_proj", "experts"])


def test_gpt_oss_takes_adapters_after_patch_only():
    lora, merged, x = in_order(configured(gpt_oss()), True, ["experts"]), gpt_oss(), to_tensor(4 * X)
    state = lora.model.state_dict()
    for key in ("experts.gate_up_proj", "experts.down_proj"):
        merged.state_dict()[key].set_value(state[key] + 2 * state[f"{key}_lora_A"] @ state[f"{key}_lora_B"])
    assert_close(lora(x)[0], merged(x)[0])
    lora.merge()
    assert_close(lora(x)[0], merged(x)[0])
    with pytest.raises(ValueError, match="LoRAModel has dropped its biases"):
        pmo.patch(adapted(configured(gpt_oss()), ["experts"]))


def test_disabling_merging_copying_and_restoring():
    lora, base = in_order(small(), True, ROUTED), logits_of(patched(small()))
    tuned, duplicate = logits_of(lora), copy.deepcopy(lora.model)
    assert relative_error(to_numpy(tuned), to_numpy(base)) > 0.01
    lora.disable_lora()
    assert_close(logits_of(lora), base)
    lora.merge()
    assert_close(logits_of(lora), tuned)
    lora.unmerge()
    assert_close(logits_of(lora), base)
    lora.enable_lora()
    restored = lora.restore_original_model()
    assert_close(logits_of(restored), base)
    assert list(restored.state_dict()) == list(small().state_dict())
    assert_same_bits(to_numpy(logits_of(duplicate)), to_numpy(tuned))


@pytest.mark.parametrize("format", ["flex_checkpoint", "sharding_io"])
def test_an_unpatched_model_reads_the_adapters_and_the_other_way_round(tmp_path, format):
    for source, base in (
        (in_order(ernie(), True, ALL), unpatched()),
        (in_order(ernie(), False, ALL), patched(ernie())),
    ):
        source.save_pretrained(str(tmp_path), save_checkpoint_format=format)
        assert_close(logits_of(LoRAModel.from_pretrained(base, str(tmp_path))), logits_of(source))
    source = seeded_adapters(adapted(unpatched(), ALL))
    source.save_pretrained(str(tmp_path), save_checkpoint_format=format)
    assert_close(logits_of(LoRAModel.from_pretrained(patched(ernie()), str(tmp_path))), logits_of(source))


@pytest.mark.parametrize("format", ["flex_checkpoint", "unified_checkpoint", "sharding_io", None])
def test_trainer_resumes_the_adapters_exactly(tmp_path, monkeypatch, format):
    monkeypatch.setattr(paddle.distributed.fleet, "get_hybrid_communicate_group", lambda: None)
    states = []
    for folder, checkpoint in (("whole", None), ("rest", str(tmp_path / "whole/checkpoint-2"))):
        with paddle.utils.unique_name.guard():
            lora = adapted(patched(small()), ALL)
            trainer_of(lora, tmp_path / folder, format).train(checkpoint)
        states.append(state_of(lora))
    assert_same_state(lora, states[0])
    assert states[0]["model.model.layers.1.mlp.experts.3.down_proj.lora_B"].any()


@pytest.mark.parametrize("full_graph", [True, False])
def test_adapters_train_under_to_static(full_graph):
    layers = [in_order(configured(holder()), True, ["experts"]).model for _ in range(2)]
    x, (weights, ids) = to_tensor(X[0]), to_tensor(X[0, :, :5]).topk(2)
    static = paddle.jit.to_static(layers[0]["experts"], full_graph=full_graph)
    expected = step(layers[1], lambda layer: layer["experts"](x, ids, weights))
    assert_all_close(step(layers[0], lambda _: static(x, ids, weights)), expected, 1e-5)


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("option", [{"lora_dropout": 0.1}, {"loraga": True}, {"do_qat": True}], ids=str)
def test_options_that_the_op_lacks_are_refused_on_the_experts_alone(option, patch_first):
    for model, targets in ((small(), ROUTED), (configured(holder()), ["experts"])):
        with pytest.raises(ValueError, match=f"the experts' adapters cannot have {next(iter(option))}"):
            in_order(model, patch_first, targets, **option)
    assert step(in_order(small(), patch_first, [".*o_proj"], **option))[
        "model.model.layers.0.self_attn.o_proj.lora_B"
    ].any()


def test_other_changes_to_a_projection_are_refused():
    model = patched(small())
    with pytest.raises(ValueError, match=f"have r={MAX_RANK + 1} but must have at most {MAX_RANK}"):
        adapted(model, ROUTED, r=MAX_RANK + 1)
    with pytest.raises(ValueError, match="a Linear would be ignored"):
        getattr(model.model.layers[1].mlp.experts, "2").down_proj = paddle.nn.Linear(24, 64)
    adapted(model, [".*down_proj"])
    with pytest.raises(ValueError, match="differ in r or lora_alpha"):
        adapted(model, [".*up_gate_proj"], r=2)


def test_bfloat16_adapters():
    block, exact = (in_order(small(), True, ROUTED).model.model.layers[1].mlp for _ in range(2))
    for each in (block, exact):
        each.shared_experts = None
        each.eval()
    block.experts.to(dtype="bfloat16")
    expected = step(exact, lambda _: exact(to_tensor(X))[0])
    y = block(to_tensor(X).astype("bfloat16"))[0].astype("float32")
    y.sum().backward()
    assert relative_error(to_numpy(y), expected["y"]) < 3e-2
    assert block.state_dict()["experts.1.down_proj.lora_B"].grad.dtype == paddle.bfloat16
