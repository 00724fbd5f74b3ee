"""Which format each layer's projections get."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.quantization import ALL_PROJECTIONS, PROJECTIONS, Formats, has_shared
from paddle_moe_ops.checkpoint.reader import Checkpoint, runs
from paddle_moe_ops.formats import FORMATS
from paddle_moe_ops.nn.encoding import EncodingOptions
from paddle_moe_ops.nn.quantizing import SHARED

KEEP = "keep"
_WEIGHTS = {"up": "w1", "down": "w2"}
_TARGET = re.compile(r"(?:(?P<first>\d+)(?:-(?P<last>\d+))?(?::(?=.)|$))?(?P<projection>up|down)?")


class Plan(NamedTuple):
    formats: Formats
    options: EncodingOptions = EncodingOptions()

    @property
    def weights(self) -> list[str]:
        """Those that count towards sizes and bits: the shared expert's do if any of them is converted."""
        return list(ALL_PROJECTIONS if has_shared(self.formats) else PROJECTIONS)

    @property
    def layers(self) -> list[int]:
        """Those that change."""
        return sorted({layer for layer, _ in self.formats})

    def layer_formats(self, layer: int | None) -> dict[str, str]:
        return {weight: format for (number, weight), format in self.formats.items() if number == layer}

    def layer_options(self, layer: int | None) -> list[tuple[str, int | str]]:
        """The group sizes and zero points that apply to the layer's weights."""
        encodings = {weight: self.options.encoding(format) for weight, format in self.layer_formats(layer).items()}
        return [
            *((weight, each.group_size) for weight, each in encodings.items() if each.group_size),
            *((weight, "zero_point") for weight, each in encodings.items() if each.zero_point),
        ]

    def check(self, checkpoint: Checkpoint) -> None:
        if not self.formats:
            raise ValueError("every projection is kept as it is, so there is nothing to convert")
        self.options.check(self.formats.values())
        shapes = checkpoint.projection_shapes
        for (_, weight), format in self.formats.items():
            if weight not in shapes:
                raise CheckpointError(checkpoint.config.path, "describes no shared expert, so leave out --shared")
            try:
                FORMATS[format].check_shape(shapes[weight], ALL_PROJECTIONS[weight])
            except ValueError as error:
                raise CheckpointError(checkpoint.config.path, str(error)) from error


class Rule(NamedTuple):
    text: str
    layers: range | None  # None for all
    weights: tuple[str, ...]
    format: str


def parse_rule(text: str) -> Rule:
    target, _, format = text.partition("=")
    match = _TARGET.fullmatch(target)
    if not (target and match):
        raise ValueError(f"the rule {text!r} must look like 3=FORMAT, 0-3=FORMAT, down=FORMAT or 0-3:up=FORMAT")
    if format not in (*FORMATS, KEEP):
        raise ValueError(f"the rule {text!r} must end in one of {', '.join(f'={name}' for name in (*FORMATS, KEEP))}")
    layers = range(int(match["first"]), int(match["last"] or match["first"]) + 1) if match["first"] else None
    return Rule(text, layers, (_WEIGHTS[match["projection"]],) if match["projection"] else tuple(PROJECTIONS), format)


def plan_formats(moe_layers: Sequence[int], default: str, rules: Sequence[Rule], shared: bool | str = False) -> Formats:
    """A later rule overrides an earlier one. `shared` is the shared experts' format, or True for the routed ones'."""
    formats = {(layer, weight): default for layer in moe_layers for weight in PROJECTIONS}
    for rule in rules:
        layers = [layer for layer in moe_layers if rule.layers is None or layer in rule.layers]
        if not layers:
            raise ValueError(f"the rule {rule.text!r} matches no MoE layer; they are {runs(moe_layers)}")
        formats |= {(layer, weight): rule.format for layer in layers for weight in rule.weights}
    if shared:
        formats |= {
            (layer, SHARED + weight): format if shared is True else shared
            for (layer, weight), format in formats.items()
        }
    return {key: format for key, format in formats.items() if format != KEEP}
