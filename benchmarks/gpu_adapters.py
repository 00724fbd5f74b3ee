"""LoRA over frozen experts on the GPU, with float32 adapters and bfloat16 tokens: a layer, and a whole model's."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import paddle
import torch

import paddle_moe_ops as pmo
from benchmarks import gpu_peers
from benchmarks.gpu_inputs import Batch, Weight, expected_result, layer_weights, make_layer, random_matrix
from benchmarks.gpu_layer import GRAPH_CALLS, LARGE, calls_us, ours, touched_bytes
from benchmarks.gpu_tools import (
    MIB,
    checked,
    checked_gradients,
    copies_beyond_l2,
    nbytes,
    paddle_graph_us,
    release_memory,
    step_memory,
    time_us,
    to_leaf,
    to_paddle,
    to_torch,
)
from benchmarks.gpu_training import Gradients, peer_step_us
from benchmarks.shapes import QWEN3_30B, Shape

RANK, QWEN3_LAYERS = 16, 48
Factors = dict[str, torch.Tensor]


def _random_factors(weights: Sequence[Weight], rank: int) -> Factors:
    """They add as much to a product as its weights do, so that the checks see a fault in either."""
    shapes = [
        shape for e, rows, columns in (w.shape for w in weights) for shape in ((e, rows, rank), (e, rank, columns))
    ]
    return {
        name: random_matrix(*shape, dtype=torch.float32) for name, shape in zip(pmo.LoRA._fields, shapes, strict=False)
    }


def _adapted_result(batch: Batch, weights: Sequence[Weight], factors: Factors) -> torch.Tensor:
    a1, b1, a2, b2 = factors.values()
    return expected_result(batch, weights[0].adapted(a1, b1), weights[1].adapted(a2, b2))


def _expected_gradients(batch: Batch, weights: Sequence[Weight], factors: Factors, y_grad: torch.Tensor) -> Gradients:
    tensors = {"x": batch.x.float(), "logits": batch.logits, **factors}
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}
    y = _adapted_result(
        Batch(leaves["x"], leaves["logits"], batch.top_k), weights, {key: leaves[key] for key in factors}
    )
    return dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), y_grad.float()), strict=True))


def measure_training(shape: Shape, format: str, tokens: int) -> dict[str, Any]:
    """From logits, with the gradients of x, the logits and the factors."""
    weights, batch = layer_weights(shape, format), Batch.random(shape, tokens)
    factors, y_grad = _random_factors(weights, RANK), torch.randn_like(batch.x)
    leaves = [to_leaf(tensor) for tensor in (batch.x, batch.logits, *factors.values())]
    frozen = partial(ours, *leaves[:2], shape.top_k, *(w.copy_for_paddle() for w in weights))
    backward = partial(paddle.grad, inputs=leaves, grad_outputs=[to_paddle(y_grad)])

    def forward() -> list[paddle.Tensor]:
        return [frozen(lora=pmo.LoRA(*leaves[2:]))]

    case = f"{shape.name}, {format}, {tokens}, rank {RANK}, with backward"
    expected = _expected_gradients(batch, weights, factors, y_grad)
    error = checked_gradients(case, [to_torch(grad) for grad in backward(forward())], expected)
    steps = (lambda: backward(forward())), (lambda: backward([frozen()], inputs=leaves[:2]))
    # Under 8192 tokens an eager step waits for the host, and a graph shows what the GPU takes.
    us, without_us = (time_us(step) if tokens >= LARGE else paddle_graph_us([step]) for step in steps)
    peers = {}
    if format == "bf16":
        tensors = {"w1": weights[0].stored, "w2": weights[1].stored, **factors}
        peers["compiled"] = partial(peer_step_us, gpu_peers.compiled_grouped_mm(), batch, tensors, y_grad, expected)
    row = {"case": case, "device": "gpu", "us": us, "without_us": without_us, "error": error}
    row["eager_us"] = time_us(steps[0]) if tokens < LARGE else None
    return row | step_memory(forward, backward) | gpu_peers.timed(peers)


@paddle.no_grad()
def measure_decoding(shape: Shape, format: str, tokens: int) -> dict[str, Any]:
    weights, batches = layer_weights(shape, format), [Batch.random(shape, tokens) for _ in range(GRAPH_CALLS)]
    factors, copies = _random_factors(weights, RANK), []
    for _ in range(copies_beyond_l2(touched_bytes([batch.route()[1] for batch in batches], *weights))):
        lora = pmo.LoRA(*(to_paddle(factor.clone()) for factor in factors.values()))
        copies.append(([w.copy_for_paddle() for w in weights], lora))
    without, calls = [], []
    for number, batch in enumerate(batches):
        pair, lora = copies[number % len(copies)]
        without.append(partial(ours, to_paddle(batch.x), to_paddle(batch.logits), shape.top_k, *pair))
        calls.append(partial(without[-1], lora=lora))
    case = f"{shape.name}, {format}, {tokens}, rank {RANK}"
    error, us = checked(case, to_torch(calls[0]()), _adapted_result(batches[0], weights, factors)), calls_us(calls)
    return {"case": case, "device": "gpu", "us": us, "times without": us / calls_us(without), "error": error}


def measure_model(shape: Shape, format: str, tokens: int, rank: int, layers: int) -> dict[str, Any]:
    """Every block forward, then every block backward, with frozen routers and no recomputation.

    Each block has tokens of its own: with no norms between them, states would fade to zero and all take one route.
    """
    weights, router = layer_weights(shape, format), random_matrix(shape.hidden, shape.experts)
    factors, states = _random_factors(weights, rank), [Batch.random(shape, tokens).x for _ in range(layers)]
    blocks, inputs = [make_layer(shape, weights, {"router.weight": router}) for _ in states], [*map(to_leaf, states)]
    for block in blocks:
        block.router.weight.stop_gradient = True
        block.set_lora(pmo.LoRA(*map(to_paddle, factors.values())))
    adapters, y_grad = [factor for block in blocks for factor in block.lora.factors()[:4]], torch.randn_like(states[0])
    backward = partial(paddle.grad, inputs=[*inputs, *adapters], grad_outputs=[to_paddle(y_grad) for _ in blocks])

    def forward() -> list[paddle.Tensor]:
        return [block(x) for block, x in zip(blocks, inputs, strict=True)]

    case = f"{shape.name}, {format}, {tokens}, rank {rank}, {layers} layers"
    last = Batch(states[-1], states[-1].float() @ router.float(), shape.top_k)
    expected = {
        key: grad for key, grad in _expected_gradients(last, weights, factors, y_grad).items() if key in factors
    }
    error = checked_gradients(case, [to_torch(grad) for grad in backward(forward())[-4:]], expected)
    us, memory = time_us(lambda: backward(forward())), step_memory(forward, backward)
    held = sum(map(nbytes, [*inputs, *(tensor for block in blocks for tensor in block.state_dict().values())]))
    sizes = {
        "adapters_mib": round(sum(map(nbytes, adapters)) / MIB),
        "total_mib": round(held / MIB) + memory["peak_mib"],
    }
    return {"case": case, "device": "gpu", "us": us, "error": error, **memory, **sizes}


def run() -> Iterator[dict[str, Any]]:
    torch.manual_seed(0)
    frozen_bf16 = {}
    for format in "bf16", "wint4", "wint2":
        for tokens in 1024, LARGE:
            row = measure_training(QWEN3_30B, format, tokens)
            yield row | {"times frozen bf16": row["us"] / frozen_bf16.setdefault(tokens, row["without_us"])}
        for tokens in 1, 16, 128:
            yield measure_decoding(QWEN3_30B, format, tokens)
    for rank in 4, RANK:
        release_memory()
        yield measure_model(QWEN3_30B, "wint4 grouped", 2048, rank, QWEN3_LAYERS)
