"""The frequencies of the rotary position embedding: plain, scaled linearly, or scaled by YaRN."""

import math

import numpy as np

from paddle_moe_ops.checkpoint.config import Config
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.model.architectures import Architecture

# Text gives all three axes of Qwen's multimodal embedding one position, so how they share a head changes nothing.
_HARMLESS = ("mrope_section", "mrope_interleaved")


class Frequencies:
    """`width` is the number of a head's channels that may turn."""

    def __init__(self, config: Config, row: Architecture, width: int) -> None:
        name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"  # the older name wins
        rope = config.section(name)
        self._theta = positive(rope, "rope_theta", positive(config, "rope_theta", row.reads["rope_theta"]))
        self._width = _turned_width(config, rope, row, width)
        self.values = self._theta ** -(np.arange(0, self._width, 2) / self._width)  # radians for each position
        self.amplitude = 1.0  # of the turned channels, in queries and in keys
        self.latent_scale = 1.0  # of the scores, in latent attention only
        self.context_length = config.integer("max_position_embeddings")
        kind = rope.text(("rope_type", "type"), "default", ("default", "linear", "yarn"))
        if kind == "linear":
            self.values /= positive(rope, "factor", math.nan)
        elif kind == "yarn":
            self._apply_yarn(config, rope)
        for key, value in rope.values.items():
            if key not in rope.keys_read and key not in _HARMLESS and value is not None:
                raise rope.fault(key, f"absent, since the {kind} rotary embedding has no such setting")

    def _apply_yarn(self, config: Config, rope: Config) -> None:
        """Channels that turn often within the original context keep their speed, and slow ones are stretched."""
        original = rope.integer("original_max_position_embeddings", self.context_length)
        original = config.integer("original_max_position_embeddings", original)
        factor = positive(rope, "factor", self.context_length / original)
        self.context_length = max(self.context_length, int(factor * original))
        if self._theta <= 1:
            raise CheckpointError(config.path, f"rope_theta is {self._theta} but must be above 1 for YaRN")

        turns = positive(rope, "beta_fast", 32), positive(rope, "beta_slow", 1)
        first, last = (self._width / 2 * math.log(original / (math.tau * count), self._theta) for count in turns)
        if rope.flag("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self._width - 1)
        stretched = np.clip((np.arange(len(self.values)) - first) / (last - first or 1e-3), 0, 1)
        self.values *= 1 - stretched + stretched / factor

        growth = 0.1 * math.log(max(factor, 1))
        turned, whole = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
        usual = (1 + turned * growth) / (1 + whole * growth) if turned and whole else 1 + growth
        self.amplitude, self.latent_scale = positive(rope, "attention_factor", usual), (1 + whole * growth) ** 2


def positive(config: Config, key: str, default: float) -> float:
    """With a default of NaN the key is required."""
    if (value := config.number(key, default)) <= 0:
        raise config.fault(key, "above 0")
    return value


def _turned_width(config: Config, rope: Config, row: Architecture, width: int) -> int:
    key = "partial_rotary_factor"
    share = positive(rope, key, positive(config, key, config.integer("rotary_dim", width) / width))
    if share != 1 and key not in row.reads:
        raise rope.fault(key, "1.0 in this family")
    if (turned := int(width * share)) % 2 or not 0 < turned <= width:
        raise CheckpointError(
            config.path, f"head_dim and {key} would turn {turned} of a head's {width} channels, but they turn in pairs"
        )
    return turned
