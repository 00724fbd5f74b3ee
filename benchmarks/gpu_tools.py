"""Timing on the GPU, and sharing tensors with PyTorch, which makes the inputs and runs the peers."""

import gc
import math
import statistics
import time
import timeit
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import paddle
import torch
import triton
import triton.language as tl
from paddle.device.cuda.graphs import CUDAGraph

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # where the tests run the suites, untimed
MIB = 2**20
SAMPLES, SAMPLE_SECONDS = 5, 0.01
READ_BLOCK = 8192
REST_SECONDS = 0.1  # a card at its power limit slows down, and would pass that on to whatever is timed next


def to_paddle(tensor: torch.Tensor) -> paddle.Tensor:
    torch.cuda.synchronize()  # the two frameworks use different streams
    return paddle.utils.dlpack.from_dlpack(torch.utils.dlpack.to_dlpack(tensor.detach().contiguous()))


def to_leaf(tensor: torch.Tensor) -> paddle.Tensor:
    leaf = to_paddle(tensor)
    leaf.stop_gradient = False
    return leaf


def to_torch(tensor: paddle.Tensor) -> torch.Tensor:
    torch.cuda.synchronize()
    copy: torch.Tensor = torch.utils.dlpack.from_dlpack(paddle.utils.dlpack.to_dlpack(tensor)).clone()
    torch.cuda.synchronize()
    return copy


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found.float() - expected.float()).norm() / expected.float().norm())


def checked(name: str, found: torch.Tensor, expected: torch.Tensor, tolerance: float = 1e-2) -> float:
    error = relative_error(found, expected)
    if not error < tolerance:
        raise AssertionError(f"{name} has a relative error of {error}, not below {tolerance}")
    return error


def checked_gradients(
    name: str, found: Sequence[torch.Tensor], expected: Mapping[str, torch.Tensor], tolerance: float = 1e-2
) -> float:
    pairs = zip(expected.items(), found, strict=True)
    return max(checked(f"{name}: {key}'s gradient", grad, wanted, tolerance) for (key, wanted), grad in pairs)


def time_us(call: Callable[[], object], brief: bool = False) -> float:
    """The median over samples of many calls back to back, each sample ending when the device is idle.

    If `brief`, there are three samples of two calls, after a fifth of the rest.
    """

    def sample(repeats: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeats

    sample(1)
    time.sleep(REST_SECONDS / 5 if brief else REST_SECONDS)
    if brief:
        return 1e6 * statistics.median(sample(2) for _ in range(3))
    repeats = max(3, round(SAMPLE_SECONDS / sample(2)))
    return 1e6 * statistics.median(sample(repeats) for _ in range(SAMPLES))


def paddle_graph_us(calls: Sequence[Callable[[], object]], brief: bool = False) -> float:
    """The time of one call when all are replayed in turn as one CUDA graph."""
    calls[0]()
    graph = CUDAGraph()
    graph.capture_begin()
    for call in calls:
        call()
    graph.capture_end()
    us = time_us(graph.replay, brief) / len(calls)
    graph.reset()
    return us


def torch_graph_us(calls: Sequence[Callable[[], object]], brief: bool = False) -> float:
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return time_us(graph.replay, brief) / len(calls)


def torch_calls_us(calls: Sequence[Callable[[], object]], brief: bool = False) -> float:
    """A large batch has one call."""
    return time_us(calls[0], brief) if len(calls) == 1 else torch_graph_us(calls, brief)


@triton.jit
def _read(data, sink, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    total = tl.sum(tl.load(data + tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)))
    tl.store(sink, total, total < 0)  # never, but the compiler cannot know


def read_us(size: float) -> float:
    """One kernel reading this many bytes that are not in L2."""
    programs = round(size / (4 * READ_BLOCK))
    data = torch.rand(math.ceil(1e9 / size), programs * READ_BLOCK, device="cuda")
    parts = [data[number % len(data)] for number in range(max(4, len(data)))]
    return torch_graph_us([partial(_read[(programs,)], part, data, READ_BLOCK, num_warps=8) for part in parts])


def copies_beyond_l2(touched: float) -> int:
    """How many copies of the weights calls must go round, if each reads so many bytes, to find none in L2."""
    return int(2 ** max(0, math.ceil(math.log2(3 * torch.cuda.get_device_properties().L2_cache_size / touched))))


def release_memory() -> None:
    """The two frameworks have separate pools, and DeepSeek-V3's layer fills a quarter of an H100."""
    gc.collect()
    torch.cuda.empty_cache()
    paddle.device.cuda.empty_cache()


def step_memory(forward: Callable[[], list[paddle.Tensor]], backward: Callable[[Any], object]) -> dict[str, int]:
    """Beyond the inputs: what is kept between the passes besides the results, and the most held at once."""
    cuda = paddle.device.cuda
    release_memory()
    # Paddle 2 cannot reset its peak, so fill up to it.
    ballast = paddle.empty([cuda.max_memory_allocated() - cuda.memory_allocated() + 1], "uint8")
    before = cuda.memory_allocated()
    results = forward()
    kept = cuda.memory_allocated() - before - sum(map(nbytes, results))
    backward(results)
    del ballast
    return {"kept_mib": round(kept / MIB), "peak_mib": round((cuda.max_memory_allocated() - before) / MIB)}


def nbytes(tensor: paddle.Tensor) -> int:
    return int(math.prod(tensor.shape) * tensor.element_size())


def steady_us(call: Callable[[], object], batch_seconds: float = 0.02) -> float:
    """`time_us` of an eager call in longer samples: the first launch of each comes 0.1 ms or more late."""

    def batch(calls: int) -> None:
        for _ in range(calls):
            call()

    once = min(timeit.repeat(lambda: (call(), torch.cuda.synchronize()), number=1, repeat=3))
    calls = math.ceil(batch_seconds / once)
    return time_us(partial(batch, calls)) / calls


@cache
def copy_bytes_per_us() -> float:
    """Counting the bytes read and the bytes written."""
    data, copy = torch.rand(2, 1 << 28, device="cuda")
    return 2 * data.nbytes / steady_us(lambda: copy.copy_(data))
