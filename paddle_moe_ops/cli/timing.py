"""Times a layer as a model runs it: with other weights in the cache, and new routing each call."""

import copy
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops.nn import MoE

BYTES_IN_ROTATION = 2**28  # more than most caches hold
MOST_COPIES, FEWEST_ROUTINGS = 64, 8
SAMPLES, SAMPLE_SECONDS = 5, 0.02


class Timing(NamedTuple):
    """Of one call. All but the last are of the routed part, from logits."""

    seconds: float
    flops: int
    bytes_read: float  # of the experts that the tokens chose
    block_seconds: float  # from hidden states, with the router and any shared expert


def routed_bytes(layer: MoE) -> int:
    return sum(int(np.prod(weight.shape)) * weight.element_size() for weight in (layer.w1, layer.w2))


def time_layer(layer: MoE, tokens: int) -> Timing:
    """Both times are for the same tokens and routing."""
    layer.eval()
    copies = min(-(-BYTES_IN_ROTATION // routed_bytes(layer)), MOST_COPIES)
    layers = [layer, *(copy.deepcopy(layer) for _ in range(copies - 1))]
    generator, turns = np.random.default_rng(0), []
    for turn in range(max(copies, FEWEST_ROUTINGS)):
        values = generator.standard_normal((tokens, layer.hidden_size), np.float32)
        x = host.as_tensor(values.astype(host.numpy_type(layer.dtype)), paddle.get_device())
        turns.append((layers[turn % copies], x, layer(x, return_routing=True)[1]))

    def routed() -> None:
        for each, x, routing in turns:
            each.run_experts(x, *each.choose_experts(routing.logits))

    def block() -> None:
        for each, x, _ in turns:
            each(x)

    def seconds(work: Callable[[], None]) -> float:
        on_cpu = paddle.get_device() == "cpu"
        return (_median_seconds(work, lambda: None) if on_cpu else _graph_seconds(work)) / len(turns)

    touched = statistics.mean(int(np.count_nonzero(host.as_array(routing.counts))) for *_, routing in turns)
    flops = 2 * tokens * layer.top_k * (3 if layer.gated else 2) * layer.hidden_size * layer.intermediate_size
    return Timing(seconds(routed), flops, touched * routed_bytes(layer) / layer.num_experts, seconds(block))


def _graph_seconds(work: Callable[[], None]) -> float:
    from paddle.device.cuda.graphs import CUDAGraph

    work()  # loads the kernels
    graph = CUDAGraph()
    graph.capture_begin()
    work()
    graph.capture_end()
    try:
        return _median_seconds(graph.replay, paddle.device.synchronize)
    finally:
        graph.reset()


def _median_seconds(work: Callable[[], None], wait: Callable[[], None]) -> float:
    def sample(repeats: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        wait()
        return (time.perf_counter() - start) / repeats

    repeats = max(1, round(SAMPLE_SECONDS / sample(1)))
    return statistics.median(sample(repeats) for _ in range(SAMPLES))
