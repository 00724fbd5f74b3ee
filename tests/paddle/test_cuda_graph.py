"""A captured CUDA graph follows new tokens and new routing."""

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from tests.support.moe_cases import FORMATS, Case
from tests.support.tensors import assert_same_bits, to_numpy, to_tensor


@pytest.mark.parametrize("tokens", [1, 16, 128, 2000])
@pytest.mark.parametrize("kind", ["plain", *FORMATS])
def test_replay_with_new_routing(gpu, kind, tokens):
    from paddle.device.cuda.graphs import CUDAGraph

    case, generator = Case.random(tokens, 256, 128, experts=6, kind=kind), np.random.default_rng(0)
    w1, w2 = (case.tensors()[name] for name in ("w1", "w2"))
    x, logits = to_tensor(case.x), to_tensor(np.zeros((tokens, 6), np.float32))

    def layer():
        return pmo.fused_moe(x, w1, w2, *pmo.route(logits, 2))

    layer()
    graph = CUDAGraph()
    graph.capture_begin()
    y = layer()
    graph.capture_end()
    try:
        for skew in ([0] * 6, [0, 0, 0, 0, 9, 9], [0, 3, -9, 0, 0, -9]):
            new_logits = (generator.standard_normal((tokens, 6)) + skew).astype(np.float32)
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
