"""moe_gate_dispatch, moe_combine, index_fill and dot_interaction, and each one's gradient by itself.

On the CPU: float32, beside Paddle's own operators on as many threads. On a GPU: bfloat16, beside PyTorch and the time
of a copy of as many bytes. Every result must agree with its peers' before it is timed.
"""

import importlib.util
import timeit
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import paddle

import paddle_moe_ops as pmo
from benchmarks import small_peers_paddle
from benchmarks.small_jobs import Job, backward_pass, jobs

Row = dict[str, Any]
# One for each of dot_interaction's other GPU kernels.
OTHER_INTERACTIONS = (("bfloat16", (65536, 27, 126)), ("bfloat16", (32768, 64, 128)), ("float32", (32768, 27, 128)))


def _best_us(*calls: Callable[[], object], turns: int = 5, repeats: int = 3) -> list[float]:
    """The calls take turns, so that a busy spell of the machine falls on all of them."""
    seconds = [[min(timeit.repeat(call, number=1, repeat=repeats)) for call in calls] for _ in range(turns)]
    return [1e6 * min(times) for times in zip(*seconds, strict=True)]


def _cpu_row(case: str, ours: Callable[[], Any], peer: Callable[[], Any]) -> Row:
    pairs = [(found.numpy(), expected.numpy()) for found, expected in zip(ours(), peer(), strict=True)]
    error = float(np.max([np.linalg.norm(found - expected) / np.linalg.norm(expected) for found, expected in pairs]))
    if not error < 1e-5:
        raise AssertionError(f"{case} differs from Paddle's operators by {error:.2g}")
    us, peer_us = _best_us(ours, peer)
    return {"case": case, "device": "cpu", "us": us, "peers": {"Paddle": peer_us}, "error": error}


def cpu_rows(tokens: int = 1024, width: int = 1024) -> Iterator[Row]:
    paddle.base.core.set_num_threads(pmo.cpu_threads())
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> paddle.Tensor:
        return paddle.to_tensor(rng.standard_normal(shape, np.float32))

    for job in jobs(normal, tokens, width):
        peer = partial(getattr(small_peers_paddle, job.operator), *job.inputs, *job.constants)
        yield _cpu_row(job.name, job.ours, peer)
        gradients = [normal(*output.shape) for output in job.ours()]
        yield _cpu_row(f"{job.name}, gradient", *(backward_pass(job, out, gradients) for out in (job.ours(), peer())))


def _gpu_rows_of(job: Job, compiled: bool = True) -> Iterator[Row]:
    import torch
    import torch._functorch.config

    from benchmarks import gpu_tools, small_peers_torch

    def row(case: str, ours: Callable[[], Any], peers: Mapping[str, Callable[[], Any]], moved_bytes: int) -> Row:
        error = max(
            gpu_tools.checked(f"{case}, against {name},", gpu_tools.to_torch(found), expected.detach())
            for name, peer in peers.items()
            for found, expected in zip(ours(), peer(), strict=True)
        )
        us, limit_us = gpu_tools.steady_us(ours), moved_bytes / gpu_tools.copy_bytes_per_us()
        times = {name: gpu_tools.steady_us(peer) for name, peer in peers.items()}
        measured = {"us": us, "limit_us": limit_us, "peers": times, "share_of_copy_rate": limit_us / us}
        return {"case": case, "device": "gpu", **measured, "error": error}

    torch._functorch.config.donated_buffer = False  # or a compiled backward pass could run only once
    inputs = [gpu_tools.to_torch(tensor.detach()) for tensor in job.inputs]
    trained = [tensor.requires_grad_() for tensor in inputs[: job.gradients]]
    eager = getattr(small_peers_torch, job.operator)
    functions = {"PyTorch": eager} | ({"torch.compile": torch.compile(eager, dynamic=False)} if compiled else {})
    peers = {name: partial(function, *inputs, *job.constants) for name, function in functions.items()}
    outputs = job.ours()
    yield row(job.name, job.ours, peers, job.moved_bytes(outputs, gradient=False))

    gradients = [torch.randn_like(output) for output in peers["PyTorch"]()]
    yield row(
        f"{job.name}, gradient",
        backward_pass(job, outputs, [*map(gpu_tools.to_paddle, gradients)]),
        {name: partial(torch.autograd.grad, peer(), trained, gradients, True) for name, peer in peers.items()},
        job.moved_bytes(outputs, gradient=True),
    )


def gpu_rows(tokens: int = 8192, width: int = 8192) -> Iterator[Row]:
    import torch

    from benchmarks.gpu_tools import to_paddle

    def normal(*shape: int) -> paddle.Tensor:
        return to_paddle(torch.randn(shape, dtype=torch.bfloat16, device="cuda"))

    for job in jobs(normal, tokens, width):
        yield from _gpu_rows_of(job)
    for dtype, shape in OTHER_INTERACTIONS:
        x = to_paddle(torch.randn(shape, dtype=getattr(torch, dtype), device="cuda"))
        x.stop_gradient = False
        name = f"dot_interaction, {dtype} {shape[1]} x {shape[2]}"
        yield from _gpu_rows_of(Job(name, "dot_interaction", [x], (), 1, True), compiled=False)


def run() -> Iterator[Row]:
    paddle.set_device("cpu")
    yield from cpu_rows()
    if paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count() and importlib.util.find_spec("torch"):
        paddle.set_device("gpu")
        yield from gpu_rows()
