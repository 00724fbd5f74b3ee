"""LoRA on a whole model. The routed experts hold their own adapters; these serve the other matrices."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops._paddle.dtypes import widened
from paddle_moe_ops._paddle.layer import ExactBufferLayer
from paddle_moe_ops._paddle.tracing import full_like
from paddle_moe_ops.model.parts import Dense, frozen, parameter
from paddle_moe_ops.nn import MoE
from paddle_moe_ops.nn.lora import Adapters, lora_scale
from paddle_moe_ops.ops.arguments import flag


class LowRank(ExactBufferLayer):
    """x to scale * x @ a @ b, in float32."""

    def __init__(self, a: np.ndarray, b: np.ndarray, scale: float) -> None:
        super().__init__("float32", exact_parameters=True)
        self.a, self.b = (parameter(self, as_float32(factor)) for factor in (a, b))
        self.scale = scale

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return paddle.matmul(paddle.matmul(widened(x), self.a) * self.scale, self.b)


class DenseAdapters(paddle.nn.Layer):
    """A `Dense`'s: one for each of its parts that `updates` names."""

    def __init__(self, dense: Dense, updates: Mapping[str, LowRank]) -> None:
        super().__init__()
        self.widths, self.names, self.updates = dense.parts, list(updates), paddle.nn.LayerList(updates.values())
        self.register_buffer("order", None if dense.order is None else paddle.to_tensor(dense.order), False)

    def by_name(self) -> dict[str, LowRank]:
        return dict(zip(self.names, self.updates, strict=True))

    def forward(self, x: paddle.Tensor, y: paddle.Tensor) -> paddle.Tensor:
        """y, which is the layer's own result, with the updates."""
        updates = self.by_name()
        parts = [
            updates[name](x) if name in updates else full_like(y[..., :width], 0, paddle.float32)
            for name, width in self.widths.items()
        ]
        change = paddle.concat(parts, -1)
        return y + (change if self.order is None else change.index_select(self.order, change.ndim - 1))


def add_lora(model: Any, rank: int, alpha: float | None, rslora: bool, attention: bool) -> None:
    scale, attention = lora_scale(rank, alpha, rslora), flag("attention", attention)
    if any(_adapters(model)):
        raise ValueError("the model already has adapters; train those, or load it again")
    for layer in model.layers:
        if isinstance(layer.mlp, MoE):
            layer.mlp.add_lora(rank, alpha, rslora=rslora)
        for dense in dense_layers(layer.attention) if attention else ():
            fresh = {name: _unchanging(dense.inputs, rank, width, scale) for name, width in dense.parts.items()}
            dense.lora = DenseAdapters(dense, fresh)
    train_only_adapters(model)


def train_only_adapters(model: paddle.nn.Layer) -> None:
    for adapter in _adapters(frozen(model)):
        for factor in adapter.parameters():
            factor.stop_gradient = False


def dense_layers(layer: paddle.nn.Layer) -> list[Dense]:
    return [each for each in layer.sublayers() if isinstance(each, Dense)]


def adapt_router(router: paddle.nn.Layer, update: LowRank) -> None:
    router.lora = update
    router.register_forward_post_hook(_add_update)  # a hook also keeps the block from running as one op


def adapt_shared(shared: paddle.nn.Layer, products: Adapters | None, gate: LowRank | None) -> None:
    shared.lora, shared.gate_lora = products, gate
    shared.register_forward_pre_hook(_pass_adapters)


def as_float32(values: np.ndarray) -> paddle.Tensor:
    return host.as_tensor(values.astype(np.float32), paddle.get_device())


def _add_update(router: Any, inputs: tuple[paddle.Tensor], logits: paddle.Tensor) -> paddle.Tensor:
    return logits + router.lora(inputs[0])


def _pass_adapters(shared: Any, inputs: tuple[paddle.Tensor, ...]) -> tuple[Any, ...]:
    update = shared.gate_lora
    gate = None if update is None else widened(shared.gate) + paddle.matmul(update.a, update.b) * update.scale
    return *inputs, None if shared.lora is None else shared.lora.factors(), gate


def _adapters(model: paddle.nn.Layer) -> Iterator[paddle.nn.Layer]:
    return (layer for layer in model.sublayers() if isinstance(layer, Adapters | LowRank))


def _unchanging(inputs: int, rank: int, outputs: int, scale: float) -> LowRank:
    a = paddle.uniform([inputs, int(rank)], "float32", -(inputs**-0.5), inputs**-0.5)
    return LowRank(host.as_array(a), np.zeros((rank, outputs), np.float32), scale)
