"""A whole nn.MoE on the GPU, forward, from hidden states: router, routed experts and a bfloat16 shared expert.

It is timed in gpu_layer's way.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import paddle
import torch

from benchmarks import gpu_peers, gpu_vllm
from benchmarks.gpu_inputs import Batch, Weight, expected_sum, layer_weights, make_layer, random_matrix, random_weights
from benchmarks.gpu_layer import GRAPH_CALLS, LARGE, balanced_products_us, calls_us, touched_bytes
from benchmarks.gpu_tools import DEVICE, checked, copies_beyond_l2, read_us, release_memory, to_paddle, to_torch
from benchmarks.shapes import DEEPSEEK_V3, ERNIE_21B, Shape
from paddle_moe_ops import reference


class Block(NamedTuple):
    shape: Shape
    shared_width: int
    routing: dict[str, Any]  # the options of `route`
    options: dict[str, Any]  # the layer's others


GROUPED = {"scoring": "sigmoid", "num_groups": 8, "top_groups": 4, "scale": 2.5}
ERNIE = Block(ERNIE_21B, 3072, {}, {"selection_bias": True, "router_dtype": "float32"})
DEEPSEEK = Block(DEEPSEEK_V3, 2048, GROUPED, {"selection_bias": True})
QWEN3_NEXT = Block(Shape("Qwen3-Next", 2048, 512, 512, 10), 512, {}, {"shared_gate": True})


def _other_tensors(block: Block, shared: tuple[Weight, Weight]) -> dict[str, torch.Tensor]:
    """All but the routed experts, by their keys in the state_dict."""
    shape, router_dtype = block.shape, getattr(torch, block.options.get("router_dtype", "bfloat16"))
    tensors = {"shared.w1": shared[0].stored[0], "shared.w2": shared[1].stored[0]}
    tensors["router.weight"] = random_matrix(shape.hidden, shape.experts, dtype=router_dtype)
    if block.options.get("selection_bias"):
        tensors["selection_bias"] = 1e-3 * torch.randn(shape.experts, device=DEVICE)
    if block.options.get("shared_gate"):
        tensors["shared.gate"] = random_matrix(shape.hidden, 1)
    return tensors


def _routing(block: Block, x: torch.Tensor, tensors: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    logits = (x.double() @ tensors["router.weight"].double()).cpu().numpy()
    bias = tensors["selection_bias"].cpu().numpy() if "selection_bias" in tensors else None
    weights, ids = reference.route(logits, block.shape.top_k, bias=bias, **block.routing)
    return torch.tensor(weights, device=DEVICE).float(), torch.tensor(ids, device=DEVICE)


def _shared_result(x: torch.Tensor, gate: torch.Tensor | None, shared: tuple[Weight, Weight]) -> torch.Tensor:
    ids = torch.zeros(len(x), 1, device=DEVICE, dtype=torch.int32)
    return expected_sum(x, ids + 1.0 if gate is None else (x.float() @ gate.float()).sigmoid(), ids, *shared)


def _vllm_us(
    block: Block, state: dict[str, torch.Tensor], inputs: list[torch.Tensor], copies: int, expected: torch.Tensor
) -> float:
    release_memory()
    states = [{key: gpu_vllm.laid_out(t) if t.ndim > 1 else t for key, t in state.items()} for _ in range(copies)]
    calls = [
        partial(gpu_vllm.block, x, states[number % copies], block.shape.top_k, block.routing)
        for number, x in enumerate(inputs)
    ]
    checked("vLLM", calls[0](), expected)
    return gpu_vllm.tuned_us(calls)


@paddle.no_grad()
def measure(block: Block, format: str, tokens: int) -> dict[str, Any]:
    shape, shared_shape = block.shape, Shape("shared", block.shape.hidden, block.shared_width, 1, 1)
    routed, shared, large = layer_weights(shape, format), random_weights(shared_shape, "bf16"), tokens >= LARGE
    tensors = _other_tensors(block, shared)
    inputs = [Batch.random(shape, tokens).x for _ in range(1 if large else GRAPH_CALLS)]
    routings = [_routing(block, x, tensors) for x in inputs]
    touched = touched_bytes([ids for _, ids in routings], *routed) + sum(each.nbytes for each in tensors.values())
    limit_us = sum(balanced_products_us(part, tokens) for part in (shape, shared_shape)) if large else read_us(touched)
    options = {"shared_intermediate_size": block.shared_width, **block.routing, **block.options}
    copies = copies_beyond_l2(touched)
    layers = [make_layer(shape, routed, tensors, **options) for _ in range(copies)]
    calls = [partial(layers[number % copies], to_paddle(x)) for number, x in enumerate(inputs)]
    expected = expected_sum(inputs[0], *routings[0], *routed)
    expected += _shared_result(inputs[0], tensors.get("shared.gate"), shared)
    case = f"{shape.name}, {format}, {tokens}, whole block"
    error, us = checked(case, to_torch(calls[0]()), expected), calls_us(calls)
    del layers, calls  # to make room for the peer's copies
    state = tensors | {"w1": routed[0].stored, "w2": routed[1].stored}
    vllm = {"vLLM": partial(_vllm_us, block, state, inputs, copies, expected)}
    peers = gpu_peers.timed(vllm if format == "bf16" and gpu_peers.installed("vllm") else {})
    return {"case": case, "device": "gpu", "us": us, "limit_us": limit_us, **peers, "error": error}


def run() -> Iterator[dict[str, Any]]:
    torch.manual_seed(0)
    for block in ERNIE, QWEN3_NEXT, DEEPSEEK:
        for format in "wint2", "bf16":
            for tokens in 1, 16, 128, LARGE:
                release_memory()
                yield measure(block, format, tokens)
