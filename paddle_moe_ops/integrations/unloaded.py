"""Tells from a model's config that PaddleFormers cannot have loaded its weights, and has left them random."""

from typing import TYPE_CHECKING, Any

import paddle

from paddle_moe_ops._paddle.private import drop_saving_rules

if TYPE_CHECKING:
    from paddle_moe_ops.integrations.stored_experts import StoredExperts

ROUTED = ".experts."  # in the name of each tensor of the routed experts
EXPERTS_APART = "pmo_experts_apart"  # in the config of a model that is saved without its quantised experts
# Not fp8 or mxfp4, for which PaddleFormers has converters.
_UNREAD_METHODS = ("paddle_moe_ops", "gptq", "awq", "compressed-tensors", "auto-round", "modelopt")


def _configured(model: paddle.nn.Layer) -> list[paddle.nn.Layer]:
    """The layers that have a config of their own, the outermost first."""
    layers = model.sublayers(include_self=True)
    return [layer for layer in layers if hasattr(vars(layer).get("config"), "quantization_config")]


def save_experts_apart(model: paddle.nn.Layer) -> None:
    """Make save_pretrained do without them, and say so in the config."""
    for outermost in _configured(model)[:1]:
        setattr(outermost.config, EXPERTS_APART, True)
        drop_saving_rules(outermost, ROUTED)


def require_loaded(model: paddle.nn.Layer, stored: "StoredExperts | None") -> None:
    configs = [layer.config for layer in _configured(model)]
    quantized = any(map(_is_of_quantized_checkpoint, configs))
    if stored is None and (quantized or any(getattr(config, EXPERTS_APART, False) for config in configs)):
        raise ValueError(
            f"this {type(model).__name__} has the config of a checkpoint with quantised experts, which PaddleFormers "
            "cannot read, so its own are random; pass experts=checkpoint, or load it with pmo.load_patched"
        )
    if stored and quantized and stored.quantizes_more():
        raise ValueError(
            f"{stored.folder} may quantise more than its routed experts, and PaddleFormers has then left those layers "
            "random; load it with pmo.load_patched"
        )


def _is_of_quantized_checkpoint(config: Any) -> bool:
    section = config.quantization_config
    method = section.get("quant_method") if isinstance(section, dict) else getattr(section, "quant_method", None)
    return method in _UNREAD_METHODS or bool(getattr(config, "is_quantized", False))
