"""Reads from config.json which decoder layers have experts. The defaults are those of transformers."""

from collections.abc import Callable, Sequence

from paddle_moe_ops.checkpoint.config import Config

HasExperts = Callable[[Config, int], bool]


def after(default: int, key: str = "first_k_dense_replace") -> HasExperts:
    """The first layers are dense."""
    return lambda config, layer: layer >= config.integer(key, default, 0)


def listed_or_after(default: int) -> HasExperts:
    def has_experts(config: Config, layer: int) -> bool:
        if config.get("mlp_layer_types") is None:
            return after(default)(config, layer)
        kinds = config.texts("mlp_layer_types", ("dense", "sparse"))
        if len(kinds) < config.integer("num_hidden_layers"):
            raise config.fault("mlp_layer_types", "a list with an item for each of num_hidden_layers")
        return kinds[layer] == "sparse"

    return has_experts


def qwen(config: Config, layer: int) -> bool:
    step = config.integer("decoder_sparse_step", 1)
    return layer not in config.integers("mlp_only_layers") and not (layer + 1) % step


def ernie(config: Config, layer: int) -> bool:
    first, last = config.integer("moe_layer_start_index", 1, 0), config.integer("moe_layer_end_index", -1, -1)
    step = config.integer("moe_layer_interval", 1)
    return first <= layer and (last == -1 or layer <= last) and not (layer + 1) % step


def nemotron(config: Config) -> Sequence[bool]:
    """For each layer. Published models have the pattern, with a letter for each; transformers saves the list."""
    if kinds := config.texts(("layers_block_type", "layer_types")):
        return [kind == "moe" for kind in kinds]
    return [letter == "E" for letter in config.text("hybrid_override_pattern")]
