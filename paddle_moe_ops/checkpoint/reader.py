"""A checkpoint: its family, its MoE layers and how it names their tensors."""

import math
import os
import re
from collections.abc import Sequence

from paddle_moe_ops.checkpoint.config import CONFIG, Config
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.families import FAMILIES, find_language_model
from paddle_moe_ops.checkpoint.limits import refuse_overrides
from paddle_moe_ops.checkpoint.namings import NAMINGS
from paddle_moe_ops.checkpoint.quantization import read_quantization
from paddle_moe_ops.checkpoint.schemes import Linear, Matrices, find_matrices
from paddle_moe_ops.checkpoint.shards import Shards
from paddle_moe_ops.checkpoint.source import Source
from paddle_moe_ops.formats import FORMATS, K_ORDERS
from paddle_moe_ops.nn.moe import checked_choice
from paddle_moe_ops.ops.arguments import choice, integer
from paddle_moe_ops.ops.route import MAX_EXPERTS

_MOST_LAYERS = 2**12
# What comes before "layers." in the language model's tensors. The last two are of models saved without their heads.
_ROOTS = ("model.", "ernie.", "backbone.", "model.language_model.", "language_model.model.", "language_model.", "")


class Checkpoint:
    """`config` is the language model's, which may be a section of `config.top`. `model_type` is a key of FAMILIES."""

    def __init__(self, name: str | os.PathLike[str], download: bool = True, revision: str | None = None) -> None:
        self.source = Source(name, download, revision)
        self.model_type, self.config = find_language_model(Config.read(self.source.folder / CONFIG))
        self.family = FAMILIES[self.model_type]
        self.settings = self.family.settings(self.config)
        self._check_routing()
        self.shards = Shards(self.source)
        names = self.shards.names
        self.num_layers = self.family.num_layers(self.config)
        if self.num_layers > _MOST_LAYERS:
            raise self.config.fault("num_hidden_layers", f"at most {_MOST_LAYERS}")
        self.quantization = read_quantization(self.config, self.num_layers, self.shards)
        self.moe_layers = [layer for layer in range(self.num_layers) if self.family.has_experts(self.config, layer)]
        if not self.moe_layers:
            raise CheckpointError(self.config.path, "describes no layer with experts")
        refuse_overrides(self.config)
        if not self.quantization.formats:  # a converted checkpoint repeats its source's keys
            self.config.top.text("transformers_weights", self.shards.listing.name, [self.shards.listing.name])
        self.root = next((root for root in _ROOTS if any(n.startswith(f"{root}layers.") for n in names)), _ROOTS[0])
        self._naming = self.quantization.naming or self._naming_in_use(names)

    @property
    def naming(self) -> str:
        """A key of NAMINGS."""
        return self.naming_of(self.moe_layers[0])

    def naming_of(self, layer: int) -> str:
        """Where only shapes tell two namings apart, this opens the layer's own shards and no others."""
        if self._naming != "stacked" or "stacked_in_first" not in self.family.namings or self.quantization.naming:
            return self._naming
        naming = NAMINGS[self._naming]
        names = [f"{self.root}layers.{layer}.{naming.block}.{name}" for name in (*naming.w1, naming.w2)]
        shapes = [self.shards.entry(name).shape for name in names if name in self.shards]  # never both square
        return "stacked_in_first" if shapes == list(self.expert_shapes.values()) else self._naming

    @property
    def num_experts(self) -> int:
        return self.settings["num_experts"]

    @property
    def halves(self) -> int:
        """Of w1: the gate half and the up half, or only the latter."""
        return 2 if self.settings.get("gated", True) else 1

    @property
    def expert_shapes(self) -> dict[str, tuple[int, int, int]]:
        return self._shapes(self.num_experts, self.settings["intermediate_size"])

    @property
    def projection_shapes(self) -> dict[str, tuple[int, int, int]]:
        """`expert_shapes`, and those of "shared.w1" and "shared.w2" if there is a shared expert."""
        width = self.settings.get("shared_intermediate_size")
        shared = self._shapes(1, width) if width else {}
        return self.expert_shapes | {f"shared.{weight}": shape for weight, shape in shared.items()}

    @property
    def weights_per_layer(self) -> int:
        """Of the routed experts."""
        return sum(map(math.prod, self.expert_shapes.values()))

    def find_matrices(self, name: str, shape: Sequence[int], out_first: bool) -> Matrices:
        """Check the tensors that stand for the weight `name`, of shape [..., K, N], without reading them."""
        return find_matrices(Linear.of(self.shards, name, shape, out_first), self.quantization.settings)

    def require_moe_layer(self, number: int) -> int:
        if integer("layer", number, 0) not in self.moe_layers:
            kind = "is dense" if number < self.num_layers else "does not exist"
            raise CheckpointError(
                self.config.path, f"layer {number} {kind}; the MoE layers are {runs(self.moe_layers)}"
            )
        return int(number)

    def k_order(self, encoding: str, asked: str | None) -> str | None:
        """The row order of weights that are stored so, or None if they can have but one."""
        if asked is not None:
            choice("k_order", asked, K_ORDERS)
        if encoding not in FORMATS or not FORMATS[encoding].needs_k_order:
            return None
        config, stated = self.config, self.quantization.k_order
        if stated and asked not in (None, stated):
            raise CheckpointError(config.path, f"states the row order {stated!r}, but k_order is {asked!r}")
        if not (stated or asked):
            raise CheckpointError(
                config.path,
                f"does not state the row order of its {encoding} weights, and the wrong one gives wrong "
                "results; set k_order to 'permuted' if it runs on FastDeploy's CUTLASS kernel, or else to 'natural'",
            )
        return stated or asked

    def _shapes(self, experts: int, width: int) -> dict[str, tuple[int, int, int]]:
        hidden = self.settings["hidden_size"]
        return {"w1": (experts, hidden, self.halves * width), "w2": (experts, width, hidden)}

    def _check_routing(self) -> None:
        settings = self.settings
        try:
            experts = integer("num_experts", self.num_experts, 1, MAX_EXPERTS)
            checked_choice(experts, settings["top_k"], settings.get("num_groups", 1), settings.get("top_groups", 1))
        except ValueError as error:
            raise CheckpointError(self.config.path, f"describes a layer whose {error}") from error

    def _naming_in_use(self, names: list[str]) -> str:
        # Layers that predict further tokens have another root, and may have another naming.
        names = [name for name in names if name.startswith(f"{self.root}layers.")]
        for key in self.family.namings:
            naming = NAMINGS[key]
            stem = re.escape(f".{naming.block}.{naming.w1[0].removesuffix('weight')}").replace(r"\{e\}", r"\d+")
            if any(map(re.compile(stem).search, names)):
                return key
        return self.family.namings[0]


def runs(numbers: Sequence[int]) -> str:
    """Such as "0-3, 7", for rising numbers."""
    firsts = [number for number in numbers if number - 1 not in numbers]
    lasts = [number for number in numbers if number + 1 not in numbers]
    return ", ".join(
        f"{first}-{last}" if last > first else str(first) for first, last in zip(firsts, lasts, strict=True)
    )
