"""Times `route` and `fused_moe` as a model runs them: with other weights in the cache, and new routing each call."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops.formats import QuantizedWeight
from paddle_moe_ops.ops.activations import Activation
from paddle_moe_ops.ops.fused_moe import fused_moe
from paddle_moe_ops.ops.route import route

Weight: TypeAlias = paddle.Tensor | QuantizedWeight

BYTES_IN_ROTATION = 2**28  # more than most caches hold
MOST_COPIES, FEWEST_ROUTINGS = 64, 8
SAMPLES, SAMPLE_SECONDS = 5, 0.02


class Experts(NamedTuple):
    w1: Weight
    w2: Weight
    top_k: int
    dtype: str
    activation: str | Activation = "silu"
    b1: paddle.Tensor | None = None
    b2: paddle.Tensor | None = None

    @property
    def formats(self) -> str:
        return " and ".join(dict.fromkeys(getattr(weight, "format", self.dtype) for weight in (self.w1, self.w2)))

    @property
    def nbytes(self) -> int:
        itemsize = host.numpy_type(self.dtype).itemsize
        return sum(w.nbytes if isinstance(w, QuantizedWeight) else itemsize * int(np.prod(w.shape)) for w in self[:2])


class Timing(NamedTuple):
    """Of one call."""

    seconds: float
    flops: int
    bytes_read: float  # of the experts that the tokens chose


def time_experts(experts: Experts, tokens: int) -> Timing:
    count, width, hidden = experts.w2.shape
    generator, device = np.random.default_rng(0), paddle.get_device()
    values = generator.standard_normal((tokens, hidden), np.float32)
    x = host.as_tensor(values.astype(host.numpy_type(experts.dtype)), device)
    copies = min(-(-BYTES_IN_ROTATION // experts.nbytes), MOST_COPIES)
    weights = [(experts.w1, experts.w2), *((_copy(experts.w1), _copy(experts.w2)) for _ in range(copies - 1))]
    logits = generator.standard_normal((max(copies, FEWEST_ROUTINGS), tokens, count), np.float32)
    routings = [host.as_tensor(array, device) for array in logits]

    def one_round() -> None:
        for turn, tensor in enumerate(routings):
            routing = route(tensor, experts.top_k)
            fused_moe(x, *weights[turn % copies], *routing, activation=experts.activation, b1=experts.b1, b2=experts.b2)

    seconds = _median_seconds(one_round, lambda: None) if device == "cpu" else _graph_seconds(one_round)
    touched = statistics.mean(len(np.unique(np.argsort(array)[:, -experts.top_k :])) for array in logits)
    return Timing(
        seconds / len(routings), 6 * tokens * experts.top_k * hidden * width, touched * experts.nbytes / count
    )


def _copy(weight: Weight) -> Weight:
    if isinstance(weight, QuantizedWeight):
        return QuantizedWeight(weight.format, weight.shape, _copy(weight.data))
    return host.as_tensor(host.as_array(weight), weight.place)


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
