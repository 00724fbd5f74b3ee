"""The model families: for each, how config.json describes its MoE layers and what it calls their tensors.

A key that changes a block's result in transformers or PaddleFormers is either read here or has a Limit.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from paddle_moe_ops.checkpoint.config import Config
from paddle_moe_ops.checkpoint.limits import Limit, at_most, dropless, only

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_tanh": "gelu_tanh",
    "relu": "relu",
}
_SCORINGS = ("softmax", "sigmoid")
# What the blocks of PaddleFormers have in common.
_PADDLEFORMERS = (
    Limit("fuse_swiglu", "false unless hidden_act is silu", lambda on, moe: not on or moe["activation"] == "silu"),
    only("gated_linear_unit", True),
    only("moe_expert_capacity_factor", 0),
    only("moe_router_force_load_balancing", False),
)


@dataclass(frozen=True)
class Family:
    name: str
    namings: tuple[str, ...] = ("separate", "stacked")  # keys of NAMINGS; the tensors show which one is in use
    # Keys of config.json.
    experts: tuple[str, ...] = ("num_experts", "num_local_experts")
    top_k: tuple[str, ...] = ("num_experts_per_tok",)
    width: str = "moe_intermediate_size"
    options: Callable[[Config], dict[str, Any]] = lambda config: {}  # further arguments of MoE
    has_experts: Callable[[Config, int], bool] = lambda config, layer: True
    limits: tuple[Limit, ...] = ()
    # Names within the block.
    shared: str = "shared_experts"
    selection_bias: tuple[str, ...] = ("gate.e_score_correction_bias",)  # whichever exists
    # transformers saves one even where the config has none. It is then harmless while it is zero.
    always_saves_selection_bias: bool = False

    def settings(self, config: Config) -> dict[str, Any]:
        """The arguments of MoE."""
        settings = {
            "hidden_size": config.integer("hidden_size"),
            "intermediate_size": config.integer(self.width),
            "num_experts": config.integer(self.experts),
            "top_k": config.integer(self.top_k),
            "activation": _ACTIVATIONS[config.text("hidden_act", "silu", _ACTIVATIONS)],
        } | self.options(config)
        for limit in self.limits:
            limit.check(config, settings, self.name)
        return settings


def _qwen_options(config: Config, renormalize: bool = False) -> dict[str, Any]:
    return {"renormalize": config.flag("norm_topk_prob", renormalize)}


def _qwen2_options(config: Config, renormalize: bool = False) -> dict[str, Any]:
    shared = config.integer("shared_expert_intermediate_size", lowest=0)
    return _qwen_options(config, renormalize) | {"shared_intermediate_size": shared, "shared_gate": shared > 0}


def _qwen_has_experts(config: Config, layer: int) -> bool:
    return layer not in config.integers("mlp_only_layers") and not (layer + 1) % config.integer(
        "decoder_sparse_step", 1
    )


def _shared_width(config: Config, count: str, default: int) -> dict[str, Any]:
    return {"shared_intermediate_size": config.integer("moe_intermediate_size") * config.integer(count, default, 0)}


def _ernie_options(config: Config) -> dict[str, Any]:
    return {
        "scoring": config.text(("scoring_func", "moe_gate_act"), "softmax", _SCORINGS),
        "renormalize": config.flag("moe_norm_gate_logits", True),
        "selection_bias": config.flag("moe_use_aux_free", True),
        **_shared_width(config, "moe_num_shared_experts", 0),
    }


def _ernie_has_experts(config: Config, layer: int) -> bool:
    first, last = config.integer("moe_layer_start_index", 1, 0), config.integer("moe_layer_end_index", -1, -1)
    return (
        first <= layer and (last == -1 or layer <= last) and not (layer + 1) % config.integer("moe_layer_interval", 1)
    )


# For each topk_method: its scorings, the default first, and further arguments of MoE. A block that ignores the key
# computes noaux_tc and saves a selection bias, for which the other two have no use, so it is never mistaken for them.
_TOPK_METHODS: dict[str, tuple[tuple[str, ...], dict[str, Any]]] = {
    "noaux_tc": (("sigmoid",), {"selection_bias": True}),
    "group_limited_greedy": (_SCORINGS, {"group_score": "max"}),
    "greedy": (_SCORINGS, {"num_groups": 1, "top_groups": 1}),
}


def _grouped(
    name: str, methods: tuple[str, ...], groups: int, top_groups: int, scale: float, dense_layers: int
) -> Family:
    """The numbers are the family's defaults in transformers."""

    def options(config: Config) -> dict[str, Any]:
        scorings, choice = _TOPK_METHODS[config.text("topk_method", "noaux_tc", methods)]
        return {
            "scoring": config.text("scoring_func", scorings[0], scorings),
            "renormalize": config.flag("norm_topk_prob", True),
            "num_groups": config.integer("n_group", groups),
            "top_groups": config.integer("topk_group", top_groups),
            "scale": config.number("routed_scaling_factor", scale),
            **_shared_width(config, "n_shared_experts", 1),
        } | choice

    return Family(
        name,
        experts=("n_routed_experts", "num_local_experts"),
        options=options,
        has_experts=lambda config, layer: layer >= config.integer("first_k_dense_replace", dense_layers, 0),
        limits=(*_PADDLEFORMERS, only("moe_layer_freq", 1), only("using_fake_gate", False)),
    )


def _deepseek_v2_options(config: Config) -> dict[str, Any]:
    options = {"renormalize": False, "scale": config.number("routed_scaling_factor", 1.0)}
    if config.text("topk_method", "greedy", ("greedy", "group_limited_greedy")) != "greedy":
        groups = {"num_groups": config.integer("n_group"), "top_groups": config.integer("topk_group")}
        options |= groups | {"group_score": "max"}
    return options | _shared_width(config, "n_shared_experts", 2)


def _gpt_oss_options(config: Config) -> dict[str, Any]:
    return {"activation": "swiglu_clamped", "router_bias": True, "expert_bias": True}


_DEEPSEEK_V3 = _grouped("DeepSeek-V3", tuple(_TOPK_METHODS), groups=8, top_groups=4, scale=2.5, dense_layers=3)
_QWEN3 = Family(
    "Qwen3-MoE",
    options=_qwen_options,
    has_experts=_qwen_has_experts,
    limits=(
        *_PADDLEFORMERS,
        # Only some of PaddleFormers' blocks read these, so other values have no one meaning.
        only("scoring_func", "softmax"),
        only("topk_method", "greedy"),
        only("routed_scaling_factor", 1.0),
    ),
)
_QWEN2 = replace(_QWEN3, name="Qwen2-MoE", options=_qwen2_options, shared="shared_expert")

# By config.json's model_type. A softmax over the k best logits equals a renormalised softmax, which is MoE's default.
FAMILIES = {
    "mixtral": Family(
        "Mixtral",
        ("mixtral", "stacked"),
        width="intermediate_size",
        limits=(only("router_jitter_noise", 0, training_only=True),),
    ),
    "qwen2_moe": _QWEN2,
    "qwen3_moe": _QWEN3,
    "qwen3_next": replace(_QWEN2, name="Qwen3-Next", options=partial(_qwen2_options, renormalize=True)),
    "qwen3_5_moe_text": Family(
        "Qwen3.5-MoE",
        options=lambda config: _qwen2_options(config) | {"renormalize": True},
        limits=(only("norm_topk_prob", True), only("mlp_only_layers", []), only("decoder_sparse_step", 1)),
        shared="shared_expert",
    ),
    "olmoe": Family("OLMoE", width="intermediate_size", options=_qwen_options),
    "ernie4_5_moe": Family(
        "ERNIE-4.5",
        ("separate", "paddle", "stacked"),
        experts=("moe_num_experts", "num_experts"),
        top_k=("moe_k", "num_experts_per_tok"),
        options=_ernie_options,
        has_experts=_ernie_has_experts,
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
        options=_deepseek_v2_options,
        has_experts=lambda config, layer: layer >= config.integer("first_k_dense_replace", 0, 0),
        limits=(
            *_DEEPSEEK_V3.limits,
            only("mlp_bias", False),
            # The model's own code reads these and transformers does not, so other values have no one meaning.
            only("norm_topk_prob", False),
            only("scoring_func", "softmax"),
        ),
    ),
    "deepseek_v3": _DEEPSEEK_V3,
    "kimi_k2": replace(_DEEPSEEK_V3, name="Kimi-K2"),
    "minimax_m2": Family(
        "MiniMax-M2",
        ("mixtral", "stacked"),
        width="intermediate_size",
        options=lambda config: {"scoring": "sigmoid", "selection_bias": True},
        limits=(
            only("router_jitter_noise", 0, training_only=True),
            only("scoring_func", "sigmoid"),
            only("use_routing_bias", True),
            only("shared_intermediate_size", 0),
        ),
        selection_bias=("e_score_correction_bias",),
    ),
    "glm4_moe": _grouped("GLM-4.5", ("noaux_tc",), groups=1, top_groups=1, scale=1.0, dense_layers=1),
    "granitemoe": Family("GraniteMoE", ("granite", "granite_stacked"), width="intermediate_size"),
    "gpt_oss": Family(
        "gpt-oss",
        ("gpt_oss",),
        width="intermediate_size",
        options=_gpt_oss_options,
        limits=(only("swiglu_limit", 7.0), only("swiglu_alpha", 1.702)),
    ),
}
# Models with further towers, which keep their language model's keys under text_config: its default model_type.
NESTED = {"qwen3_5_moe": "qwen3_5_moe_text", "kimi_k25": "deepseek_v3"}


def find_language_model(config: Config) -> tuple[str, Config]:
    """Its key in FAMILIES, and its part of config.json."""
    model_type = config.text("model_type")
    if model_type in NESTED:
        config = config.section("text_config")
        model_type = config.text("model_type", NESTED[model_type])
    if model_type not in FAMILIES:
        raise config.fault("model_type", f"a known family: {', '.join(FAMILIES)}")
    return model_type, config
