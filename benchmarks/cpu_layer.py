"""The CPU layer on Granite's shape, beside a per-expert loop of Paddle's operators and the machine's limit.

Everything runs on pmo.cpu_threads() threads. The three take turns, and the best turn of each counts; no weights stay in
the cache from one use to the next. Paddle has no 16-bit CPU products, so its loop is always float32. If LLAMA_CPP_BIN
names the folder of libggml.so, llama.cpp takes turns too, in its nearest format.
"""

import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import paddle
from threadpoolctl import threadpool_limits

import paddle_moe_ops as pmo
from benchmarks.cpu_limits import dense_limit, read_limit
from benchmarks.ggml_layer import GgmlLayers
from benchmarks.shapes import GRANITE
from paddle_moe_ops import reference

_, HIDDEN, INTERMEDIATE, EXPERTS, TOP_K = GRANITE
ROTATED_BYTES = 384 << 20
LEAST_TURNS, SECONDS_A_CASE = 5, 3.0
OPENMP_SPIN_SECONDS = 0.21  # for which the threads of Paddle's loop hold their cores after it
TOLERANCE = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1e-2}
OPTIONS = {"wint4": {"group_size": 32, "zero_point": True}}  # as Q4_K has
GGML_TYPES = {
    "bfloat16": "BF16",
    "wint2": "Q2_K",
    "trellis2": "IQ2_XS",
    "wint4": "Q4_K",
    "mxfp4": "MXFP4",
    "nvfp4": "NVFP4",
}


class Case(NamedTuple):
    weights: str  # a dtype, or a format that takes bfloat16 tokens
    tokens: int
    backward: bool = False

    @property
    def dtype(self) -> str:
        return self.weights if self.weights in TOLERANCE else "bfloat16"

    @property
    def passes(self) -> int:
        """How many products a matrix takes part in. A quantised one has no gradient."""
        return 1 + self.backward * (2 if self.weights in TOLERANCE else 1)

    def __str__(self) -> str:
        return (
            f"Granite {self.weights}, {self.tokens} token{'s' * (self.tokens > 1)}{', with backward' * self.backward}"
        )


CASES = [
    *(Case(dtype, *rest) for dtype in ("float32", "bfloat16") for rest in [(1,), (16,), (512,), (512, True)]),
    *(Case(format, *rest) for format in ("wint2", "trellis2") for rest in [(1,), (16,), (512,), (512, True)]),
    *(Case(format, tokens) for format in ("mxfp4", "nvfp4", "wint4", "fp8_block") for tokens in (1, 16, 512)),
    *(Case(weights, 1) for weights in ("wint2.5", "wint2.75", "trellis2.5", "trellis3", "trellis4", "float16")),
]


def _tensor(array: np.ndarray, dtype: str, trained: bool = False) -> paddle.Tensor:
    array = array.astype(ml_dtypes.bfloat16).view(np.uint16) if dtype == "bfloat16" else array.astype(dtype)
    return paddle.Tensor(array, place=paddle.CPUPlace(), stop_gradient=not trained)


def _array(tensor: paddle.Tensor | pmo.QuantizedWeight) -> np.ndarray:
    array = (tensor.dequantize() if isinstance(tensor, pmo.QuantizedWeight) else tensor).numpy()
    return array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array


def _error(actual: paddle.Tensor, expected: np.ndarray) -> float:
    return float(np.linalg.norm(_array(actual).astype(np.float64) - expected) / np.linalg.norm(expected))


def _layers(weights: str) -> tuple[list[list[Any]], int]:
    """Copies of [w1, w2] that together defeat the cache, and the bytes of one."""
    rng = np.random.default_rng(0)
    layer = []
    for rows, columns in ((HIDDEN, 2 * INTERMEDIATE), (INTERMEDIATE, HIDDEN)):
        # The experts must differ, or the logits' gradient is zero and has no relative error.
        values = rng.standard_normal((EXPERTS, rows, columns), np.float32) / rows**0.5
        if weights in TOLERANCE:
            layer.append(_tensor(values, weights, True))
        else:
            layer.append(pmo.quantize(values.astype(ml_dtypes.bfloat16), weights, **OPTIONS.get(weights, {})))

    def copy(weight: Any) -> Any:
        if weights in TOLERANCE:
            return _tensor(_array(weight), weights, True)
        return pmo.QuantizedWeight(weights, weight.shape, _tensor(weight.data.numpy(), "uint8"))

    size = sum(weight.numpy().nbytes if weights in TOLERANCE else weight.nbytes for weight in layer)
    return [layer, *([*map(copy, layer)] for _ in range(ROTATED_BYTES // size))], size


def _ours(x: paddle.Tensor, logits: paddle.Tensor, layer: Sequence[Any]) -> paddle.Tensor:
    weights, ids = pmo.route(logits, TOP_K)
    return pmo.fused_moe(x, layer[0], layer[1], weights, ids)


def _paddle_loop(x: paddle.Tensor, logits: paddle.Tensor, layer: Sequence[paddle.Tensor]) -> paddle.Tensor:
    """`layer` holds each expert's w1, then each expert's w2, so that nothing is sliced or scattered per expert."""
    top, chosen = paddle.topk(logits, TOP_K)
    ids = chosen.numpy().ravel()
    order, counts = np.argsort(ids, kind="stable"), np.bincount(ids, minlength=EXPERTS)
    used = np.flatnonzero(counts)
    results = []
    for expert, rows in zip(
        used, paddle.gather(x, paddle.to_tensor(order // TOP_K)).split(counts[used].tolist()), strict=True
    ):
        gate, up = (rows @ layer[expert]).chunk(2, -1)
        results.append((paddle.nn.functional.silu(gate) * up) @ layer[EXPERTS + expert])
    by_token = paddle.gather(paddle.concat(results), paddle.to_tensor(np.argsort(order))).reshape([-1, TOP_K, HIDDEN])
    return (paddle.nn.functional.softmax(top).unsqueeze(1) @ by_token).squeeze(1)


def _step(
    forward: Callable[..., paddle.Tensor],
    x: paddle.Tensor,
    logits: paddle.Tensor,
    layer: Sequence[Any],
    y_grad: paddle.Tensor | None,
) -> list[paddle.Tensor]:
    y = forward(x, logits, layer)
    if y_grad is None:
        return [y]
    trained = [weight for weight in layer if isinstance(weight, paddle.Tensor) and not weight.stop_gradient]
    return [y, *paddle.grad(y, [x, logits, *trained], y_grad)]


def _checked_error(
    results: list[paddle.Tensor],
    x: paddle.Tensor,
    logits: paddle.Tensor,
    layer: Sequence[np.ndarray],
    y_grad: paddle.Tensor | None,
    format: str,
) -> float:
    """The largest relative error among y and the gradients of x, the logits, w1 and w2, as far as they are given."""
    weights, ids = reference.route(_array(logits), TOP_K)
    inputs = (_array(x), layer[0], layer[1], weights, ids)
    expected = [reference.fused_moe(*inputs, formats=(format, format))]
    if y_grad is not None:
        grads = reference.fused_moe_grad(*inputs, _array(y_grad))
        expected += [
            grads["x"],
            reference.route_grad(_array(logits), ids, grads["topk_weights"]),
            grads["w1"],
            grads["w2"],
        ]
    error = float(np.max([*map(_error, results, expected)]))
    if not error <= TOLERANCE[_array(x).dtype.name]:
        raise AssertionError(f"a result differs from the reference by {error:.2g}")
    return error


def _best_microseconds(contestants: Sequence[Sequence[Callable[[], object]]], long_calls: bool) -> list[float]:
    """The mean time of a call in each contestant's best turn. A turn is all its calls, or the next of long ones."""
    clock = time.process_time if pmo.cpu_threads() == 1 else time.perf_counter  # the first leaves out other processes
    best, turns, deadline = [float("inf")] * len(contestants), 0, time.perf_counter() + SECONDS_A_CASE
    while (turns := turns + 1) <= LEAST_TURNS or time.perf_counter() < deadline:
        time.sleep(OPENMP_SPIN_SECONDS)
        for index, calls in enumerate(contestants):
            calls = [calls[turns % len(calls)]] if long_calls else calls
            start = clock()
            for call in calls:
                call()
            best[index] = min(best[index], (clock() - start) / len(calls) * 1e6)
    return best


def _turn(case: Case, layers: list[list[Any]], loop: bool = False) -> tuple[list[Callable[[], object]], float, float]:
    """The calls of one turn, their error, and the mean share of the experts that a call reads."""
    rng = np.random.default_rng(case.tokens)
    x, y_grad = (_tensor(rng.standard_normal((case.tokens, HIDDEN)), case.dtype, True) for _ in range(2))
    upstream = y_grad.detach() if case.backward else None
    routings = rng.standard_normal((len(layers) * (4 if case.tokens == 1 else 1), case.tokens, EXPERTS))
    logits = [_tensor(routing, "float32", True) for routing in routings]
    arrays = [np.stack([*map(_array, layers[0][i : i + EXPERTS])]) for i in (0, EXPERTS)] if loop else layers[0]
    forward = _paddle_loop if loop else _ours
    calls = [partial(_step, forward, x, each, layers[i % len(layers)], upstream) for i, each in enumerate(logits)]
    touched = np.mean([len(np.unique(reference.route(routing, TOP_K)[1])) for routing in routings]) / EXPERTS
    results = calls[0]()[: 3 if loop else None]
    error = _checked_error(results, x, logits[0], arrays if loop else [*map(_array, arrays)], upstream, case.weights)
    return [*calls], error, float(touched)


def _row(
    case: Case, layers: list[list[Any]], layer_bytes: int, loop_layers: list[list[Any]], ggml: GgmlLayers | None
) -> dict[str, Any]:
    threads, bound_by_memory = pmo.cpu_threads(), case.tokens * TOP_K <= 4 * EXPERTS
    limit = read_limit(threads) if bound_by_memory else dense_limit(threads, case.dtype == "bfloat16")
    with paddle.set_grad_enabled(case.backward):
        ours, error, touched = _turn(case, layers)
        loop, _, _ = _turn(case._replace(weights="float32"), loop_layers, loop=True)
        peers = {f"llama.cpp {GGML_TYPES[case.weights]}": ggml.turn(case.tokens)} if ggml and not case.backward else {}
        peers["Paddle loop, float32"] = loop
        with threadpool_limits({"libscipy_openblas": 1, "libopenblas": 1}):  # the limit brings its own threads
            us, *others = _best_microseconds(
                [ours, *([way] for way in limit.ways), *peers.values()], not bound_by_memory
            )
    limit_us, peers_us = others[: -len(peers)], others[-len(peers) :]
    size, flops = layer_bytes * touched, 6 * case.tokens * TOP_K * HIDDEN * INTERMEDIATE * case.passes
    least_us = min(limit_us) * (size if bound_by_memory else flops) / limit.work
    return {
        "case": str(case),
        "device": "cpu",
        "threads": threads,
        "us": us,
        "limit": limit.name,
        "limit_us": least_us,
        "share_of_limit": least_us / us,
        "peers": dict(zip(peers, peers_us, strict=True)),
        "error": error,
        "gb_per_s": size / us / 1e3,
        "tflops": flops / us / 1e6,
    }


def run(cases: Sequence[Case] = CASES) -> Iterator[dict[str, Any]]:
    """One row for each case."""
    paddle.base.core.set_num_threads(pmo.cpu_threads())
    loop_layers = [
        [_tensor(matrix, "float32", True) for weight in layer for matrix in _array(weight)]
        for layer in _layers("float32")[0]
    ]
    for weights, group in itertools.groupby(cases, lambda case: case.weights):
        layers, layer_bytes = _layers(weights)
        ggml = None
        if (folder := os.environ.get("LLAMA_CPP_BIN")) and weights in GGML_TYPES:
            ggml = GgmlLayers(Path(folder), GGML_TYPES[weights], GRANITE, pmo.cpu_threads(), ROTATED_BYTES)
        for matrix in itertools.chain(*loop_layers):  # the loop gives the same gradients as we do
            matrix.stop_gradient = weights not in TOLERANCE
        for case in group:
            yield _row(case, layers, layer_bytes, loop_layers, ggml)
