"""Which format each layer's projections get."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.quantization import PROJECTIONS, Formats
from paddle_moe_ops.checkpoint.reader import Checkpoint, runs
from paddle_moe_ops.formats import FORMATS

KEEP = "keep"
_WEIGHTS = {"up": "w1", "down": "w2"}
_TARGET = re.compile(r"(?:(?P<first>\d+)(?:-(?P<last>\d+))?(?::(?=.)|$))?(?P<projection>up|down)?")


class Plan(NamedTuple):
    formats: Formats
    k_order: str = "natural"
    group_size: int | None = None  # for the formats that take it

    @property
    def layers(self) -> list[int]:
        """Those that change."""
        return sorted({layer for layer, _ in self.formats})

    def layer_formats(self, layer: int | None) -> dict[str, str]:
        return {weight: format for (number, weight), format in self.formats.items() if number == layer}

    def group_sizes(self, layer: int | None) -> dict[str, int]:
        formats, size = self.layer_formats(layer), self.group_size
        return {weight: size for weight, format in formats.items() if size and size in FORMATS[format].group_sizes}

    def check(self, checkpoint: Checkpoint) -> None:
        if not self.formats:
            raise ValueError("every projection is kept as it is, so there is nothing to convert")
        if not any(map(self.group_sizes, self.layers)):
            FORMATS[next(iter(self.formats.values()))].check_group_size(self.group_size)
        for (_, weight), format in self.formats.items():
            try:
                FORMATS[format].check_shape(checkpoint.expert_shapes[weight], PROJECTIONS[weight])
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


def plan_formats(moe_layers: Sequence[int], default: str, rules: Sequence[Rule]) -> Formats:
    """A later rule overrides an earlier one."""
    formats = {(layer, weight): default for layer in moe_layers for weight in PROJECTIONS}
    for rule in rules:
        layers = [layer for layer in moe_layers if rule.layers is None or layer in rule.layers]
        if not layers:
            raise ValueError(f"the rule {rule.text!r} matches no MoE layer; they are {runs(moe_layers)}")
        formats |= {(layer, weight): rule.format for layer in layers for weight in rule.weights}
    return {key: format for key, format in formats.items() if format != KEEP}
