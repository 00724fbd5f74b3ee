"""Many calls leak nothing, and running out of memory is a MemoryError after which the next call works."""

import ctypes
import gc
import resource
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from tests.support.moe_cases import Case
from tests.support.processes import run_with
from tests.support.tensors import to_tensor

pytestmark = pytest.mark.slow

MIB = 1 << 20
GPU_LIMIT_MIB = 1024


class MallocInfo(ctypes.Structure):
    _fields_ = (
        ("arenas", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("unused", ctypes.c_size_t * 2),
        ("used", ctypes.c_size_t),
        ("free", ctypes.c_size_t * 2),
    )


def memory_in_use(device):
    """Bytes from malloc, Python's small objects, and bytes that Paddle has handed out and reserved on the GPU."""
    gc.collect()
    read = ctypes.CDLL(None).mallinfo2
    read.restype = MallocInfo
    heap, cuda = read(), paddle.device.cuda
    on_gpu = (cuda.memory_allocated(), cuda.memory_reserved()) if device == "gpu" else (0, 0)
    return np.array([heap.mapped + heap.used, sys.getallocatedblocks(), *on_gpu])


def test_memory_is_flat_over_10000_calls(device):
    case = Case.random(5, 64, 64, 4, 2, "float16", biases=True)
    trained, y_grad = case.tensors(case.differentiable()), to_tensor(case.y_grad)
    served = [Case.random(tokens, kind=kind).arguments(device) for tokens, kind in ((1, "wint2.5"), (9, "w8a8"))]
    logits = to_tensor(np.eye(5, 4, dtype=np.float32))

    def five_calls():
        trained["topk_ids"] = pmo.route(logits, 2)[1]
        paddle.grad(pmo.fused_moe(**trained), [trained[name] for name in case.differentiable()], y_grad)
        pmo.fused_moe(**trained)  # whose backward pass never comes
        pmo.fused_moe(**served[0])
        with paddle.no_grad():
            pmo.fused_moe(**served[1])
        try:
            pmo.fused_moe(**trained | {"x": logits})
        except ValueError:
            return
        raise AssertionError("a bad call was accepted")

    readings = []
    for rounds in (100, 2000):
        for _ in range(rounds):
            five_calls()
        readings.append(memory_in_use(device))
    heap_bytes, objects, *gpu_bytes = readings[1] - readings[0]
    # Under the smallest allocation, and under one object, for each round.
    assert heap_bytes < 16 * 2000
    assert objects < 2000 / 2
    assert gpu_bytes == [0, 0]


@contextmanager
def little_memory(device):
    """Leaves 64 MiB."""
    if device == "gpu":
        paddle.device.cuda.empty_cache()
        ballast = paddle.empty([(GPU_LIMIT_MIB - 64) * MIB - paddle.device.cuda.memory_reserved()], "uint8")
        yield ballast
        return
    before = resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + 64 * MIB, before[1]))
    try:
        yield None
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def run_out_of_memory(device):
    paddle.set_device(device)
    small = Case.random(70, 128, 64, 3, 2, "float32", biases=True)
    small.check_gradients()
    # Under 2 MiB of inputs, whose pre-activation takes 256 MiB.
    wide = Case.random(32, 2, 65536, 1, 32, "float32", activation="relu", gated=False)
    frozen, trained, y_grad = wide.tensors(), wide.tensors(["x"]), to_tensor(wide.y_grad)
    y, scores = pmo.fused_moe(**trained), to_tensor(np.ones((32, 4), np.float32))
    calls = {
        "scratch": lambda: pmo.fused_moe(**frozen),
        "a result": lambda: pmo.fused_moe(**trained),
        "the backward pass": lambda: y.backward(y_grad, retain_graph=True),
        "a small operator": lambda: pmo.moe_gate_dispatch(frozen["x"], scores, None, 1, 2**24, True),
    }
    for name, call in calls.items():
        print(name, file=sys.stderr)
        with little_memory(device):
            with pytest.raises(MemoryError):
                call()
            small.check_gradients()
        call()


def run_out_on_the_cpu():
    run_out_of_memory("cpu")


def run_out_on_the_gpu():
    run_out_of_memory("gpu")


def test_running_out_of_memory(device, monkeypatch):
    monkeypatch.setenv("FLAGS_gpu_memory_limit_mb", str(GPU_LIMIT_MIB))
    monkeypatch.setenv("FLAGS_gpu_allocator_retry_time", "0")  # else each failure first waits ten seconds
    run_with(run_out_on_the_gpu if device == "gpu" else run_out_on_the_cpu, num_threads=2)
