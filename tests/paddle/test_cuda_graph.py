"""A captured CUDA graph follows new tokens and new routing."""

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from tests.support.layer_cases import EVERYTHING, Parent, check, tokens
from tests.support.moe_cases import FORMATS, Case
from tests.support.tensors import assert_same_bits, to_numpy, to_tensor


@pytest.mark.parametrize("count", [1, 16, 128, 2000])
@pytest.mark.parametrize("kind", ["plain", *FORMATS])
def test_replay_with_new_routing(gpu, kind, count):
    from paddle.device.cuda.graphs import CUDAGraph

    case, generator = Case.random(count, 256, 128, experts=6, kind=kind), np.random.default_rng(0)
    w1, w2 = (case.tensors()[name] for name in ("w1", "w2"))
    x, logits = to_tensor(case.x), to_tensor(np.zeros((count, 6), np.float32))

    def layer():
        return pmo.fused_moe(x, w1, w2, *pmo.route(logits, 2))

    layer()
    graph = CUDAGraph()
    graph.capture_begin()
    y = layer()
    graph.capture_end()
    try:
        for skew in ([0] * 6, [0, 0, 0, 0, 9, 9], [0, 3, -9, 0, 0, -9]):
            new_logits = (generator.standard_normal((count, 6)) + skew).astype(np.float32)
            case.x = generator.permutation(case.x, axis=1)
            case.topk_weights, case.topk_ids = reference.route(new_logits, 2)
            addresses = x.data_ptr(), logits.data_ptr()
            x.copy_(to_tensor(case.x), True)
            logits.copy_(to_tensor(new_logits), True)
            assert (x.data_ptr(), logits.data_ptr()) == addresses
            graph.replay()
            paddle.device.synchronize()
            case.compare(to_numpy(y))
            assert_same_bits(to_numpy(y), to_numpy(layer()))
    finally:
        graph.reset()


@pytest.mark.parametrize("count", [1, 16, 2000])
@pytest.mark.parametrize("options", [{}, EVERYTHING, {"format": "wint2", "rank": 4, **EVERYTHING}])
def test_replay_of_a_whole_layer(gpu, options, count):
    from paddle.device.cuda.graphs import CUDAGraph

    parent, values = Parent(dtype="bfloat16", **options), tokens(count, dtype="bfloat16")
    x, graph = to_tensor(np.zeros_like(values)), CUDAGraph()
    with paddle.no_grad():
        parent.moe(x, return_routing=True)
        graph.capture_begin()
        y, routing = parent.moe(x, return_routing=True)
        graph.capture_end()
    try:
        x.copy_(to_tensor(values), True)
        graph.replay()
        paddle.device.synchronize()
        check(parent, values, lambda _: y)
        assert to_numpy(routing.counts).tolist() == np.bincount(to_numpy(routing.ids).ravel(), minlength=6).tolist()
    finally:
        graph.reset()
