"""The names of adapted matrices. Ours are those of transformers 5 for Qwen3-MoE, from `layers.` on."""

import re

from paddle_moe_ops.checkpoint.families import FAMILIES
from paddle_moe_ops.checkpoint.namings import NAMINGS, Naming

HEAD, ROUTER = "lm_head", "mlp.gate"
STACKS = W1, W2 = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
_SPELLINGS = {
    r"^(?:(?:model|ernie|language_model)\.)*": "",
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.mlp\.(?:router(?:\.layer)?|gate)(?:\.weight)?$": f".{ROUTER}",
    r"\.mlp\.input_linear\.weight$": f".{W1}",
    r"\.mlp\.output_linear\.weight$": f".{W2}",
    r"(?<=\d)\.w1$": ".gate_proj",
    r"(?<=\d)\.w3$": ".up_proj",
    r"(?<=\d)\.w2$": ".down_proj",
    r"\.weight$": "",
}


def our_name(name: str) -> str:
    for spelling, ours in _SPELLINGS.items():
        name = re.sub(spelling, ours, name)
    return name


def transformers_name(name: str, model_type: str) -> str:
    """Of a linear layer, or of the parameter that is a router or a stack of experts."""
    if name == HEAD:
        return name
    naming = stacked_naming(model_type)
    if name.endswith(ROUTER):
        name = f"{name.removesuffix(ROUTER)}mlp.{naming.router}"
    return "model." + name.replace(".mlp.", f".{naming.block}.")


def stacked_naming(model_type: str) -> Naming:
    """How transformers 5 holds the family's blocks in memory, whatever a checkpoint's files say."""
    own = (NAMINGS[key] for key in FAMILIES[model_type].namings)
    return next((naming for naming in own if naming.w2 == NAMINGS["stacked"].w2), NAMINGS["stacked"])
