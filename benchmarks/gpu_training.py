"""route and fused_moe on the GPU, forward and backward, in bfloat16: gradients of x, the logits and both weights."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import paddle
import torch

from benchmarks import gpu_peers
from benchmarks.gpu_inputs import Batch, gated, layer_weights
from benchmarks.gpu_layer import LARGE, balanced_products_us, ours
from benchmarks.gpu_peers import Layer
from benchmarks.gpu_tools import checked, time_us, to_paddle, to_torch
from benchmarks.shapes import ERNIE_21B, MIXTRAL, QWEN3_30B, Shape

MIB = 2**20
GRADIENTS = ("x", "logits", "w1", "w2")
TOLERANCE = 1e-2
PEER_TOLERANCE = 2e-2  # they take the routing weights, and give their gradient, in bfloat16


def _expected_gradients(batch: Batch, w1: torch.Tensor, w2: torch.Tensor, y_grad: torch.Tensor) -> list[torch.Tensor]:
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
    return [x.grad, logits.grad, *weight_grads]


def _check(name: str, found: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], tolerance: float) -> float:
    return max(
        checked(f"{name}: {key}'s gradient", *pair, tolerance)
        for key, *pair in zip(GRADIENTS, found, expected, strict=True)
    )


def _peer_us(
    name: str, layer: Layer, leaves: list[torch.Tensor], top_k: int, y_grad: torch.Tensor, expected: Any
) -> float:
    def oriented(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [*tensors[:2], *(w.mT.contiguous() if layer is gpu_peers.liger else w for w in tensors[2:])]

    x, logits, w1, w2 = leaves = [leaf.detach().requires_grad_() for leaf in oriented(leaves)]

    def step() -> Sequence[torch.Tensor]:
        return torch.autograd.grad(layer(Batch(x, logits, top_k), w1, w2), leaves, y_grad)

    _check(name, oriented(step()), expected, PEER_TOLERANCE)
    return time_us(step)


def _memory(forward: Callable[[], paddle.Tensor], backward: Callable[[paddle.Tensor], object]) -> dict[str, int]:
    """Beyond the inputs: what is kept between the passes besides the result, and the most held at once."""
    cuda = paddle.device.cuda
    # Paddle 2 cannot reset its peak, so fill up to it.
    ballast = paddle.empty([cuda.max_memory_allocated() - cuda.memory_allocated() + 1], "uint8")
    before = cuda.memory_allocated()
    y = forward()
    kept = cuda.memory_allocated() - before - y.size * y.element_size()
    backward(y)
    del ballast
    return {"kept_mib": round(kept / MIB), "peak_mib": round((cuda.max_memory_allocated() - before) / MIB)}


def measure(shape: Shape, tokens: int, skewed: bool = False, with_peers: bool = True) -> dict[str, Any]:
    w1, w2 = (w.stored for w in layer_weights(shape, "bf16"))
    batch = Batch.random(shape, tokens, skewed)
    y_grad, tensors = torch.randn_like(batch.x), [batch.x, batch.logits, w1, w2]
    x, logits, *weights = leaves = [to_paddle(tensor) for tensor in tensors]
    for leaf in leaves:
        leaf.stop_gradient = False
    upstream = to_paddle(y_grad)

    def forward() -> paddle.Tensor:
        return ours(x, logits, shape.top_k, *weights)

    def backward(y: paddle.Tensor) -> list[paddle.Tensor]:
        return list(paddle.grad(y, leaves, upstream))

    case = f"{shape.name}, bf16, {tokens}, with backward{', skewed' * skewed}"
    expected = _expected_gradients(batch, w1, w2, y_grad)
    error = _check(case, [to_torch(grad) for grad in backward(forward())], expected, TOLERANCE)
    us, memory = time_us(lambda: backward(forward())), _memory(forward, backward)
    layers = (
        gpu_peers.plain_layers() | {"compiled": torch.compile(gpu_peers.grouped_mm, dynamic=False)}
        if with_peers
        else {}
    )
    return {
        "case": case,
        "device": "gpu",
        "us": us,
        "limit_us": balanced_products_us(shape, tokens, backward=True),
        "peers": {
            name: _peer_us(name, layer, tensors, shape.top_k, y_grad, expected) for name, layer in layers.items()
        },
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
