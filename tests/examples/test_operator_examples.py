import numpy as np
import paddle

import paddle_moe_ops as pmo
from examples import capacity_moe, dlrm
from tests.support.tensors import relative_error, to_numpy, to_tensor


def test_capacity_moe_trains(device):
    losses = capacity_moe.train(steps=80)
    assert np.mean(losses[-5:]) < losses[0] / 3


def test_capacity_moe_equals_fused_moe_when_nothing_is_dropped(device):
    paddle.seed(0)
    layer = capacity_moe.CapacityMoE(hidden=64, intermediate=32, experts=6, k=2, capacity_factor=6)
    x = to_tensor(np.random.default_rng(0).normal(size=(45, 64)).astype("float32"))
    expected = pmo.fused_moe(x, layer.w1, layer.w2, *pmo.route(x @ layer.router, 2))
    assert relative_error(to_numpy(layer(x)), to_numpy(expected)) < 1e-5
    layer.capacity_factor = 1
    assert relative_error(to_numpy(layer(x)), to_numpy(expected)) > 0.1


def test_dlrm_learns_what_needs_the_interaction(device):
    # From the dense inputs alone the best loss is 0.39.
    assert np.mean(dlrm.train(steps=60)[-5:]) < 0.15
