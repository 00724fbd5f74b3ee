"""route and fused_moe on the GPU, forward, in bfloat16.

Small batches are timed as a model runs them: one CUDA graph of many calls, each with its own routing, going round
enough copies of the weights that none is still in L2. Large batches are eager calls back to back.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import paddle
import torch

import paddle_moe_ops as pmo
from benchmarks import gpu_peers
from benchmarks.gpu_inputs import Batch, Weight, expected_result, layer_weights
from benchmarks.gpu_tools import (
    checked,
    paddle_graph_us,
    read_us,
    time_us,
    to_paddle,
    to_torch,
    torch_graph_us,
)
from benchmarks.shapes import ERNIE_21B, ERNIE_300B, MIXTRAL, QWEN3_30B, Shape

LARGE = 8192
GRAPH_CALLS = 16
QUANTIZED = ("wint2", "wint2 float", "wint2.5", "wint2.75", "wint4", "wint4 grouped")
CASES = [
    *((ERNIE_21B, "bf16", tokens) for tokens in (1, 16, 128, LARGE)),
    *((QWEN3_30B, "bf16", tokens) for tokens in (1, LARGE)),
    (MIXTRAL, "bf16", LARGE),
    *((ERNIE_21B, format, tokens) for format in QUANTIZED for tokens in (1, 16, 128, LARGE)),
    *((ERNIE_21B, format, tokens) for format in ("wint8", "w8a8", "fp8") for tokens in (1, 16, 128, LARGE)),
    *((ERNIE_300B, format, tokens) for format in QUANTIZED for tokens in (1, 16, 128)),
]


def ours(x: paddle.Tensor, logits: paddle.Tensor, top_k: int, w1: Any, w2: Any, **options: Any) -> paddle.Tensor:
    return pmo.fused_moe(x, w1, w2, *pmo.route(logits, top_k), **options)


def balanced_products_us(shape: Shape, tokens: int, backward: bool = False) -> float:
    """cuBLAS on the same products, with the pairs shared evenly and nothing else to do."""
    rows, products = tokens * shape.top_k // shape.experts, []
    for depth, width in (shape.hidden, 2 * shape.intermediate), (shape.intermediate, shape.hidden):
        a, b, c = (
            torch.randn(shape.experts, *size, device="cuda", dtype=torch.bfloat16)
            for size in ((rows, depth), (depth, width), (rows, width))
        )
        products += [(a, b), (c, b.mT), (a.mT, c)] if backward else [(a, b)]
    return time_us(lambda: [torch.bmm(a, b) for a, b in products])


def _plain_peers(batches: list[Batch], w1: Weight, w2: Weight, copies: int, expected: torch.Tensor) -> dict[str, float]:
    peers = {}
    for name, layer in gpu_peers.plain_layers().items():
        weights = [
            [w.stored.mT.contiguous() if name == "Liger" else w.stored.clone() for w in (w1, w2)] for _ in range(copies)
        ]
        calls = [partial(layer, batch, *weights[number % copies]) for number, batch in enumerate(batches)]
        checked(name, calls[0](), expected)
        if name == "Liger" or len(calls) == 1:
            peers[name] = time_us(lambda calls=calls: [call() for call in calls]) / len(calls)  # type: ignore[misc]
        else:
            peers[name] = torch_graph_us(calls)
    return peers


def measure(shape: Shape, format: str, tokens: int, with_peers: bool = True) -> dict[str, Any]:
    w1, w2 = layer_weights(shape, format)
    large = tokens >= LARGE
    batches = [Batch.random(shape, tokens) for _ in range(1 if large else GRAPH_CALLS)]
    busy_experts = sum(len(batch.route()[1].unique()) for batch in batches) / len(batches)
    touched = busy_experts * (w1.stored.nbytes + w2.stored.nbytes) / shape.experts
    copies = 2 ** max(0, math.ceil(math.log2(3 * torch.cuda.get_device_properties().L2_cache_size / touched)))
    weights = [(w1.copy_for_paddle(), w2.copy_for_paddle()) for _ in range(copies)]
    calls = [
        partial(ours, to_paddle(batch.x), to_paddle(batch.logits), shape.top_k, *weights[number % copies])
        for number, batch in enumerate(batches)
    ]
    case, expected = f"{shape.name}, {format}, {tokens}", expected_result(batches[0], w1, w2)
    error = checked(case, to_torch(calls[0]()), expected)
    us = time_us(calls[0]) if large else paddle_graph_us(calls)
    limit_us = balanced_products_us(shape, tokens) if large else read_us(touched)
    peers = {}
    if with_peers and format == "bf16":
        peers = _plain_peers(batches, w1, w2, copies, expected)
    elif with_peers and format in gpu_peers.HUMMING_FORMATS and not large and gpu_peers.installed("humming"):
        peers = {
            f"Humming int{gpu_peers.HUMMING_FORMATS[format][0]}": gpu_peers.humming_us(shape, format, batches, copies)
        }
    rates = {"tflops": 2e-6 * tokens * shape.top_k * shape.expert_weights / us, "gb_per_s": touched / us / 1e3}
    return {"case": case, "device": "gpu", "us": us, "limit_us": limit_us, "peers": peers, "error": error, **rates}


def measure_count(shape: Shape, format: str, rows: int, tokens: int) -> dict[str, Any]:
    """A graph made for `rows` tokens, of which num_tokens says that only `tokens` count."""
    weights, count = layer_weights(shape, format), to_paddle(torch.tensor([tokens], dtype=torch.int32, device="cuda"))
    batches, copies = [Batch.random(shape, rows) for _ in range(GRAPH_CALLS)], [w.copy_for_paddle() for w in weights]
    calls = [partial(ours, to_paddle(b.x), to_paddle(b.logits), b.top_k, *copies, num_tokens=count) for b in batches]
    case, expected = f"{shape.name}, {format}, {tokens} of {rows}", expected_result(batches[0], *weights)
    expected[tokens:] = 0
    error = checked(case, to_torch(calls[0]()), expected)
    return {"case": case, "device": "gpu", "us": paddle_graph_us(calls), "error": error}


def run() -> Iterator[dict[str, Any]]:
    torch.manual_seed(0)
    for case in CASES:
        yield measure(*case)
    for tokens in (1, 16):
        yield measure_count(ERNIE_21B, "bf16", 128, tokens)
