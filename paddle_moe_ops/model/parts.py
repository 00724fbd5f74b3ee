"""The decoder's small layers. They take and give float32, whatever the dtype of their matrices.

Matrices are buffers, in the checkpoint's [out, in] layout, and get no gradient. Vectors are float32 parameters.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle.nn import functional

from paddle_moe_ops._paddle import host
from paddle_moe_ops.ops.decoding import rms_norm
from paddle_moe_ops.ops.linear import linear

Activation = Callable[[paddle.Tensor], paddle.Tensor]
ACTIVATIONS: dict[str, Activation] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate=True),
    "relu": functional.relu,
}


def parameter(layer: paddle.nn.Layer, values: paddle.Tensor | None) -> Any:
    """A parameter of the layer with these values. None stays None."""
    if values is None:
        return None
    made = layer.create_parameter(values.shape, dtype="float32", is_bias=True)
    made.set_value(values)
    return made


def frozen(layer: Any) -> Any:
    for each in layer.parameters():
        each.stop_gradient = True
    return layer


def probabilities(logits: paddle.Tensor) -> np.ndarray:
    """[T, vocabulary], for logits [1, T, vocabulary]."""
    values = host.as_array(logits)[0]
    shares = values - values.max(1, keepdims=True)
    np.exp(shares, out=shares)
    shares /= shares.sum(1, keepdims=True)
    if not np.isfinite(shares[:, 0]).all():
        raise FloatingPointError("the logits hold NaN or infinity: a weight is damaged, or float16 has overflowed")
    return shares


class Dense(paddle.nn.Layer):
    """Several linear layers as one. `parts` has their names and outputs, and `order` rearranges all those outputs."""

    def __init__(
        self,
        weight: paddle.Tensor,
        inputs: int,
        parts: Mapping[str, int],
        bias: paddle.Tensor | None = None,
        order: np.ndarray | None = None,
    ) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.inputs, self.parts, self.order, self.bias = inputs, dict(parts), order, parameter(self, bias)
        self.lora: Any = None  # a DenseAdapters

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        y = linear(x, self.weight)
        y = y if self.bias is None else y + self.bias
        return y if self.lora is None else self.lora(x, y)


class RMSNorm(paddle.nn.Layer):
    """Over the last axis."""

    def __init__(self, weight: paddle.Tensor, epsilon: float) -> None:
        super().__init__()
        self.weight, self.epsilon = parameter(self, weight), epsilon

    def forward(self, x: paddle.Tensor, dtype: str = "float32") -> paddle.Tensor:
        return rms_norm(x, self.weight, self.epsilon, dtype)


class DenseMLP(paddle.nn.Layer):
    """Stands where a layer has no experts."""

    def __init__(self, gate_up: Dense, down: Dense, activation: Activation) -> None:
        super().__init__()
        self.gate_up, self.down, self.activation = gate_up, down, activation

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        gate, up = self.gate_up(x).split(2, -1)
        return self.down(self.activation(gate) * up)


class Embedding(paddle.nn.Layer):
    """Ids [B, T] to hidden states [B, T, H]."""

    def __init__(self, weight: paddle.Tensor, multiplier: float) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.multiplier = multiplier

    def forward(self, ids: paddle.Tensor) -> paddle.Tensor:
        return functional.embedding(ids, self.weight).astype("float32") * self.multiplier


class Head(paddle.nn.Layer):
    """The last layer's hidden states to logits."""

    def __init__(self, norm: RMSNorm, output: Dense, scaling: float) -> None:
        super().__init__()
        self.norm, self.output, self.scaling = norm, output, scaling

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return self.output(self.norm(x) * (1 / self.scaling))
