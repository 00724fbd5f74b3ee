"""What a row of the table of families holds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paddle_moe_ops.checkpoint.config import Config, Keys
from paddle_moe_ops.checkpoint.limits import Limit

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}


@dataclass(frozen=True)
class Family:
    name: str
    namings: tuple[str, ...] = ("separate", "stacked")  # keys of NAMINGS; the tensors show which one is in use
    # Keys of config.json.
    experts: tuple[str, ...] = ("num_experts", "num_local_experts")
    top_k: tuple[str, ...] = ("num_experts_per_tok",)
    width: str = "moe_intermediate_size"
    activation: tuple[str, str] = ("hidden_act", "silu")  # with its default
    count: Callable[[Config, Keys], int] = Config.integer  # reads `experts` and `top_k`
    options: Callable[[Config], dict[str, Any]] = lambda config: {}  # further arguments of MoE
    num_layers: Callable[[Config], int] = lambda config: config.integer("num_hidden_layers")
    has_experts: Callable[[Config, int], bool] = lambda config, layer: True
    limits: tuple[Limit, ...] = ()
    # Names within the block.
    shared: str = "shared_experts"
    selection_bias: tuple[str, ...] = ("gate.e_score_correction_bias",)  # whichever exists
    # transformers saves one even where the config has none. It is then harmless while it is zero.
    always_saves_selection_bias: bool = False

    def settings(self, config: Config) -> dict[str, Any]:
        """The arguments of MoE."""
        settings = {
            "hidden_size": config.integer("hidden_size"),
            "intermediate_size": config.integer(self.width),
            "num_experts": self.count(config, self.experts),
            "top_k": self.count(config, self.top_k),
            "activation": _ACTIVATIONS[config.text(*self.activation, _ACTIVATIONS)],
        } | self.options(config)
        for limit in self.limits:
            limit.check(config, settings, self.name)
        return settings
