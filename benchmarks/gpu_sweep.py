"""route and fused_moe on the GPU from 1 to 16,384 tokens, forward, in bfloat16 and float16, beside PyTorch.

Every point is a CUDA graph. PyTorch has a grouped product only for bfloat16, so that is float16's peer too.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from benchmarks import gpu_peers, shapes
from benchmarks.gpu_inputs import Batch, expected_result, layer_weights
from benchmarks.gpu_layer import GRAPH_CALLS, ours
from benchmarks.gpu_peers import Layer
from benchmarks.gpu_tools import checked, paddle_graph_us, release_memory, to_paddle, to_torch, torch_graph_us
from benchmarks.shapes import Shape

SHAPES = [shape for shape in vars(shapes).values() if isinstance(shape, Shape)]
TOKENS = sorted({*(2**power for power in range(15)), *(3 * 2**power for power in range(13))})
GRAPH_BYTES, GRAPH_FLOPS = 4e9, 4e11  # about a millisecond of either


def batches_and_copies(shape: Shape, tokens: int) -> tuple[list[Batch], int]:
    """The calls of one graph, and how many copies of the weights they need to find none in L2."""
    busy_experts = shape.experts * (1 - (1 - shape.top_k / shape.experts) ** tokens)
    touched, flops = 2 * busy_experts * shape.expert_weights, 2 * tokens * shape.top_k * shape.expert_weights
    calls = min(GRAPH_CALLS, math.ceil(min(GRAPH_BYTES / touched, GRAPH_FLOPS / flops)))
    copies = math.ceil(3 * torch.cuda.get_device_properties().L2_cache_size / touched)
    return [Batch.random(shape, tokens) for _ in range(calls)], min(copies, calls)


def _sweep(shape: Shape, peers: dict[str, Layer]) -> Iterator[dict[str, Any]]:
    first = [w.stored for w in layer_weights(shape, "bf16")]
    release_memory()
    plain = [first, *([w.clone() for w in first] for _ in range(batches_and_copies(shape, 1)[1] - 1))]
    points = []
    for tokens in TOKENS:
        batches, copies = batches_and_copies(shape, tokens)
        expected, peer_us = gpu_peers.grouped_mm(batches[0], *first), {}
        for name, layer in peers.items():
            calls = [partial(layer, batch, *plain[number % copies]) for number, batch in enumerate(batches)]
            checked(name, calls[0](), expected)
            peer_us[name] = torch_graph_us(calls, brief=True)
        points.append((batches, copies, expected, peer_us))
    for name, dtype in ("bf16", torch.bfloat16), ("fp16", torch.float16):
        release_memory()
        weights = [[to_paddle(w.to(dtype)) for w in pair] for pair in plain]
        release_memory()
        for batches, copies, expected, peer_us in points:
            calls = [
                partial(
                    ours, to_paddle(batch.x.to(dtype)), to_paddle(batch.logits), shape.top_k, *weights[number % copies]
                )
                for number, batch in enumerate(batches)
            ]
            case = f"{shape.name}, {name}, {len(expected)}"
            error, us = checked(case, to_torch(calls[0]()), expected), paddle_graph_us(calls, brief=True)
            yield {"case": case, "device": "gpu", "us": us, "peers": peer_us, "error": error}
        del weights, calls


def _sweep_quantized(shape: Shape, format: str) -> Iterator[dict[str, Any]]:
    """No peer has these formats; this shows the changes of kernel."""
    w1, w2 = layer_weights(shape, format)
    weights = [(w1.copy_for_paddle(), w2.copy_for_paddle()) for _ in range(GRAPH_CALLS)]
    for tokens in TOKENS:
        batches, _ = batches_and_copies(shape, tokens)
        calls = [
            partial(ours, to_paddle(batch.x), to_paddle(batch.logits), shape.top_k, *pair)
            for batch, pair in zip(batches, weights, strict=False)
        ]
        case = f"{shape.name}, {format}, {tokens}"
        error = checked(case, to_torch(calls[0]()), expected_result(batches[0], w1, w2))
        yield {"case": case, "device": "gpu", "us": paddle_graph_us(calls, brief=True), "error": error}


def compiled_peer() -> Layer:
    """One compilation for each shape, whatever the number of tokens, and one more for a single token."""
    compiled = gpu_peers.compiled_grouped_mm()

    def layer(batch: Batch, w1: torch.Tensor, w2: torch.Tensor) -> torch.Tensor:
        for tensor in batch.x, batch.logits:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(batch, w1, w2)

    return layer


def run() -> Iterator[dict[str, Any]]:
    torch.manual_seed(0)
    for shape in SHAPES:
        yield from _sweep(shape, {"grouped_mm": gpu_peers.grouped_mm, "compiled": compiled_peer()})
    for format in "wint2", "w8a8":
        yield from _sweep_quantized(shapes.ERNIE_21B, format)
