"""The model families: for each, how config.json describes its MoE layers and what it calls their tensors."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from paddle_moe_ops.checkpoint.config import Config

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


@dataclass(frozen=True)
class Family:
    name: str
    namings: tuple[str, ...] = ("separate", "stacked")  # keys of NAMINGS; the tensors show which one is in use
    # Keys of config.json.
    experts: tuple[str, ...] = ("num_experts", "num_local_experts")
    top_k: str = "num_experts_per_tok"
    width: str = "moe_intermediate_size"
    options: Callable[[Config], dict[str, Any]] = lambda config: {}  # further arguments of MoE
    has_experts: Callable[[Config, int], bool] = lambda config, layer: True
    fixed: Mapping[str, object] = field(default_factory=dict)  # keys with only one supported value
    # Names within the block.
    shared: str = "shared_experts"
    selection_bias: tuple[str, ...] = ("gate.e_score_correction_bias",)  # whichever exists

    def settings(self, config: Config) -> dict[str, Any]:
        """The arguments of MoE."""
        for key, value in self.fixed.items():
            if config.values.get(key) not in (None, value):
                raise config.fault(key, f"{json.dumps(value)}, the only value that is supported for {self.name}")
        return {
            "hidden_size": config.integer("hidden_size"),
            "intermediate_size": config.integer(self.width),
            "num_experts": config.integer(self.experts),
            "top_k": config.integer(self.top_k),
            "activation": _ACTIVATIONS[config.text("hidden_act", "silu", _ACTIVATIONS)],
        } | self.options(config)


def _qwen_options(config: Config) -> dict[str, Any]:
    return {"renormalize": config.flag("norm_topk_prob", False)}


def _qwen2_options(config: Config) -> dict[str, Any]:
    shared = config.integer("shared_expert_intermediate_size", lowest=0)
    return _qwen_options(config) | {"shared_intermediate_size": shared, "shared_gate": shared > 0}


def _qwen_has_experts(config: Config, layer: int) -> bool:
    return layer not in config.integers("mlp_only_layers") and not (layer + 1) % config.integer(
        "decoder_sparse_step", 1
    )


def _shared_width(config: Config, count: str, default: int) -> dict[str, Any]:
    return {"shared_intermediate_size": config.integer("moe_intermediate_size") * config.integer(count, default, 0)}


def _ernie_options(config: Config) -> dict[str, Any]:
    return {"selection_bias": config.flag("moe_use_aux_free", True)} | _shared_width(
        config, "moe_num_shared_experts", 0
    )


def _ernie_has_experts(config: Config, layer: int) -> bool:
    first, last = config.integer("moe_layer_start_index", 1, 0), config.integer("moe_layer_end_index", -1, -1)
    return (
        first <= layer and (last == -1 or layer <= last) and not (layer + 1) % config.integer("moe_layer_interval", 1)
    )


def _grouped_sigmoid(name: str, groups: int, top_groups: int, scale: float, dense_layers: int) -> Family:
    """The numbers are the family's defaults."""
    return Family(
        name,
        experts=("n_routed_experts",),
        options=lambda config: {
            "scoring": "sigmoid",
            "selection_bias": True,
            "renormalize": config.flag("norm_topk_prob", True),
            "num_groups": config.integer("n_group", groups),
            "top_groups": config.integer("topk_group", top_groups),
            "scale": config.number("routed_scaling_factor", scale),
            **_shared_width(config, "n_shared_experts", 1),
        },
        has_experts=lambda config, layer: layer >= config.integer("first_k_dense_replace", dense_layers, 0),
        fixed={"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
    )


_QWEN3 = Family("Qwen3-MoE", options=_qwen_options, has_experts=_qwen_has_experts)

# By config.json's model_type. A softmax over the k best logits equals a renormalised softmax, which is MoE's default.
FAMILIES = {
    "mixtral": Family("Mixtral", ("mixtral", "stacked"), width="intermediate_size"),
    "qwen2_moe": replace(_QWEN3, name="Qwen2-MoE", options=_qwen2_options, shared="shared_expert"),
    "qwen3_moe": _QWEN3,
    "olmoe": Family("OLMoE", width="intermediate_size", options=_qwen_options),
    "ernie4_5_moe": Family(
        "ERNIE-4.5",
        ("separate", "paddle", "stacked"),
        experts=("moe_num_experts",),
        top_k="moe_k",
        options=_ernie_options,
        has_experts=_ernie_has_experts,
        fixed={"use_bias": False, "moe_gate_act": "softmax"},
        selection_bias=("moe_statics.e_score_correction_bias", "gate.moe_statics.e_score_correction_bias"),
    ),
    "deepseek_v3": _grouped_sigmoid("DeepSeek-V3", groups=8, top_groups=4, scale=2.5, dense_layers=3),
    "glm4_moe": _grouped_sigmoid("GLM-4.5", groups=1, top_groups=1, scale=1.0, dense_layers=1),
    "granitemoe": Family("GraniteMoE", ("granite", "granite_stacked"), width="intermediate_size"),
    "gpt_oss": Family(
        "gpt-oss",
        ("gpt_oss",),
        width="intermediate_size",
        options=lambda config: {"activation": "swiglu_clamped", "router_bias": True, "expert_bias": True},
        fixed={"swiglu_limit": 7.0, "swiglu_alpha": 1.702},
    ),
}


def find_family(config: Config) -> Family:
    model_type = config.text("model_type")
    if model_type not in FAMILIES:
        raise config.fault("model_type", f"a known family: {', '.join(FAMILIES)}")
    return FAMILIES[model_type]
