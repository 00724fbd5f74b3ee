"""nn.MoE with its own router beside SonicMoE, in bfloat16: forward, and with the gradients of x and all weights."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import paddle
import torch

from benchmarks import gpu_peers
from benchmarks.gpu_inputs import Batch, expected_result, layer_weights, make_layer
from benchmarks.gpu_layer import LARGE, balanced_products_us
from benchmarks.gpu_tools import (
    DEVICE,
    checked,
    checked_gradients,
    release_memory,
    time_us,
    to_leaf,
    to_paddle,
    to_torch,
)
from benchmarks.gpu_training import Gradients, expected_gradients
from benchmarks.shapes import ERNIE_21B, QWEN3_30B, Shape

CASES = [
    (ERNIE_21B, LARGE),
    (QWEN3_30B, LARGE),
    (Shape("128 of 1536 x 256", 1536, 256, 128, 8), 24576),
    (Shape("512 of 2048 x 512", 2048, 512, 512, 10), 16384),
    (Shape("128 of 4096 x 512", 4096, 512, 128, 8), 32768),
    (Shape("64 of 4096 x 2048", 4096, 2048, 64, 4), 32768),
]


def _untied_batch(shape: Shape, tokens: int) -> tuple[Batch, torch.Tensor]:
    """And its router. SonicMoE rounds logits to bfloat16, where random ones would tie and send tokens elsewhere.

    So the router copies a token's first E channels, which are quantiles of a normal distribution in a random order.
    """
    batch = Batch.random(shape, tokens)
    quantiles = torch.special.ndtri((torch.arange(shape.experts, device=DEVICE) + 0.5) / shape.experts)
    batch.x[:, : shape.experts] = quantiles[batch.logits.argsort()]
    router = torch.eye(shape.hidden, shape.experts, device=DEVICE, dtype=torch.bfloat16)
    return Batch(batch.x, batch.x[:, : shape.experts].float(), shape.top_k), router


@torch.no_grad()
def _sonic_forward_us(tensors: Sequence[torch.Tensor], top_k: int, expected: torch.Tensor) -> float:
    call = partial(gpu_peers.sonic, *gpu_peers.sonic_layout(*tensors), top_k)
    checked("SonicMoE", call(), expected)
    return time_us(call)


def _sonic_step_us(tensors: Sequence[torch.Tensor], top_k: int, y_grad: torch.Tensor, expected: Gradients) -> float:
    leaves = [tensor.detach().requires_grad_() for tensor in gpu_peers.sonic_layout(*tensors)]

    def step() -> Sequence[torch.Tensor]:
        return torch.autograd.grad(gpu_peers.sonic(*leaves, top_k), leaves, y_grad)

    laid_out = dict(zip(expected, gpu_peers.sonic_layout(*expected.values()), strict=True))
    checked_gradients("SonicMoE", step(), laid_out, gpu_peers.TOLERANCE)
    return time_us(step)


def measure(shape: Shape, tokens: int) -> Iterator[dict[str, Any]]:
    weights, (batch, router) = layer_weights(shape, "bf16"), _untied_batch(shape, tokens)
    tensors, y_grad = [batch.x, router, *(w.stored for w in weights)], torch.randn_like(batch.x)
    layer, x = make_layer(shape, weights, {"router.weight": router}), to_leaf(batch.x)
    case, upstream = f"{shape.name}, bf16, {tokens}, with router", to_paddle(y_grad)

    def row(name: str, us: float, error: float, backward: bool, peer: Any) -> dict[str, Any]:
        peers = gpu_peers.timed({"SonicMoE": peer} if gpu_peers.installed("sonicmoe") else {})
        limit_us = balanced_products_us(shape, tokens, backward)
        return {"case": name, "device": "gpu", "us": us, "limit_us": limit_us, **peers, "error": error}

    def step() -> list[paddle.Tensor]:
        return list(paddle.grad(layer(x), [x, layer.router.weight, layer.w1, layer.w2], upstream))

    y = expected_result(batch, *weights)
    with paddle.no_grad():
        error, us = checked(case, to_torch(layer(x)), y), time_us(partial(layer, x))
    yield row(case, us, error, False, partial(_sonic_forward_us, tensors, shape.top_k, y))

    x_grad, logits_grad, w1_grad, w2_grad = expected_gradients(batch, *tensors[2:], y_grad).values()
    expected = {"x": x_grad + logits_grad @ router.float().T, "router": batch.x.float().T @ logits_grad}
    expected |= {"w1": w1_grad, "w2": w2_grad}
    error, us = checked_gradients(case, [to_torch(grad) for grad in step()], expected), time_us(step)
    yield row(f"{case} and backward", us, error, True, partial(_sonic_step_us, tensors, shape.top_k, y_grad, expected))


def run() -> Iterator[dict[str, Any]]:
    torch.manual_seed(0)
    for case in CASES:
        release_memory()
        yield from measure(*case)
