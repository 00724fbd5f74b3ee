"""config.json's quantization_config, as the converter, FastDeploy and the published schemes write it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from paddle_moe_ops._paddle.dtypes import FLOATS
from paddle_moe_ops.checkpoint.config import Config
from paddle_moe_ops.checkpoint.namings import NAMINGS
from paddle_moe_ops.checkpoint.schemes import Setting, read_settings
from paddle_moe_ops.checkpoint.shards import Shards
from paddle_moe_ops.checkpoint.side_files import with_side_file
from paddle_moe_ops.formats import K_ORDERS
from paddle_moe_ops.nn.quantizing import SHARED

KEY = "quantization_config"
METHOD = "paddle_moe_ops"
FORMAT_VERSIONS = (1, 2)  # 2 adds packed shared experts and zero points, and is written only with those
PROJECTIONS = {"w1": "up_gate_proj", "w2": "down_proj"}  # FastDeploy's names
SHARED_PROJECTIONS = {SHARED + weight: SHARED + name for weight, name in PROJECTIONS.items()}
ALL_PROJECTIONS = PROJECTIONS | SHARED_PROJECTIONS
Formats = Mapping[tuple[int, str], str]  # by layer and a key of ALL_PROJECTIONS; one that is not packed is absent


@dataclass(frozen=True)
class Quantization:
    formats: Formats = field(default_factory=dict)
    # The published scheme of any other quantised tensors: its section of the config, and what that states.
    source: Mapping[str, Any] = field(default_factory=dict)
    settings: tuple[Setting, ...] = ()
    # Only a converted checkpoint states these.
    k_order: str | None = None
    naming: str | None = None
    dtype: str | None = None
    calibrated: bool = False
    zero_point: bool = False  # every projection whose format can have zero points has them


def has_shared(formats: Formats) -> bool:
    return any(weight in SHARED_PROJECTIONS for _, weight in formats)


def _section(config: Config) -> Config:
    """A model with several towers states it for the whole, or else for its language model."""
    return config.top.section(KEY) if config.top.get(KEY) else config.section(KEY)


def read_quantization(config: Config, layers: int, shards: Shards) -> Quantization:
    section = _section(config)
    if "moe_quant_config" in section.values:
        return Quantization(_fastdeploy_formats(section.section("moe_quant_config"), layers))
    if section.values.get("quant_method") != METHOD:
        return _published(with_side_file(section, shards.names), config)
    if section.integer("format_version") not in FORMAT_VERSIONS:
        raise section.fault("format_version", f"at most {FORMAT_VERSIONS[-1]}; a newer paddle_moe_ops may read it")
    listed = section.section("formats")
    formats = {
        (layer, weight): listed.section(str(layer)).text(name, "")
        for layer in range(layers)
        for weight, name in ALL_PROJECTIONS.items()
    }
    return replace(
        _published(section.section("source"), config),
        formats={key: format for key, format in formats.items() if format},
        k_order=section.text("k_order", among=K_ORDERS),
        naming=section.text("naming", among=NAMINGS),
        dtype=section.text("dtype", among=FLOATS),
        calibrated=section.flag("calibrated", False),
        zero_point=section.flag("zero_point", False),
    )


def converted_config(source: Config, quantization: Quantization) -> dict[str, Any]:
    formats: dict[str, dict[str, str]] = {}
    for (layer, weight), format in sorted(quantization.formats.items()):
        formats.setdefault(str(layer), {})[ALL_PROJECTIONS[weight]] = format
    section = {
        "quant_method": METHOD,
        "format_version": FORMAT_VERSIONS[0],
        "k_order": quantization.k_order,
        "naming": quantization.naming,
        "dtype": quantization.dtype,
        "calibrated": quantization.calibrated,
        "formats": formats,
        "source": quantization.source,  # which still describes the tensors that were copied
    }
    if quantization.zero_point or has_shared(quantization.formats):
        section |= {"format_version": FORMAT_VERSIONS[1], "zero_point": quantization.zero_point}
    return source.top.values | {"is_quantized": True, KEY: section}


def _published(section: Config, model: Config) -> Quantization:
    return Quantization(source=section.values, settings=read_settings(section, model))


def _fastdeploy_formats(ranges: Config, layers: int) -> Formats:
    formats: dict[tuple[int, str], str] = {}
    for member in map(ranges.section, ranges.values):
        first, last = (member.integer(f"quant_{end}_layer", lowest=0) for end in ("start", "end"))
        for layer in range(first, min(last + 1, layers)):
            formats |= {(layer, weight): member.text("quant_type") for weight in PROJECTIONS}
    return formats
