"""pmo.patch on PaddleFormers 0.4.1, whose Qwen3-MoE runs on a CPU unpatched."""

import copy
import gc
import weakref

import paddle
import pytest

import paddle_moe_ops as pmo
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
)
from tests.support.tensors import relative_error, to_numpy

require_paddleformers("0.4.1")
from paddleformers.peft import LoRAConfig, LoRAModel  # noqa: E402
from paddleformers.transformers import (  # noqa: E402
    Ernie4_5_MoeConfig,
    Ernie4_5_MoeForCausalLM,
    Qwen3MoeConfig,
    Qwen3MoeForCausalLM,
)


def qwen3(seed=0, **options):
    config = Qwen3MoeConfig(**SIZES, num_experts=6, num_experts_per_tok=2)
    for name, value in options.items():
        setattr(config, name, value)  # the constructor drops some
    model = seeded(Qwen3MoeForCausalLM(config), seed)
    assert any("up_gate_proj" in name for name in model.state_dict()) == options.get("fuse_attention_ffn", False)
    return model


def patched(seed=0, **options):
    model = qwen3(seed, **options)
    pmo.patch(model)
    return model


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"norm_topk_prob": True, "fuse_attention_ffn": True},
        {"hidden_act": "gelu", "mlp_bias": True, "num_experts": 3},  # an idle one would add its bias to token 0
        {"hidden_act": "relu", "num_experts": 40},
        {"recompute": True, "recompute_granularity": "full"},
    ],
    ids=str,
)
def test_outputs_and_gradients_equal_the_unpatched_models(options):
    assert_all_close(step(patched(**options)), step(qwen3(**options)), 1e-4)


def test_the_report_and_the_keys():
    model = qwen3(num_hidden_layers=3, mlp_only_layers=[1])
    before, old_weight = state_of(model), weakref.ref(model.model.layers[0].mlp.experts[0])
    assert pmo.patch(model) == {f"model.layers.{number}.mlp": "Qwen3MoeSparseMoeBlock" for number in (0, 2)}
    assert_same_state(model, before)
    gc.collect()
    assert old_weight() is None
    with pytest.raises(ValueError, match="this Qwen3MoeForCausalLM is already patched"):
        pmo.patch(model)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("saving", [{}, {"safe_serialization": True}, {"save_to_hf": True}], ids=str)
def test_the_unpatched_class_loads_a_fine_tuned_model(tmp_path, saving, fused):
    model = patched(fuse_attention_ffn=fused)
    step(model)
    model.save_pretrained(str(tmp_path), **saving)
    loaded = Qwen3MoeForCausalLM.from_pretrained(
        str(tmp_path), config=model.config, convert_from_hf="save_to_hf" in saving
    )
    assert_same_state(loaded, state_of(model))


@pytest.mark.parametrize("as_arrays", [False, True])
def test_a_patched_model_loads_the_original_keys(as_arrays):
    source, model = qwen3(1), patched()
    assert model.set_state_dict(state_of(source) if as_arrays else source.state_dict()) == ([], [])
    assert_same_state(model, state_of(source))
    assert_all_close(step(model), step(source), 1e-4)


def test_a_copy_runs_on_its_own_weights():
    model = patched()
    duplicate, expected = copy.deepcopy(model), to_numpy(logits_of(model))
    step(model)
    assert relative_error(to_numpy(logits_of(duplicate)), expected) == 0


def test_bfloat16_weights():
    model = qwen3().to(dtype="bfloat16")
    before = state_of(model)
    pmo.patch(model)
    assert_same_state(model, before)
    model.set_state_dict(qwen3(1).to(dtype="bfloat16").state_dict())
    assert_same_state(model, state_of(qwen3(1).to(dtype="bfloat16")))


def test_frozen_experts_stay_frozen():
    model = qwen3()
    for weight in model.model.layers[0].mlp.experts.parameters():
        weight.stop_gradient = True
    pmo.patch(model)
    for name, change in step(model).items():
        assert ".experts.0." not in name or change.any() == ("layers.1" in name)


def test_lora_freezes_the_experts():
    model = patched()
    LoRAModel(model, LoRAConfig(target_modules=[".*q_proj"], r=4)).mark_only_lora_as_trainable()
    assert {name.rpartition(".")[2] for name, change in step(model).items() if change.any()} == {"y", "lora_B"}


def adapted(model, targets, **options):
    return seeded_adapters(LoRAModel(model, LoRAConfig(target_modules=targets, r=4, **options)).model)


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("targets", [[".*mlp.*_proj", ".*down_proj"], [".*up_proj"]], ids=str)
def test_separate_adapters_for_gate_and_up(targets, patch_first):
    model = adapted(patched() if patch_first else qwen3(), targets)
    if not patch_first:
        pmo.patch(model)
    assert_all_close(step(model), step(adapted(qwen3(), targets)), 1e-4)


@pytest.mark.parametrize("option", ["pissa", "use_mora", "lora_use_mixer", "lorapro"])
def test_other_kinds_of_adapter_are_refused_in_either_order(option):
    with pytest.raises(ValueError, match=f"adapters cannot have {option}"):
        adapted(patched(), [".*down_proj"], **{option: True})
    with pytest.raises(ValueError, match=f"adapters cannot have {option}"):
        pmo.patch(adapted(qwen3(), [".*down_proj"], **{option: True}))


def test_biases_that_lora_cannot_reach_are_refused():
    with pytest.raises(ValueError, match='trainable_bias="lora" cannot reach the experts'):
        adapted(patched(mlp_bias=True), [".*down_proj"], trainable_bias="lora")


GATES = {
    "plain": lambda model: None,
    "hook": lambda model: model.model.layers[0].mlp.gate.register_forward_post_hook(lambda *call: -call[2]),
    "adapter": lambda model: adapted(model, [r".*0\.mlp\.gate"]),
}


@pytest.mark.parametrize("gate", GATES)
def test_a_block_is_one_op_unless_its_gate_must_be_called(gate):
    model, original = patched(), qwen3()
    for each in (model, original):
        GATES[gate](each)
    with fused_ops() as names:
        actual = step(model)
    assert names == ["pmo_moe_block" if gate == "plain" else "pmo_fused_moe", "pmo_moe_block"]
    assert_all_close(actual, step(original), 1e-4)


def test_the_experts_keep_their_learning_rate():
    model, original = qwen3(), qwen3()
    for weight in [*model.parameters(), *original.parameters()]:
        weight.optimize_attr = {"learning_rate": 0.25}
    pmo.patch(model)
    assert_all_close(step(model), step(original), 1e-4)


def test_a_flex_checkpoint_loads_into_separate_gate_and_up_projections(tmp_path):
    source, model = qwen3(1), patched()
    paddle.distributed.save_state_dict(source.sharded_state_dict(), str(tmp_path))
    paddle.distributed.load_state_dict(model.sharded_state_dict(), str(tmp_path))
    assert_same_state(model, state_of(source))


def test_ernies_older_names_for_its_scoring_and_losses():
    options = {"moe_gate_act": "sigmoid", "moe_aux_loss_lambda": 0, "moe_z_loss_lambda": 0.5, "moe_use_aux_free": False}
    options |= {"moe_orthogonal_loss_lambda": 0, "moe_norm_gate_logits": False, "moe_group": "dummy"}
    model = seeded(Ernie4_5_MoeForCausalLM(Ernie4_5_MoeConfig(**SIZES, moe_num_experts=4, moe_k=2, **options)))
    block = model.model.layers[1].mlp
    pmo.patch(model)
    _, weights, loss, logits = block(paddle.linspace(-1, 1, 3 * 64).reshape([3, 64]))
    assert relative_error(to_numpy(weights), to_numpy(block.gate.act(logits).topk(2)[0])) < 1e-6
    assert float(loss[0]) == pytest.approx(0.5 * float(block.gate._cal_z_loss(logits)), 1e-5)


class Adapter(paddle.nn.Linear):
    pass


DAMAGE = {
    "experts.3.up_proj is a Adapter but must be a plain": lambda b: setattr(b.experts[3], "up_proj", Adapter(64, 24)),
    "only some of its experts' weights are frozen": lambda b: setattr(b.experts[1].up_proj.weight, "trainable", False),
    "its activation is Tanh but must be": lambda b: setattr(b.experts[0], "act_fn", paddle.nn.Tanh()),
    "its experts also hold 2.norm.bias": lambda b: setattr(b.experts[2], "norm", paddle.nn.LayerNorm(4)),
    "its experts differ in activation": lambda b: setattr(b.experts[4], "act_fn", paddle.nn.ReLU()),
    "its experts share weights": lambda b: setattr(b.experts[4].up_proj, "weight", b.experts[0].up_proj.weight),
    "its experts' weights differ in need_clip": lambda b: setattr(b.experts[4].up_proj.weight, "need_clip", False),
    "its experts are float64 but must be": lambda b: b.to(dtype="float64"),
    "experts.2 has a forward of its own": lambda b: setattr(b.experts[2], "forward", lambda x: x),
    "a forward hook on its experts would no longer run": lambda b: b.experts[2].register_forward_pre_hook(print),
    "it takes 999 experts for a token": lambda b: setattr(b, "top_k", 999),
    "it uses sequence parallelism": lambda b: setattr(b, "sequence_parallel", True),
    "it has a forward of its own": lambda b: setattr(b, "forward", lambda x: x),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_block_that_cannot_be_replaced_leaves_the_model_unchanged(message):
    model = qwen3()
    DAMAGE[message](model.model.layers[1].mlp)
    before = [id(layer) for layer in model.sublayers()]
    with pytest.raises(ValueError, match=rf"cannot patch model.layers.1.mlp \(Qwen3MoeSparseMoeBlock\): {message}"):
        pmo.patch(model)
    assert [id(layer) for layer in model.sublayers()] == before


def test_nothing_to_patch():
    with pytest.raises(ValueError, match="this Qwen3MoeForCausalLM has nothing to patch"):
        pmo.patch(qwen3(mlp_only_layers=[0, 1]))
    with pytest.raises(TypeError, match=r"model is a str but must be a paddle\.nn\.Layer"):
        pmo.patch("Qwen/Qwen3-30B-A3B")
