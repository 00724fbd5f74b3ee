"""route and fused_moe on the GPU, forward and backward, in bfloat16: gradients of x, the logits and both weights."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import paddle
import torch

from benchmarks import gpu_peers
from benchmarks.gpu_inputs import Batch, gated, layer_weights
from benchmarks.gpu_layer import LARGE, balanced_products_us, ours
from benchmarks.gpu_peers import Layer
from benchmarks.gpu_tools import checked_gradients, step_memory, time_us, to_leaf, to_paddle, to_torch
from benchmarks.shapes import ERNIE_21B, MIXTRAL, QWEN3_30B, Shape

Gradients = Mapping[str, torch.Tensor]


def expected_gradients(batch: Batch, w1: torch.Tensor, w2: torch.Tensor, y_grad: torch.Tensor) -> Gradients:
    """In float32, an expert at a time."""
    x, logits = batch.x.float().requires_grad_(), batch.logits.clone().requires_grad_()
    weights, ids = Batch(x, logits, batch.top_k).route()
    weight_grads = torch.empty_like(w1), torch.empty_like(w2)
    for expert in range(len(w1)):
        token, slot = (ids == expert).nonzero(as_tuple=True)
        first, second = w1[expert].float().requires_grad_(), w2[expert].float().requires_grad_()
        rows = gated(x[token] @ first) @ second * weights[token, slot, None]
        rows.backward(y_grad[token].float(), retain_graph=True)
        weight_grads[0][expert], weight_grads[1][expert] = first.grad, second.grad
    return {"x": x.grad, "logits": logits.grad, "w1": weight_grads[0], "w2": weight_grads[1]}


def peer_step_us(
    layer: Layer, batch: Batch, weights: Mapping[str, torch.Tensor], y_grad: torch.Tensor, expected: Gradients
) -> float:
    """Forward and backward, for the gradients that `expected` names."""
    tensors = {"x": batch.x, "logits": batch.logits, **weights}
    tensors = {name: tensor.detach().requires_grad_(name in expected) for name, tensor in tensors.items()}
    x, logits, *others = tensors.values()

    def step() -> Sequence[torch.Tensor]:
        y = layer(Batch(x, logits, batch.top_k), *others)
        return torch.autograd.grad(y, [tensors[name] for name in expected], y_grad)

    checked_gradients("the peer", step(), expected, gpu_peers.TOLERANCE)
    return time_us(step)


def measure(shape: Shape, tokens: int, skewed: bool = False, with_peers: bool = True) -> dict[str, Any]:
    w1, w2 = (w.stored for w in layer_weights(shape, "bf16"))
    batch = Batch.random(shape, tokens, skewed)
    y_grad = torch.randn_like(batch.x)
    x, logits, *weights = leaves = [to_leaf(tensor) for tensor in (batch.x, batch.logits, w1, w2)]
    backward = partial(paddle.grad, inputs=leaves, grad_outputs=[to_paddle(y_grad)])

    def forward() -> list[paddle.Tensor]:
        return [ours(x, logits, shape.top_k, *weights)]

    case = f"{shape.name}, bf16, {tokens}, with backward{', skewed' * skewed}"
    expected = expected_gradients(batch, w1, w2, y_grad)
    error = checked_gradients(case, [to_torch(grad) for grad in backward(forward())], expected)
    us, memory = time_us(lambda: backward(forward())), step_memory(forward, backward)
    layers = {"grouped_mm": gpu_peers.grouped_mm, "compiled": gpu_peers.compiled_grouped_mm()} if with_peers else {}
    step = batch, {"w1": w1, "w2": w2}, y_grad, expected
    return {
        "case": case,
        "device": "gpu",
        "us": us,
        "limit_us": balanced_products_us(shape, tokens, backward=True),
        **gpu_peers.timed({name: partial(peer_step_us, layer, *step) for name, layer in layers.items()}),
        "error": error,
        "tflops": 6e-6 * tokens * shape.top_k * shape.expert_weights / us,
        **memory,
    }


def run() -> Iterator[dict[str, Any]]:
    torch.manual_seed(0)
    yield measure(ERNIE_21B, LARGE)
    yield measure(ERNIE_21B, LARGE, skewed=True, with_peers=False)
    yield measure(ERNIE_21B, 10 * LARGE, with_peers=False)
    yield measure(QWEN3_30B, LARGE)
    yield measure(MIXTRAL, LARGE)
