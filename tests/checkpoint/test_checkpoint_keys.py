"""Each key of config.json that changes a block's result is honoured, or refused by name."""

import json
import warnings

import numpy as np
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from tests.support.checkpoints import save
from tests.support.tensors import relative_error, to_numpy, to_tensor

HIDDEN, WIDTH, EXPERTS, TOP_K = 16, 8, 12, 3
COMMON = {"hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1}
PLAIN = {"num_experts": EXPERTS, "num_experts_per_tok": TOP_K}
GROUPED = {"n_routed_experts": EXPERTS, "num_experts_per_tok": TOP_K, "n_shared_experts": 0, "first_k_dense_replace": 0}
CONFIGS = {
    "ernie4_5_moe": {"moe_num_experts": EXPERTS, "moe_k": TOP_K, "moe_layer_start_index": 0},
    "deepseek_v3": GROUPED | {"n_group": 4, "topk_group": 2},
    "glm4_moe": GROUPED,
    "qwen2_moe": PLAIN | {"shared_expert_intermediate_size": 0},
    **dict.fromkeys(("qwen3_moe", "mixtral", "olmoe", "granitemoe", "gpt_oss"), PLAIN),
    **dict.fromkeys(("minimax_m2", "qwen3_vl_moe_text", "hunyuan_v1_moe", "granitemoehybrid"), PLAIN),
    **dict.fromkeys(("qwen3_next", "qwen3_5_moe_text"), PLAIN | {"shared_expert_intermediate_size": 0}),
    **dict.fromkeys(("deepseek_v2", "glm4_moe_lite"), GROUPED),
    "nemotron_h": GROUPED
    | {"hybrid_override_pattern": "E", "n_shared_experts": 1, "moe_shared_expert_intermediate_size": WIDTH},
    "lfm2_moe": PLAIN | {"num_dense_layers": 0},
}
X, ROUTER, BIAS, W1, W2 = (
    np.random.default_rng(seed).standard_normal(shape, np.float32) / 2
    for seed, shape in enumerate(
        [(64, HIDDEN), (HIDDEN, EXPERTS), EXPERTS, (EXPERTS, HIDDEN, 2 * WIDTH), (EXPERTS, WIDTH, HIDDEN)]
    )
)


def load(folder, family, changes, bias=None):
    tensors = {
        "gate.weight": ROUTER.T,
        "experts.gate_up_proj": W1.swapaxes(1, 2),
        "experts.down_proj": W2.swapaxes(1, 2),
    }
    if bias is not None:
        tensors[f"{'moe_statics' if family == 'ernie4_5_moe' else 'gate'}.e_score_correction_bias"] = bias
    config = {"model_type": family} | COMMON | CONFIGS[family] | changes
    save(folder, {f"model.layers.0.mlp.{name}": array for name, array in tensors.items()}, config)
    return pmo.nn.MoE.from_pretrained(folder, 0)


def assert_routes(layer, **rule):
    expected = reference.fused_moe(X, W1, W2, *reference.route(X.astype(np.float64) @ ROUTER, TOP_K, **rule))
    assert relative_error(to_numpy(layer(to_tensor(X))), expected) < 1e-5


GROUPS = {"num_groups": 4, "top_groups": 2, "scale": 2.5}
HARMLESS = {
    "moe_capacity": [64, 64, 64],
    "moe_norm_min": 1e-20,
    "moe_dropout_prob": 0.0,
    "moe_group_experts": False,
    "fuse_swiglu": True,
    "per_layer_config": {"0": {"sliding_window": 8}},
    "transformers_weights": "model.safetensors.index.json",
}
HONOURED = [
    ("ernie4_5_moe", HARMLESS, {"bias": BIAS}),
    ("ernie4_5_moe", {"scoring_func": "sigmoid"}, {"bias": BIAS, "scoring": "sigmoid"}),
    ("ernie4_5_moe", {"moe_gate_act": "sigmoid"}, {"bias": BIAS, "scoring": "sigmoid"}),
    ("ernie4_5_moe", {"moe_norm_gate_logits": False}, {"bias": BIAS, "renormalize": False}),
    ("ernie4_5_moe", {"moe_use_aux_free": False}, {}),
    ("ernie4_5_moe", {"moe_use_aux_free": False}, {"bias": np.zeros_like(BIAS)}),
    ("ernie4_5_moe", {"moe_num_experts": None, "moe_k": None} | PLAIN, {"bias": BIAS}),
    ("deepseek_v3", {"topk_method": "greedy"}, {"scale": 2.5}),
    ("deepseek_v3", {"topk_method": "group_limited_greedy"}, GROUPS | {"group_score": "max"}),
    (
        "deepseek_v3",
        {"topk_method": "group_limited_greedy", "scoring_func": "sigmoid", "norm_topk_prob": False},
        GROUPS | {"group_score": "max", "scoring": "sigmoid", "renormalize": False},
    ),
    ("deepseek_v2", {"n_group": 4, "topk_group": 1}, {"renormalize": False}),  # greedy has no use for groups
    ("qwen3_next", {"norm_topk_prob": False}, {"renormalize": False}),
    ("glm4_moe", {"norm_topk_prob": None}, {"bias": BIAS, "scoring": "sigmoid", "renormalize": False}),
]


@pytest.mark.parametrize("family, changes, rule", HONOURED)
def test_honoured(tmp_path, family, changes, rule):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*config.json")
        assert_routes(load(tmp_path, family, changes, rule.get("bias")), **rule)


REFUSED = [
    *((family, "per_layer_config", {"0": {"num_experts_per_tok": 1}}) for family in CONFIGS),
    *((family, "num_local_experts", 6) for family in CONFIGS if family not in ("ernie4_5_moe", "deepseek_v2")),
    *(
        (family, key, value)
        for family in ("ernie4_5_moe", "deepseek_v3", "glm4_moe", "qwen2_moe", "qwen3_moe")
        for key, value in (
            ("moe_expert_capacity_factor", 1.25),
            ("moe_router_force_load_balancing", True),
            ("gated_linear_unit", False),
            ("scoring_func", "tanh"),
        )
    ),
    ("ernie4_5_moe", "num_experts_per_tok", 1),
    ("ernie4_5_moe", "moe_group_experts", True),
    ("ernie4_5_moe", "moe_norm_min", 0.5),
    ("ernie4_5_moe", "moe_norm_min", "1e-12"),
    ("ernie4_5_moe", "moe_capacity", [64, 2, 64]),
    ("ernie4_5_moe", "moe_capacity", 2),
    ("ernie4_5_moe", "moe_dropout_prob", 0.1),
    ("ernie4_5_moe", "moe_all_to_all_dropout", 0.1),
    ("ernie4_5_moe", "moe_use_token_type_bias", True),
    ("ernie4_5_moe", "multimodel_experts", True),
    ("deepseek_v3", "scoring_func", "softmax"),
    ("deepseek_v3", "topk_method", "gready"),
    ("deepseek_v3", "moe_layer_freq", 2),
    ("deepseek_v3", "using_fake_gate", True),
    ("glm4_moe", "topk_method", "greedy"),
    ("qwen3_moe", "routed_scaling_factor", 2.0),
    ("qwen3_moe", "topk_method", "noaux_tc"),
    ("gpt_oss", "swiglu_limit", 0),
    ("gpt_oss", "swiglu_alpha", -1.0),
    ("qwen3_5_moe_text", "norm_topk_prob", False),
    ("qwen3_5_moe_text", "mlp_only_layers", [0]),
    ("qwen3_5_moe_text", "decoder_sparse_step", 2),
    ("qwen3_vl_moe_text", "norm_topk_prob", False),
    ("deepseek_v2", "norm_topk_prob", True),
    ("deepseek_v2", "scoring_func", "sigmoid"),
    ("deepseek_v2", "topk_method", "noaux_tc"),
    ("deepseek_v2", "mlp_bias", True),
    ("glm4_moe_lite", "mlp_layer_types", ["moe"]),
    ("glm4_moe_lite", "mlp_layer_types", []),
    ("minimax_m2", "scoring_func", "softmax"),
    ("minimax_m2", "use_routing_bias", False),
    ("minimax_m2", "shared_intermediate_size", 8),
    ("nemotron_h", "moe_latent_size", 8),
    ("nemotron_h", "mlp_bias", True),
    ("nemotron_h", "n_shared_experts", 2),
    ("nemotron_h", "mlp_hidden_act", "tanh"),
    ("nemotron_h", "layers_block_type", "E"),
    ("hunyuan_v1_moe", "num_experts", [EXPERTS, 6]),
    ("hunyuan_v1_moe", "moe_intermediate_size", [WIDTH, 4]),
    ("hunyuan_v1_moe", "num_shared_expert", 2),
    ("hunyuan_v1_moe", "use_mixed_mlp_moe", False),
    ("hunyuan_v1_moe", "moe_layer_num_skipped", 1),
    ("hunyuan_v1_moe", "moe_drop_tokens", True),
    ("hunyuan_v1_moe", "norm_topk_prob", False),
    ("hunyuan_v1_moe", "mlp_bias", True),
    ("lfm2_moe", "hidden_act", "gelu"),
]


@pytest.mark.parametrize("family, key, value", REFUSED)
def test_refused_by_name(tmp_path, family, key, value):
    with pytest.raises(ValueError, match=rf"config.json: {key}\S* is .* but must be"):
        load(tmp_path, family, {key: value})


@pytest.mark.parametrize(
    "outer, inner, message",
    [
        ("qwen3_vl_moe", {"norm_topk_prob": False}, "text_config.norm_topk_prob is false but must be true"),
        ("llava", {"model_type": "llama"}, 'text_config.model_type is "llama" but must be a known family: '),
        ("llava", {"model_type": "llama4_text"}, 'text_config.model_type is "llama4_text" .* the experts. inputs'),
    ],
)
def test_a_fault_in_a_nested_config_is_named_in_full(tmp_path, outer, inner, message):
    with pytest.raises(ValueError, match=f"config.json: {message}"):
        load(tmp_path, "qwen3_moe", {"model_type": outer, "text_config": COMMON | PLAIN | inner})


@pytest.mark.parametrize(
    "changes", [{"scoring_func": "sigmoid", "moe_gate_act": "softmax"}, {"hidden_act": "gelu", "fuse_swiglu": True}]
)
def test_keys_that_contradict_each_other(tmp_path, changes):
    first, second = changes
    with pytest.raises(ValueError, match=f"{second} is {json.dumps(changes[second])} but must be .*{first}"):
        load(tmp_path, "ernie4_5_moe", changes, BIAS)


def test_a_block_that_ignored_its_topk_method_is_refused(tmp_path):
    with pytest.raises(ValueError, match="e_score_correction_bias is no part of the DeepSeek-V3 block"):
        load(tmp_path, "deepseek_v3", {"topk_method": "greedy"}, np.zeros_like(BIAS))


@pytest.mark.parametrize(
    "family, key, value, bias",
    [("mixtral", "router_jitter_noise", 0.01, None), ("ernie4_5_moe", "moe_capacity", [2, 64, 64], BIAS)],
)
def test_a_key_that_acts_only_in_training_warns(tmp_path, family, key, value, bias):
    with pytest.warns(UserWarning, match=f"config.json: {key} is .*only in training"):
        assert_routes(load(tmp_path, family, {key: value}, bias), bias=bias)
