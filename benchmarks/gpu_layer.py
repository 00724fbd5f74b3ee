"""route and fused_moe on the GPU, forward, in bfloat16.

Small batches are timed as a model runs them: one CUDA graph of many calls, each with its own routing, going round
enough copies of the weights that none is still in L2. Large batches are eager calls back to back.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import paddle
import torch

import paddle_moe_ops as pmo
from benchmarks import gpu_humming, gpu_peers, gpu_vllm
from benchmarks.gpu_inputs import Batch, Weight, expected_result, layer_weights
from benchmarks.gpu_tools import (
    DEVICE,
    checked,
    copies_beyond_l2,
    paddle_graph_us,
    read_us,
    time_us,
    to_paddle,
    to_torch,
    torch_calls_us,
)
from benchmarks.shapes import ERNIE_21B, ERNIE_300B, MIXTRAL, QWEN3_30B, Shape

LARGE = 8192
GRAPH_CALLS = 16
QUANTIZED = ("wint2", "wint2 float", "wint2.5", "wint2.75", "wint4", "wint4 grouped")
CASES = [
    *((ERNIE_21B, "bf16", tokens) for tokens in (1, 16, 128, LARGE)),
    *((QWEN3_30B, "bf16", tokens) for tokens in (1, 16, 128, LARGE)),
    (MIXTRAL, "bf16", LARGE),
    *((ERNIE_21B, format, tokens) for format in QUANTIZED for tokens in (1, 16, 128, LARGE)),
    *((ERNIE_21B, format, tokens) for format in ("wint8", "w8a8", "fp8") for tokens in (1, 16, 128, LARGE)),
    *((ERNIE_300B, format, tokens) for format in QUANTIZED for tokens in (1, 16, 128)),
]
# Each with functions that copy a weight into its layout, and that time its calls.
PLAIN_PEERS = {"grouped_mm": (gpu_peers.grouped_mm, torch.clone, torch_calls_us)}
PLAIN_PEERS |= {"vLLM": (gpu_vllm.layer, gpu_vllm.laid_out, gpu_vllm.tuned_us)} if gpu_peers.installed("vllm") else {}


def ours(x: paddle.Tensor, logits: paddle.Tensor, top_k: int, w1: Any, w2: Any, **options: Any) -> paddle.Tensor:
    return pmo.fused_moe(x, w1, w2, *pmo.route(logits, top_k), **options)


def balanced_products_us(shape: Shape, tokens: int, backward: bool = False) -> float:
    """cuBLAS on the same products, with the pairs shared evenly and nothing else to do."""
    rows, products = tokens * shape.top_k // shape.experts, []
    for depth, width in (shape.hidden, 2 * shape.intermediate), (shape.intermediate, shape.hidden):
        a, b, c = (
            torch.randn(shape.experts, *size, device=DEVICE, dtype=torch.bfloat16)
            for size in ((rows, depth), (depth, width), (rows, width))
        )
        products += [(a, b), (c, b.mT), (a.mT, c)] if backward else [(a, b)]
    return time_us(lambda: [torch.bmm(a, b) for a, b in products])


def touched_bytes(ids: Sequence[torch.Tensor], w1: Weight, w2: Weight) -> float:
    """Of the experts that a call chooses, on average."""
    return sum(len(each.unique()) for each in ids) / len(ids) * (w1.stored.nbytes + w2.stored.nbytes) / w1.shape[0]


def calls_us(calls: Sequence[Callable[[], object]]) -> float:
    """A large batch has one call."""
    return time_us(calls[0]) if len(calls) == 1 else paddle_graph_us(calls)


def _plain_peer_us(name: str, batches: list[Batch], w1: Weight, w2: Weight, copies: int) -> float:
    layer, laid_out, us = PLAIN_PEERS[name]
    weights = [[laid_out(w.stored) for w in (w1, w2)] for _ in range(copies)]
    calls = [partial(layer, batch, *weights[number % copies]) for number, batch in enumerate(batches)]
    checked(name, calls[0](), expected_result(batches[0], w1, w2))
    return us(calls)


def _peers(shape: Shape, format: str, batches: list[Batch], copies: int) -> dict[str, Callable[[], float]]:
    if format == "bf16":
        weights = layer_weights(shape, format)
        return {name: partial(_plain_peer_us, name, batches, *weights, copies) for name in PLAIN_PEERS}
    if (config := gpu_humming.BESIDE.get(format)) and len(batches) > 1 and gpu_peers.installed("humming"):
        return {f"Humming {config}": partial(gpu_humming.humming_us, shape, config, batches, copies)}
    return {}


def measure(shape: Shape, format: str, tokens: int, with_peers: bool = True) -> dict[str, Any]:
    w1, w2 = layer_weights(shape, format)
    large = tokens >= LARGE
    batches = [Batch.random(shape, tokens) for _ in range(1 if large else GRAPH_CALLS)]
    touched = touched_bytes([batch.route()[1] for batch in batches], w1, w2)
    limit_us = balanced_products_us(shape, tokens) if large else read_us(touched)  # while there is room
    copies = copies_beyond_l2(touched)
    weights = [(w1.copy_for_paddle(), w2.copy_for_paddle()) for _ in range(copies)]
    calls = [
        partial(ours, to_paddle(batch.x), to_paddle(batch.logits), shape.top_k, *weights[number % copies])
        for number, batch in enumerate(batches)
    ]
    case = f"{shape.name}, {format}, {tokens}"
    on_hopper = DEVICE == "cuda" and torch.cuda.get_device_capability() == (9, 0)
    if format == "fp8_block" and large and on_hopper:  # there it rounds rows as fp8 does
        w1, w2 = (replace(w, format="fp8") for w in (w1, w2))
    error, us = checked(case, to_torch(calls[0]()), expected_result(batches[0], w1, w2)), calls_us(calls)
    peers = gpu_peers.timed(_peers(shape, format, batches, copies) if with_peers else {})
    rates = {"tflops": 2e-6 * tokens * shape.top_k * shape.expert_weights / us, "gb_per_s": touched / us / 1e3}
    return {"case": case, "device": "gpu", "us": us, "limit_us": limit_us, **peers, "error": error, **rates}


def measure_count(shape: Shape, format: str, rows: int, tokens: int) -> dict[str, Any]:
    """A graph made for `rows` tokens, of which num_tokens says that only `tokens` count."""
    weights, count = layer_weights(shape, format), to_paddle(torch.tensor([tokens], dtype=torch.int32, device=DEVICE))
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
