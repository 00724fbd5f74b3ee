"""Which of LoRAModel's adapters the fused op computes."""

import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import paddle

from paddle_moe_ops.integrations.recognition import forward_owner, require
from paddle_moe_ops.integrations.state_entries import Source
from paddle_moe_ops.ops.fused_moe import MAX_RANK

STACKED_KEYS = ("gate_up_proj", "down_proj")  # the weights of a MoeExperts
# Each has this name in LoRAConfig, and most in its layers too.
_VARIANTS = ("loraga", "do_qat", "pissa", "use_mora", "lora_use_mixer", "lorapro")
_REMEDY = "leave it out, or leave the routed experts out of target_modules"


def check_adapters(layers: Collection[paddle.nn.Layer], sources: Mapping[str, Source], config: Any) -> None:
    """`config` is the LoRAConfig, or None where it is out of reach."""
    most = MAX_RANK // 2 if "0.gate_proj.weight" in sources else MAX_RANK  # two adapters then share the op's one
    for layer in layers:
        known = forward_owner(layer) in ("LoRALinear", "LoRAMoeExperts")
        require(known, f"a {type(layer).__name__} would be ignored; only LoRAModel's adapters can join the experts")
        own = getattr(layer, "lora_dropout", None)  # a function if there is none; LoRAMoeExperts forgets it
        dropout = isinstance(own, paddle.nn.Layer) or (config and config.lora_dropout)
        require(not dropout, f"the experts' adapters cannot have lora_dropout; {_REMEDY}")
        for name in _VARIANTS:
            used = getattr(layer, name, False) or getattr(config, name, False)
            require(not used, f"the experts' adapters cannot have {name}; {_REMEDY}")
        require(layer.r <= most, f"the experts' adapters have r={layer.r} but must have at most {most}")
    settings = {(layer.r, layer.scaling) for layer in layers}
    require(len(settings) < 2, "the experts' adapters differ in r or lora_alpha")
    if layers and getattr(config, "trainable_bias", None) == "lora":
        biased = any(source.parameter.endswith("bias") for source in sources.values())
        require(not biased, 'trainable_bias="lora" cannot reach the experts\' biases; name them in trainable_modules')


def warn_of_missed_experts(name: str, config: Any) -> None:
    """LoRAModel matches layers, so a pattern for a weight of the MoeExperts of this name would do nothing."""
    patterns = getattr(config, "target_modules", None) or ()
    missed = [each for each in patterns if any(re.fullmatch(each, f"{name}.{key}") for key in STACKED_KEYS)]
    if missed and not any(re.fullmatch(each, name) for each in patterns):
        warnings.warn(
            f"{missed[0]!r} in target_modules matches a weight of the routed experts but no layer, so they get no "
            "adapter; to give them one, add '.*mlp.experts'",
            stacklevel=1,
        )
