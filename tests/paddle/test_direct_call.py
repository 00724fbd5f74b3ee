"""Eager calls go round Paddle's dispatcher, and nothing but their speed shows it."""

import sys
import threading

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops._paddle import calls
from tests.support.moe_cases import Case
from tests.support.tensors import assert_same_bits, to_numpy, to_tensor

BOTH = ["pmo_route", "pmo_fused_moe"]


@pytest.fixture
def dispatched(monkeypatch):
    """The names of the ops that reach the dispatcher."""
    names, run = [], calls._run_eagerly
    monkeypatch.setattr(calls, "_run_eagerly", lambda name, *rest: names.append(name) or run(name, *rest))
    return names


@pytest.mark.parametrize("kind", ["plain", "wint2-float"])
def test_only_a_gradient_or_an_unknown_paddle_needs_the_dispatcher(device, dispatched, monkeypatch, kind):
    arguments = Case.random(kind=kind, biases=(True, False)).arguments(device)
    logits = to_tensor(np.random.default_rng(0).standard_normal((7, 5), np.float32))

    def layer():
        weights, ids = pmo.route(logits, 2, renormalize=False, scale=2.5)
        return pmo.fused_moe(**arguments | {"topk_weights": weights, "topk_ids": ids})

    frozen = layer()
    logits.stop_gradient = arguments["b1"].stop_gradient = False
    with paddle.no_grad():
        unrecorded = layer()
    assert dispatched == ([] if calls.DIRECT_CALLS else BOTH * 2)
    dispatched.clear()
    recorded = layer()
    monkeypatch.setattr(calls, "DIRECT_CALLS", False)
    with paddle.no_grad():
        unknown = layer()
    assert dispatched == BOTH * 2
    assert (frozen.stop_gradient, unrecorded.stop_gradient, recorded.stop_gradient) == (True, True, False)
    for y in (frozen, unrecorded, unknown):
        assert_same_bits(to_numpy(y), to_numpy(recorded))


def test_a_direct_result_can_start_a_gradient(device):
    x = pmo.fused_moe(**Case.random(dtype="float32").arguments(device))
    x.stop_gradient = False
    x.scale(2).backward(to_tensor(np.ones(x.shape, np.float32)))
    assert (to_numpy(x.grad) == 2).all()


@pytest.mark.parametrize("gradient", [False, True])
def test_other_python_threads_run_during_a_call(gradient):
    arguments = Case.random(256, 256, 256, dtype="float32").arguments("cpu")
    arguments["x"].stop_gradient = not gradient
    pmo.fused_moe(**arguments)  # a first call may load things
    started, seen, interval = threading.Event(), [], sys.getswitchinterval()
    other = threading.Thread(target=lambda: seen.append(started.wait()))
    sys.setswitchinterval(1000)  # so that it runs only if a call lets go of the interpreter
    try:
        other.start()
        started.set()
        assert any(pmo.fused_moe(**arguments) is not None and seen for _ in range(200))
    finally:
        sys.setswitchinterval(interval)
        other.join()
