"""Keys of config.json that would make a block compute what `MoE` cannot, and the values that are harmless."""

import json
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from paddle_moe_ops.checkpoint.config import Config

Settings = Mapping[str, Any]  # the arguments of MoE


class Limit(NamedTuple):
    key: str
    wanted: str
    allows: Callable[[Any, Settings], bool]
    training_only: bool = False  # the block's result in evaluation is the same

    def check(self, config: Config, settings: Settings, family: str) -> None:
        value = config.get(self.key)
        if value is None or self.allows(value, settings):
            return
        if not self.training_only:
            raise config.fault(self.key, f"{self.wanted}; nothing else is supported for {family}")
        ignored = f"{self.key} is {json.dumps(value)}, which acts only in training, and this layer trains without it"
        warnings.warn(f"{config.path}: {ignored}", stacklevel=1)


def only(key: str, value: object, training_only: bool = False) -> Limit:
    return Limit(key, json.dumps(value), lambda found, _: found == value, training_only)


def absent(key: str) -> Limit:
    return Limit(key, "absent or null", lambda found, _: False)


def in_each_layer(key: str, wanted: str, value: Callable[[Settings], int]) -> Limit:
    """The key may list a value for each layer."""

    def allows(found: Any, settings: Settings) -> bool:
        return all(item == value(settings) for item in (found if isinstance(found, list) else [found]))

    return Limit(key, f"{wanted} in every layer", allows)


def at_most(key: str, highest: float) -> Limit:
    return Limit(key, f"at most {highest}", lambda found, _: isinstance(found, int | float) and found <= highest)


def dropless(key: str, modes: slice, training_only: bool = False) -> Limit:
    """The value lists a factor for each mode. An expert takes at most factor * tokens / experts tokens."""

    def allows(factors: Any, settings: Settings) -> bool:
        return isinstance(factors, list) and all(
            isinstance(factor, int | float) and factor >= settings["num_experts"] for factor in factors[modes]
        )

    return Limit(
        key, "absent, or no less than the number of experts, so that no token is dropped", allows, training_only
    )


def refuse_overrides(config: Config) -> None:
    """transformers lets single layers override the config. Call this once every key of the block has been read."""
    layers = config.section("per_layer_config")
    for overrides in map(layers.section, layers.values):
        for key in overrides.values:
            if key in config.keys_read or key == "skip":
                raise overrides.fault(key, "absent, since all MoE layers must be alike")
