"""A row for each family.

A key that changes a block's result in transformers or PaddleFormers is either read for its row or has a Limit. Keys
that published configs state and transformers ignores have a Limit too, since other values have no one meaning.
"""

from dataclasses import replace
from functools import partial

from paddle_moe_ops.checkpoint.config import Config
from paddle_moe_ops.checkpoint.families import layers, options
from paddle_moe_ops.checkpoint.families.family import Family
from paddle_moe_ops.checkpoint.families.options import Grouped
from paddle_moe_ops.checkpoint.limits import Limit, absent, at_most, dropless, in_each_layer, only

# What the blocks of PaddleFormers have in common.
_PADDLEFORMERS = (
    Limit("fuse_swiglu", "false unless hidden_act is silu", lambda on, moe: not on or moe["activation"] == "silu"),
    only("gated_linear_unit", True),
    only("moe_expert_capacity_factor", 0),
    only("moe_router_force_load_balancing", False),
)
_NO_JITTER = only("router_jitter_noise", 0, training_only=True)

_QWEN3 = Family(
    "Qwen3-MoE",
    options=options.qwen3,
    has_experts=layers.qwen,
    limits=(
        *_PADDLEFORMERS,
        # Only some of PaddleFormers' blocks read these, so other values have no one meaning.
        only("scoring_func", "softmax"),
        only("topk_method", "greedy"),
        only("routed_scaling_factor", 1.0),
    ),
)
_QWEN2 = replace(_QWEN3, name="Qwen2-MoE", options=options.qwen2, shared="shared_expert")
_OLMOE = Family("OLMoE", width="intermediate_size", options=options.qwen3)
_GLM = Family(
    "GLM-4.5",
    experts=("n_routed_experts", "num_local_experts"),
    options=Grouped(),
    has_experts=layers.after(1),
    limits=(*_PADDLEFORMERS, only("moe_layer_freq", 1), only("using_fake_gate", False)),
)
_DEEPSEEK_V3 = replace(
    _GLM,
    name="DeepSeek-V3",
    options=Grouped(tuple(options.TOPK_METHODS), groups=8, top_groups=4, scale=2.5),
    has_experts=layers.after(3),
)
_DEEPSEEK_V32 = replace(
    _GLM,
    name="DeepSeek-V3.2",
    experts=(*_GLM.experts, "num_experts"),
    options=Grouped(groups=8, top_groups=4, scale=2.5),
    has_experts=layers.listed_or_after(3),
)
_GRANITE = Family("GraniteMoE", ("granite", "granite_stacked"), width="intermediate_size")
_GRANITE_SHARED = replace(_GRANITE, name="GraniteMoE-Shared", options=options.granite, shared="shared_mlp")

# By config.json's model_type. A softmax over the k best logits equals a renormalised softmax, which is MoE's default.
FAMILIES = {
    "mixtral": Family("Mixtral", ("mixtral", "stacked"), width="intermediate_size", limits=(_NO_JITTER,)),
    "qwen2_moe": _QWEN2,
    "qwen3_moe": _QWEN3,
    "qwen3_next": replace(_QWEN2, name="Qwen3-Next", options=partial(options.qwen2, renormalize=True)),
    "qwen3_5_moe_text": Family(
        "Qwen3.5-MoE",
        options=options.gated_shared_expert,
        limits=(only("norm_topk_prob", True), only("mlp_only_layers", []), only("decoder_sparse_step", 1)),
        shared="shared_expert",
    ),
    "qwen3_vl_moe_text": Family(
        "Qwen3-VL",
        ("stacked", "stacked_in_first", "separate"),
        has_experts=layers.qwen,
        limits=(only("norm_topk_prob", True),),
    ),
    "olmoe": _OLMOE,
    "flex_olmo": replace(_OLMOE, name="FlexOlmo"),
    "ernie4_5_moe": Family(
        "ERNIE-4.5",
        ("separate", "paddle", "stacked"),
        experts=("moe_num_experts", "num_experts"),
        top_k=("moe_k", "num_experts_per_tok"),
        options=options.ernie,
        has_experts=layers.ernie,
        limits=(
            *_PADDLEFORMERS,
            only("use_bias", False),
            only("moe_group_experts", False),
            only("multimodel_experts", False),
            only("moe_use_token_type_bias", False),
            only("moe_dropout_prob", 0),  # PaddleFormers does not limit either dropout to training
            only("moe_all_to_all_dropout", 0),
            at_most("moe_norm_min", 1e-12),
            dropless("moe_capacity", slice(1, None)),
            dropless("moe_capacity", slice(1), training_only=True),
        ),
        selection_bias=("moe_statics.e_score_correction_bias", "gate.moe_statics.e_score_correction_bias"),
        always_saves_selection_bias=True,
    ),
    "deepseek_v2": Family(
        "DeepSeek-V2",
        experts=("n_routed_experts", "num_experts"),
        options=options.deepseek_v2,
        has_experts=layers.after(0),
        limits=(*_GLM.limits, only("mlp_bias", False), only("norm_topk_prob", False), only("scoring_func", "softmax")),
    ),
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V32,
    "kimi_k2": replace(_DEEPSEEK_V3, name="Kimi-K2"),
    "glm4_moe": _GLM,
    "glm4v_moe_text": replace(_GLM, name="GLM-4.5V"),
    "glm4_moe_lite": replace(
        _GLM, name="GLM-4.7-Flash", options=Grouped(scale=1.8), has_experts=layers.listed_or_after(1)
    ),
    "glm_moe_dsa": replace(_DEEPSEEK_V32, name="GLM-5", options=Grouped(scale=2.5)),
    "dots1": replace(_GLM, name="dots1", options=Grouped(renormalize=False), has_experts=layers.after(0)),
    "solar_open": replace(_GLM, name="Solar Open", has_experts=layers.after(0)),
    "exaone_moe": Family(
        "EXAONE-MoE",
        options=Grouped(scale=2.5, shared_count="num_shared_experts"),
        has_experts=layers.listed_or_after(1),
        selection_bias=("e_score_correction_bias", "gate.e_score_correction_bias"),
    ),
    "nemotron_h": Family(
        "Nemotron-H",
        ("nemotron", "nemotron_stacked"),
        experts=_GLM.experts,
        activation=("mlp_hidden_act", "relu2"),
        options=options.nemotron,
        num_layers=lambda config: len(layers.nemotron(config)),
        has_experts=lambda config, layer: layers.nemotron(config)[layer],
        limits=(absent("moe_latent_size"), only("mlp_bias", False), only("n_shared_experts", 1)),
    ),
    "minimax_m2": Family(
        "MiniMax-M2",
        ("mixtral", "stacked"),
        width="intermediate_size",
        options=lambda config: {"scoring": "sigmoid", "selection_bias": True},
        limits=(
            _NO_JITTER,
            only("scoring_func", "sigmoid"),
            only("use_routing_bias", True),
            only("shared_intermediate_size", 0),
        ),
        selection_bias=("e_score_correction_bias",),
    ),
    "hunyuan_v1_moe": Family(
        "Hunyuan",
        ("hunyuan", "hunyuan_stacked"),
        top_k=("moe_topk", "num_experts_per_tok"),
        width="intermediate_size",
        count=Config.repeated_integer,
        options=lambda config: {"shared_intermediate_size": config.integer("intermediate_size")},
        limits=(
            in_each_layer("moe_intermediate_size", "intermediate_size", lambda moe: moe["intermediate_size"]),
            in_each_layer("num_shared_expert", "1", lambda moe: 1),
            only("use_mixed_mlp_moe", True),
            only("moe_layer_num_skipped", 0),
            only("moe_drop_tokens", False),
            only("norm_topk_prob", True),
            only("mlp_bias", False),
        ),
        shared="shared_mlp",
    ),
    "lfm2_moe": Family(
        "LFM2-MoE",
        ("lfm2", "lfm2_stacked"),
        options=options.lfm2,
        has_experts=layers.after(2, "num_dense_layers"),
        limits=(only("hidden_act", "silu"),),
        selection_bias=("expert_bias",),
    ),
    "granitemoe": _GRANITE,
    "granitemoeshared": _GRANITE_SHARED,
    "granitemoe_swa": replace(_GRANITE_SHARED, name="GraniteMoE-SWA"),
    "granitemoehybrid": replace(
        _GRANITE_SHARED, name="GraniteMoE-Hybrid", options=partial(options.granite, shared=1024)
    ),
    "gpt_oss": Family("gpt-oss", ("gpt_oss",), width="intermediate_size", options=options.gpt_oss),
}
