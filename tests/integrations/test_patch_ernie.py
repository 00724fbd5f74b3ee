"""pmo.patch on PaddleFormers 1.2.0: ERNIE-4.5, whose own block cannot run on a CPU, and MoeExperts."""

import re
from types import MethodType, SimpleNamespace

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from tests.support.layer_cases import assert_all_close
from tests.support.patch_cases import SIZES, assert_same_state, fused_ops, require_paddleformers, seeded, state_of, step
from tests.support.tensors import relative_error, to_numpy, to_tensor

require_paddleformers("1.2.0")
from paddleformers.nn.experts import MoeExperts  # noqa: E402
from paddleformers.nn.moe import topk_gate  # noqa: E402
from paddleformers.transformers import Ernie4_5_MoeConfig, Ernie4_5_MoeForCausalLM  # noqa: E402
from paddleformers.transformers.gpt_oss.modeling import GptOssMLP  # noqa: E402

EXPERTS, TOP_K = 20, 3  # with fewer tokens than experts, the gate computes its own loss without a GPU kernel
ERNIE = SIZES | {
    "moe_num_experts": EXPERTS,
    "moe_k": TOP_K,
    "moe_group": "dummy",
    "num_nextn_predict_layers": 0,
    "fuse_rms_norm": False,
    "fuse_swiglu": False,
    "apply_rope_fusion": False,
}
RULES = [{}, {"scoring_func": "sigmoid", "moe_norm_gate_logits": False, "moe_use_aux_free": False}]
X = np.random.default_rng(0).standard_normal((2, 9, 64), np.float32)


def ernie(seed=0, **options):
    return seeded(Ernie4_5_MoeForCausalLM(Ernie4_5_MoeConfig(**ERNIE | options)), seed)


@pytest.mark.parametrize("options", RULES, ids=str)
def test_ernies_block_against_the_reference(options):
    model = ernie(**options)
    block = model.model.layers[1].mlp
    state, x = state_of(block), X.astype(np.float64)
    assert pmo.patch(model) == {"model.layers.1.mlp": "Ernie4_5_MoeSparseMoeBlock"}
    assert_same_state(block, state)

    names = ("up_gate_proj", "down_proj")
    routed = (np.stack([state[f"experts.{e}.{name}.weight"] for e in range(EXPERTS)]) for name in names)
    shared = (state[f"shared_experts.{name}.weight"][None] for name in names)
    rule = {"scoring": "sigmoid", "renormalize": False}
    rule = rule if options else {"bias": state["moe_statics.e_score_correction_bias"][0]}
    weights, ids = reference.route(x @ state["gate.weight"], TOP_K, **rule)
    expected = reference.fused_moe(x, *routed, weights, ids)
    expected += reference.fused_moe(x, *shared, np.ones((2, 9, 1)), np.zeros((2, 9, 1), int))
    assert relative_error(to_numpy(block(to_tensor(X))[0]), expected) < 1e-5
    if not options:
        assert (to_numpy(block.moe_statics.expert_usage[0]) == np.bincount(ids.ravel(), minlength=EXPERTS)).all()


def dense_forward(block, x):
    """The original block's gate, experts and losses, without its GPU-only dispatch."""
    tokens = x.reshape([-1, x.shape[-1]])
    logits, _, loss = block.gate(tokens)
    scores = block.gate.act(logits)
    ranks = scores + block.moe_statics.e_score_correction_bias if block.use_correction_bias else scores
    chosen = paddle.nn.functional.one_hot(ranks.topk(block.k)[1].detach(), EXPERTS).sum(1)
    weights = scores * chosen
    weights = weights / weights.sum(-1, keepdim=True) if block.gate.norm_gate_logits else weights
    y = block.shared_experts(tokens) + sum(weights[:, e : e + 1] * mlp(tokens) for e, mlp in enumerate(block.experts))
    loss = loss + block._calc_router_loss(chosen.sum(0), logits, scores, EXPERTS, False, 0, 0)
    return y.reshape(x.shape), None, loss, logits


@pytest.mark.parametrize("frozen_router", [False, True])
@pytest.mark.parametrize("options", RULES, ids=str)
def test_ernie_trains_with_its_own_router_losses(monkeypatch, options, frozen_router):
    monkeypatch.setattr(topk_gate, "int_bincount", lambda ids, _, high, __: paddle.bincount(ids.detach(), None, high))
    options = options | {"router_aux_loss_coef": 3.0, "router_z_loss_coef": 0.5, "moe_orthogonal_loss_lambda": 20.0}
    model, original = ernie(**options), ernie(**options)
    for each in (model, original):
        each.model.layers[1].mlp.gate.weight.stop_gradient = frozen_router
    pmo.patch(model)
    block = original.model.layers[1].mlp
    block.forward = MethodType(dense_forward, block)
    assert float(model.model.layers[1].mlp(to_tensor(X))[2][0]) == pytest.approx(float(block(to_tensor(X))[2][0]), 1e-5)
    assert_all_close(step(model), step(original), 1e-4)


def test_a_block_is_one_op_with_its_router_and_shared_expert():
    block = ernie().model.layers[1].mlp
    pmo.patch(block)
    block.eval()
    with fused_ops() as names, paddle.no_grad():
        block(to_tensor(X))
    assert names == ["pmo_moe_block"]
    static = paddle.jit.to_static(block, full_graph=True).forward
    graph = static.get_concrete_program(to_tensor(X))[0].main_program.global_block()
    computing = [op.name() for op in graph.ops if not re.search("builtin|data|full|empty|reshape|slice", op.name())]
    assert computing == ["custom_op.pmo_moe_block"]


def double(layer, inputs, result):
    return 2 * result


def with_bias(linear):
    linear.bias = linear.create_parameter([64], default_initializer=paddle.nn.initializer.Constant(0.5))


SHARED_CHANGES = {
    "hook": lambda mlp: mlp.register_forward_post_hook(double),
    "inner hook": lambda mlp: mlp.down_proj.register_forward_post_hook(double),
    "forward": lambda mlp: setattr(mlp.down_proj, "forward", lambda x: x.sum(-1, keepdim=True).tile([1, 64])),
    "activation": lambda mlp: setattr(mlp, "act_fn", paddle.nn.Tanh()),
    "bias": lambda mlp: with_bias(mlp.down_proj),
}


@pytest.mark.parametrize("change", SHARED_CHANGES)
def test_a_shared_expert_that_the_op_cannot_take_is_called(change):
    block, x = ernie(moe_num_experts=4).model.layers[1].mlp, to_tensor(X[0])
    pmo.patch(block)
    routed = to_numpy(block(x)[0] - block.shared_experts(x))
    SHARED_CHANGES[change](block.shared_experts)
    assert relative_error(to_numpy(block(x)[0]), routed + to_numpy(block.shared_experts(x))) < 1e-5


def test_a_hook_on_the_experts_gets_the_parts():
    model, whole, calls = ernie(), ernie(), []
    for each in (model, whole):
        pmo.patch(each)
    model.model.layers[1].mlp.experts.register_forward_pre_hook(lambda _, inputs: calls.append(len(inputs)))
    with fused_ops() as names:
        actual = step(model)
    assert (names, calls) == (["pmo_fused_moe"], [3])
    assert_all_close(actual, step(whole), 1e-4)
    usages = (to_numpy(each.model.layers[1].mlp.moe_statics.expert_usage) for each in (model, whole))
    np.testing.assert_array_equal(*usages)


@pytest.mark.parametrize("format", ["flex_checkpoint", "sharding_io"])
def test_the_unpatched_class_loads_a_fine_tuned_ernie(tmp_path, format):
    model = ernie()
    pmo.patch(model)
    step(model)
    model.save_pretrained(str(tmp_path), save_checkpoint_format=format)
    loaded = Ernie4_5_MoeForCausalLM.from_pretrained(str(tmp_path), load_checkpoint_format=format, dtype="float32")
    assert_same_state(loaded, state_of(model))


@pytest.mark.parametrize(
    "option",
    [
        {"moe_dropout_prob": 0.1},
        {"moe_group_experts": True},
        {"moe_all_to_all_dropout": 0.1},
        {"moe_norm_min": 0.5},
        {"moe_capacity": [64, 2, 64]},
    ],
    ids=str,
)
def test_options_that_we_do_not_compute_are_refused(option):
    with pytest.raises(ValueError, match=rf"cannot patch model.layers.1.mlp .*\({next(iter(option))}\)"):
        pmo.patch(ernie(**option))


DAMAGE = {
    "it has an output_postprocess": lambda b: setattr(b, "output_postprocess", paddle.tanh),
    "its gate has a forward of its own": lambda b: setattr(b.gate, "forward", lambda x: x),
    "a forward hook on its gate would no longer run": lambda b: b.gate.register_forward_post_hook(print),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_attributes_that_we_do_not_compute_are_refused(message):
    model = ernie(num_hidden_layers=3, moe_layer_end_index=2)
    DAMAGE[message](model.model.layers[2].mlp)
    before = [id(layer) for layer in model.sublayers()]
    with pytest.raises(ValueError, match=f"cannot patch model.layers.2.mlp .*: {message}"):
        pmo.patch(model)
    assert [id(layer) for layer in model.sublayers()] == before


def test_a_float32_router_over_bfloat16_experts_chooses_in_float32():
    block = ernie(moe_num_shared_experts=0).model.layers[1].mlp
    block.experts.to(dtype="bfloat16")
    state, x = state_of(block), to_tensor(np.tile(X, (8, 1, 1))).astype("bfloat16")
    pmo.patch(block)
    assert_same_state(block, state)
    y, _, _, logits = block(x)
    assert (y.dtype, block.gate.weight.dtype) == (paddle.bfloat16, paddle.float32)
    expected = to_numpy(x).astype(np.float64).reshape(-1, 64) @ state["gate.weight"]
    assert relative_error(to_numpy(logits), expected) < 1e-6


class Experts(MoeExperts):
    pass


def holder(activation="silu", kind=Experts, seed=0):
    config = SimpleNamespace(num_experts=5, moe_intermediate_size=24, hidden_size=64, hidden_act=activation)
    layer = paddle.nn.LayerDict({"gate": paddle.nn.Linear(64, 5), "experts": kind(config)})
    return seeded(layer, seed)


def run_holder(layer):
    x = to_tensor(X.reshape(-1, 64))
    weights, ids = layer["gate"](x).topk(2)
    return layer["experts"](x, ids, weights)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_pytorch_tanh", "relu"])
def test_a_subclass_of_moe_experts(activation):
    layer, original = holder(activation), holder(activation)
    assert pmo.patch(layer) == {"experts": "Experts"}
    assert_same_state(layer, state_of(original))
    assert_all_close(step(layer, run_holder), step(original, run_holder), 1e-5)


class Routed(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.parts = holder()

    def forward(self, x):
        weights, ids = self.parts["gate"](x).topk(2)
        return self.parts["experts"](x, ids, weights)


@pytest.mark.parametrize("full_graph", [True, False])
def test_patched_experts_train_under_to_static(full_graph):
    layer, x = Routed(), to_tensor(X[0])
    pmo.patch(layer)
    static = paddle.jit.to_static(layer, full_graph=full_graph)
    assert_all_close(step(layer, lambda _: static(x)), step(Routed(), lambda original: original(x)), 1e-5)


@pytest.mark.parametrize("full_graph", [True, False])
def test_a_patched_block_trains_under_to_static(full_graph):
    options = {"moe_use_aux_free": False, "moe_num_experts": 4}
    block, eager = (ernie(**options).model.layers[1].mlp for _ in range(2))
    for each in (block, eager):
        pmo.patch(each)
    static, x = paddle.jit.to_static(block, full_graph=full_graph), to_tensor(X)
    assert_all_close(step(block, lambda _: static(x)[0]), step(eager, lambda _: eager(x)[0]), 1e-5)


def test_a_subclass_with_its_own_forward_is_refused():
    class Doubled(MoeExperts):
        def forward(self, *arguments):
            return 2 * super().forward(*arguments)

    with pytest.raises(ValueError, match=r"cannot patch experts \(Doubled\): it has a forward of its own"):
        pmo.patch(holder(kind=Doubled))


def gpt_oss(seed=0):
    sizes = {"num_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 24, "hidden_size": 64}
    config = SimpleNamespace(**sizes, hidden_act="silu", sequence_parallel=False)
    return seeded(GptOssMLP(config), seed)


def test_gpt_oss_with_another_limit_and_alpha():
    layer, original = gpt_oss(), gpt_oss()
    layer.experts.limit = 0
    with pytest.raises(
        ValueError, match=r"cannot patch experts \(GptOssExperts\): its limit is 0 but must be a positive number"
    ):
        pmo.patch(layer)
    for mlp in (layer, original):
        mlp.experts.limit, mlp.experts.alpha = 0.5, 1.25
    pmo.patch(layer)
    actual, expected = (step(mlp, lambda mlp: mlp(to_tensor(4 * X))[0]) for mlp in (layer, original))
    assert_all_close(actual, expected, 1e-5)


def test_gpt_oss():
    layer, original = gpt_oss(1), gpt_oss()
    assert pmo.patch(layer) == {"experts": "GptOssExperts"}
    assert_same_state(layer, state_of(gpt_oss(1)))
    layer.set_state_dict(original.state_dict())
    actual, expected = (step(mlp, lambda mlp: mlp(to_tensor(4 * X))[0]) for mlp in (layer, original))
    assert_all_close(actual, expected, 1e-5)
