"""Calls from several threads, on several streams, and in a data loader's workers give the bits of a lone call."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from tests.support.moe_cases import Case
from tests.support.processes import run_with
from tests.support.tensors import assert_same_bits, to_numpy, to_tensor

KINDS = ("plain", "wint2.5", "wint4", "w8a8")


def test_several_threads(device):
    cases = [
        Case.random(tokens, 320, 128, 3, 2, "float16", w2_kind=kind, biases=True, seed=tokens)
        for tokens, kind in zip((1, 9, 70, 300), KINDS, strict=True)
    ]

    def solve(case, tensors):
        y = pmo.fused_moe(**tensors)
        y.backward(to_tensor(case.y_grad, device))  # paddle.grad is not thread-safe, whatever the operators
        return {"y": to_numpy(y)} | {name: to_numpy(tensors[name].grad) for name in case.differentiable()}

    alone = [case.check_gradients() for case in cases] * 6
    inputs = [case.tensors(case.differentiable()) for case in cases * 6]
    with ThreadPoolExecutor(4) as pool:
        for results, expected in zip(pool.map(solve, cases * 6, inputs), alone, strict=True):
            for name in expected:
                assert_same_bits(results[name], expected[name])


@pytest.mark.parametrize("tokens", [3, 3000])
@pytest.mark.parametrize("kind", KINDS)
def test_several_streams(gpu, kind, tokens):
    """A call frees its scratch while its kernels still run. The next one, on another stream, must not be given it."""
    case = Case.random(tokens, 1024, 512, experts=4, kind=kind)
    shared, generator = case.arguments(gpu), np.random.default_rng(0)
    calls = [shared | {"x": to_tensor(generator.permutation(case.x, axis=1))} for _ in range(4)]
    alone = [to_numpy(pmo.fused_moe(**call)) for call in calls]
    streams = [paddle.device.Stream() for _ in calls]
    results = []
    for call, stream in [*zip(calls, streams, strict=True)] * 10:
        with paddle.device.stream_guard(stream):
            results.append(pmo.fused_moe(**call))
    paddle.device.synchronize()
    for y, expected in zip(results, alone * 10, strict=True):
        assert_same_bits(to_numpy(y), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_calls_that_wait_in_one_stream(gpu, kind):
    """Eager calls reuse one graph of their kernels. A new call's sizes and addresses must not reach earlier ones."""
    calls = [Case.random(tokens, 256, 128, kind=kind, seed=tokens).arguments(gpu) for tokens in range(2, 12)]
    alone = [to_numpy(pmo.fused_moe(**call)) for call in calls]
    slow = Case.random(4096, 1024, 1024, experts=2, dtype="float32").arguments(gpu)
    for _ in range(10):
        pmo.fused_moe(**slow)
    results = [pmo.fused_moe(**call) for call in calls * 5]
    for y, expected in zip(results, alone * 5, strict=True):
        assert_same_bits(to_numpy(y), expected)


def test_more_streams_than_graphs_are_kept(gpu):
    call = Case.random().arguments(gpu)
    alone, results = to_numpy(pmo.fused_moe(**call)), []
    for stream in [paddle.device.Stream() for _ in range(300)]:
        with paddle.device.stream_guard(stream):
            results.append((stream, pmo.fused_moe(**call)))
    paddle.device.synchronize()
    for _, y in results:
        assert_same_bits(to_numpy(y), alone)


class RoutedBatches(paddle.io.Dataset):
    def __init__(self):
        self.cases = [Case.random(70, 320, 128, dtype="float32", kind=kind) for kind in KINDS]

    def __len__(self):
        return len(self.cases)

    def __getitem__(self, index):
        arguments = self.cases[index].arguments("cpu")
        logits = to_tensor(self.cases[index].x[:, :5], "cpu")
        arguments["topk_weights"], arguments["topk_ids"] = pmo.route(logits, 2)
        return to_numpy(pmo.fused_moe(**arguments)), np.int64(pmo.cpu_threads())


def load_after_using_threads():
    paddle.set_device("cpu")
    batches = RoutedBatches()
    expected = [batches[index][0] for index in range(len(batches))]
    loader = paddle.io.DataLoader(batches, num_workers=2, use_shared_memory=False, timeout=120)
    for index, ((y, worker_threads), wanted) in enumerate(zip(loader, expected, strict=True)):
        assert (pmo.cpu_threads(), int(worker_threads[0])) == (3, 1)
        assert_same_bits(to_numpy(y)[0], wanted)
        assert_same_bits(batches[index][0], wanted)


@pytest.mark.slow
def test_forked_workers_of_a_data_loader():
    run_with(load_after_using_threads, num_threads=3)


def exit_under_daemon_threads():
    layer, x = pmo.nn.MoE(256, 256, 4, 2), to_tensor(np.ones((64, 256), np.float32))
    arguments, running = Case.random(64, 256, 256).arguments("cpu"), threading.Barrier(4)

    def repeat(call):
        call()
        running.wait()
        while True:
            call()

    for call in (lambda: layer(x), lambda: pmo.fused_moe(**arguments), lambda: layer(x).backward()):
        threading.Thread(target=repeat, args=[call], daemon=True).start()
    running.wait()
    print("done")


@pytest.mark.slow
def test_a_program_can_end_while_daemon_threads_call():
    assert run_with(exit_under_daemon_threads) == ["done"]
