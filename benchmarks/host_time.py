"""What one eager call of fused_moe costs the host: Python, Paddle, checks, allocations and launches."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import paddle

import paddle_moe_ops as pmo
from benchmarks.shapes import Shape
from paddle_moe_ops._paddle.calls import call as call_op

# The host's work depends on the kernels that are launched, not on their sizes.
SHAPE = Shape("small", 256, 128, 64, 6)
FORMATS = ("bfloat16", "wint2", "wint4", "w8a8")
TOKENS = (1, 16, 2048)
# Few enough calls for the launch queue, so that none waits for the GPU.
SAMPLES, CALLS = 21, 40


def _sample_us(call: Callable[[], object], gradients: bool) -> float:
    """Starts on an idle GPU, and does not wait for it."""
    paddle.device.synchronize()
    with paddle.set_grad_enabled(gradients):
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        return 1e6 * (time.perf_counter() - start) / CALLS


def _normal(*shape: int) -> paddle.Tensor:
    values = np.random.default_rng(0).standard_normal(shape, np.float32) / 16
    return paddle.to_tensor((values.view(np.uint32) >> 16).astype(np.uint16))  # which Paddle reads as bfloat16


def _weight(format: str, *shape: int) -> paddle.Tensor | pmo.QuantizedWeight:
    values = _normal(SHAPE.experts, *shape)
    if format != "bfloat16":
        return pmo.quantize(values, format)
    return paddle.base.framework.EagerParamBase.from_tensor(values)


def run() -> Iterator[dict[str, Any]]:
    """Plain weights are Parameters, so with gradients on, each call also records its backward pass.

    The last case is the least that Paddle's dispatcher takes to record a custom op.
    """
    cases = {}
    for format in FORMATS:
        w1 = _weight(format, SHAPE.hidden, 2 * SHAPE.intermediate)
        w2 = _weight(format, SHAPE.intermediate, SHAPE.hidden)
        for tokens in TOKENS:
            routing = pmo.route(_normal(tokens, SHAPE.experts), SHAPE.top_k)
            call = partial(pmo.fused_moe, _normal(tokens, SHAPE.hidden), w1, w2, *routing)
            for mode, gradients in (("no_grad", False), ("gradients on", True)):
                cases[f"host time, {format}, {tokens} tokens, {mode}"] = call, gradients
    no_samples = paddle.to_tensor(np.zeros((0, 2, 8), np.float32), stop_gradient=False)
    floor = partial(call_op, "pmo_dot_interaction", no_samples, None, False, [])
    cases["host time, a custom op that launches nothing, gradients on"] = floor, True
    # The cases take turns, so that a slow spell of the host falls on all alike. The first round loads the kernels.
    rounds = [{name: _sample_us(*case) for name, case in cases.items()} for _ in range(1 + SAMPLES)][1:]
    for name in cases:
        yield {"case": name, "device": "gpu", "us": statistics.median(times[name] for times in rounds)}
