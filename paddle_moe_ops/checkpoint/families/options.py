"""Reads from config.json how a family's block routes, and what it has besides the routed experts.

Each reader returns arguments of MoE. The defaults are those of transformers.
"""

from dataclasses import dataclass
from typing import Any

from paddle_moe_ops.checkpoint.config import Config
from paddle_moe_ops.ops.activations import Activation

Options = dict[str, Any]
_SCORINGS = ("softmax", "sigmoid")
# For each topk_method: its scorings, the default first, and further arguments of MoE. A block that ignores the key
# computes noaux_tc and saves a selection bias, for which the other two have no use, so it is never mistaken for them.
TOPK_METHODS: dict[str, tuple[tuple[str, ...], Options]] = {
    "noaux_tc": (("sigmoid",), {"selection_bias": True}),
    "group_limited_greedy": (_SCORINGS, {"group_score": "max"}),
    "greedy": (_SCORINGS, {"num_groups": 1, "top_groups": 1}),
}


@dataclass(frozen=True)
class Grouped:
    """DeepSeek-V3's block, which many families share. The fields hold a family's defaults."""

    methods: tuple[str, ...] = ("noaux_tc",)
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    renormalize: bool = True
    shared_count: str = "n_shared_experts"

    def __call__(self, config: Config) -> Options:
        method = config.text("topk_method", "noaux_tc", self.methods)
        scorings, choice = TOPK_METHODS[method]
        named_by_method = config.get("scoring_func") == method == "noaux_tc"  # as dots1 is published
        return {
            "scoring": scorings[0] if named_by_method else config.text("scoring_func", scorings[0], scorings),
            "renormalize": config.flag("norm_topk_prob", self.renormalize),
            "num_groups": config.integer("n_group", self.groups),
            "top_groups": config.integer("topk_group", self.top_groups),
            "scale": config.number("routed_scaling_factor", self.scale),
            **_shared_width(config, self.shared_count, 1),
        } | choice


def qwen3(config: Config, renormalize: bool = False) -> Options:
    return {"renormalize": config.flag("norm_topk_prob", renormalize)}


def qwen2(config: Config, renormalize: bool = False) -> Options:
    return qwen3(config, renormalize) | gated_shared_expert(config)


def gated_shared_expert(config: Config) -> Options:
    width = config.integer("shared_expert_intermediate_size", lowest=0)
    return {"shared_intermediate_size": width, "shared_gate": width > 0}


def ernie(config: Config) -> Options:
    return {
        "scoring": config.text(("scoring_func", "moe_gate_act"), "softmax", _SCORINGS),
        "renormalize": config.flag("moe_norm_gate_logits", True),
        "selection_bias": config.flag("moe_use_aux_free", True),
        **_shared_width(config, "moe_num_shared_experts", 0),
    }


def deepseek_v2(config: Config) -> Options:
    options: Options = {"renormalize": False, "scale": config.number("routed_scaling_factor", 1.0)}
    if config.text("topk_method", "greedy", ("greedy", "group_limited_greedy")) != "greedy":
        options |= {"num_groups": config.integer("n_group"), "top_groups": config.integer("topk_group")}
        options |= {"group_score": "max"}
    return options | _shared_width(config, "n_shared_experts", 2)


def nemotron(config: Config) -> Options:
    shared = config.integer("moe_shared_expert_intermediate_size")
    return Grouped()(config) | {"gated": False, "shared_intermediate_size": shared}


def lfm2(config: Config) -> Options:
    return {
        "scoring": "sigmoid",
        "renormalize": config.flag("norm_topk_prob", True),
        "selection_bias": config.flag("use_expert_bias", True),
        "scale": config.number("routed_scaling_factor", 1.0),
    }


def granite(config: Config, shared: int = 0) -> Options:
    return {"shared_intermediate_size": config.integer("shared_intermediate_size", shared, 0)}


def gpt_oss(config: Config) -> Options:
    usual = Activation("swiglu_clamped")
    stated = {name: config.number(f"swiglu_{name}", value) for name, value in usual.parameters.items()}
    for name, value in stated.items():
        try:
            Activation(usual.name, **{name: value})
        except ValueError as error:
            raise config.fault(f"swiglu_{name}", "a positive number that float32 can hold") from error
    activation = usual.name if stated == usual.parameters else Activation(usual.name, **stated)
    return {"activation": activation, "router_bias": True, "expert_bias": True}


def _shared_width(config: Config, count: str, default: int) -> Options:
    return {"shared_intermediate_size": config.integer("moe_intermediate_size") * config.integer(count, default, 0)}
