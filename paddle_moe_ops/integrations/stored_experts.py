"""The experts of a checkpoint, for the blocks of a PaddleFormers model. Needs the `models` extra."""

import re
import warnings
from collections.abc import Callable
from functools import partial

from paddle_moe_ops._paddle.dtypes import dtype_name
from paddle_moe_ops.checkpoint.reader import Checkpoint
from paddle_moe_ops.checkpoint.stored_layer import StoredLayer
from paddle_moe_ops.integrations.paddleformers_experts import Form
from paddle_moe_ops.integrations.recognition import require
from paddle_moe_ops.nn.axes import AXES
from paddle_moe_ops.nn.matrices import Weight
from paddle_moe_ops.ops.activations import Activation


class StoredExperts:
    def __init__(self, checkpoint: Checkpoint, k_order: str | None) -> None:
        self._checkpoint, self._k_order = checkpoint, k_order
        self.folder = checkpoint.source.folder

    def quantizes_more(self) -> bool:
        """Whether layers other than the routed experts may be quantised too."""
        checkpoint = self._checkpoint
        shared = (StoredLayer(checkpoint, number, True).shared for number in checkpoint.moe_layers)
        packed = (part.quantized for pair in shared if pair for part in pair.projections.values())
        return bool(checkpoint.quantization.source) or any(packed)

    def reader(self, name: str, form: Form) -> Callable[[], dict[str, Weight]]:
        """Check that they fit the block of this name. The result reads them, for `adopt_experts`."""
        numbers = re.findall(r"(?:^|\.)layers\.(\d+)\.", name)
        require(numbers, "its name has no layer's number to look up in the checkpoint; pass the whole model")
        stored, settings = StoredLayer(self._checkpoint, int(numbers[-1]), True), self._checkpoint.settings
        for weight, shape in self._checkpoint.expert_shapes.items():
            self._require_same(f"a {weight} of shape", form.shapes[weight], list(shape))
            self._checkpoint.k_order(stored.projections[weight].encoding, self._k_order)
        activations = (_in_full(each) for each in (form.activation, settings.get("activation", "silu")))
        self._require_same("the activation", *activations)
        biases = ["w1_bias", "w2_bias"] if settings.get("expert_bias") else []
        self._require_same("the biases", sorted(form.shapes.keys() - {"w1", "w2"}), biases)
        merged = any(layer.merged for layer in form.adapters.values())
        require(not merged, "its adapters are merged into weights that would be replaced; call unmerge first")
        return partial(self._read, stored, dtype_name(form.originals["w2"][0]))

    def _require_same(self, what: str, own: object, stored: object) -> None:
        require(own == stored, f"its experts have {what} {own}, but those of {self.folder} have {stored}")

    def _read(self, stored: StoredLayer, dtype: str) -> dict[str, Weight]:
        for reason in set(stored.routed.obstacles.values()):
            warnings.warn(
                f"{self.folder}: some quantised experts are expanded to {dtype}, since {reason}", stacklevel=1
            )
        weights = {name: stored.read_experts(name, dtype, self._k_order) for name in stored.projections}
        return weights | {name: tensor for name, tensor in stored.read_rest(dtype).items() if name in AXES}


def _in_full(activation: str | Activation) -> Activation:
    return activation if isinstance(activation, Activation) else Activation(activation)
