"""Which format each layer's projections get."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from paddle_moe_ops.checkpoint.quantization import PROJECTIONS, Formats
from paddle_moe_ops.checkpoint.reader import runs
from paddle_moe_ops.formats import FORMATS

KEEP = "keep"
_WEIGHTS = {"up": "w1", "down": "w2"}
_TARGET = re.compile(r"(?:(?P<first>\d+)(?:-(?P<last>\d+))?(?::(?=.)|$))?(?P<projection>up|down)?")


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
