"""NVIDIA's Model Optimizer: NVFP4, and the fp8 that its mixed exports have too."""

from paddle_moe_ops.checkpoint.config import Config
from paddle_moe_ops.checkpoint.schemes.fp8 import CHANNEL, FP8, TENSOR, Bytes
from paddle_moe_ops.checkpoint.schemes.linear import Setting
from paddle_moe_ops.checkpoint.schemes.nvfp4 import Nvfp4

_NVFP4 = Nvfp4("weight", "weight_scale_2", divides=False)
# By quant_algo: the setting, and the group_size that it implies.
_ALGORITHMS: dict[str, tuple[Setting, int | None]] = {
    "NVFP4": (_NVFP4, 16),
    "W4A16_NVFP4": (_NVFP4, 16),
    "FP8": (Bytes(FP8, TENSOR), None),
    "FP8_PER_CHANNEL_PER_TOKEN": (Bytes(FP8, CHANNEL), None),
    "FP8_PB_WO": (Bytes(FP8, (128, 128)), 128),
}
_MIXED = "MIXED_PRECISION"


def wrote(section: Config) -> bool:
    """Its name has several endings, and older exports state none."""
    method = section.get("quant_method")
    return "quant_algo" in _keys(section).values if method is None else str(method).startswith("modelopt")


def settings(section: Config, model: Config) -> list[Setting]:
    keys = _keys(section)
    if keys.text("quant_algo", among=(*_ALGORITHMS, _MIXED)) != _MIXED:
        return [_setting(keys)]
    layers = keys.section("quantized_layers")
    if not layers.values:
        raise keys.fault("quantized_layers", f"each quantised layer's scheme, since quant_algo is {_MIXED}")
    return [_setting(layers.section(name)) for name in layers.values]


def _keys(section: Config) -> Config:
    return section.section("quantization") if "quantization" in section.values else section


def _setting(keys: Config) -> Setting:
    setting, size = _ALGORITHMS[name := keys.text("quant_algo", among=_ALGORITHMS)]
    if size and keys.integer("group_size", size) != size:
        raise keys.fault("group_size", f"{size} for {name}")
    return setting
