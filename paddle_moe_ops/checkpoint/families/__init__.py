"""The model families: for each, how config.json describes its MoE layers and what it calls their tensors."""

from paddle_moe_ops.checkpoint.config import Config
from paddle_moe_ops.checkpoint.families.refused import REFUSED
from paddle_moe_ops.checkpoint.families.rows import FAMILIES

__all__ = ["FAMILIES", "REFUSED", "find_language_model"]


def find_language_model(config: Config) -> tuple[str, Config]:
    """Its key in FAMILIES, and its part of config.json. A model with further towers keeps that under text_config."""
    model_type = config.text("model_type")
    if model_type in FAMILIES:
        return model_type, config
    if missing := REFUSED.get(model_type.removesuffix("_text")):
        raise config.fault("model_type", f"a known family; what is missing for this one is {missing}")
    if f"{model_type}_text" in FAMILIES:  # transformers then ignores the inner model_type
        return f"{model_type}_text", config.section("text_config")
    if config is config.top and "model_type" in config.section("text_config").values:
        return find_language_model(config.section("text_config"))
    raise config.fault("model_type", f"a known family: {', '.join(FAMILIES)}")
