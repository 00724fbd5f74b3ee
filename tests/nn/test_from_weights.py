"""Layers that are built round given tensors, and the table of the experts' axes."""

import copy

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops.distributed import set_state_dicts, shard
from paddle_moe_ops.nn.axes import AXES, Axes
from tests.distributed.test_shares import group
from tests.support.tensors import assert_same_bits, to_numpy, to_tensor

SIZES = (64, 128, 4, 2)
OPTIONS = {"expert_bias": True, "selection_bias": True, "shared_intermediate_size": 32}


def weights_of(layer):
    return layer.state_dict() | layer.expert_tensors()


@pytest.mark.parametrize("format", [None, "wint2", "w8a8"])
def test_the_layer_runs_on_the_given_memory(device, format):
    source, x = pmo.nn.MoE(*SIZES, **OPTIONS), to_tensor(np.random.default_rng(0).normal(size=(9, 64)).astype("f"))
    if format:
        source.quantize(format, x if format == "w8a8" else None)
    layer = pmo.nn.MoE.from_weights(weights_of(source), *SIZES, **OPTIONS)
    given, held = source.state_dict(), layer.state_dict()
    assert given.keys() == held.keys() and ("smooth_scale" in held) == (format == "w8a8")
    assert all(held[key].data_ptr() == given[key].data_ptr() for key in held.keys() - {"smooth_scale"})
    assert_same_bits(to_numpy(layer(x)), to_numpy(source(x)))
    assert layer.w1.stop_gradient == bool(format)


def test_no_float_experts_are_made():
    class Probe(pmo.nn.MoE):
        def __init__(self, *sizes, **options):
            super().__init__(*sizes, **options)
            self.allocated = [self.w1._is_initialized(), self.w2._is_initialized()]
            self.gain = self.create_parameter([1])  # which `weights` need not hold

    assert Probe.from_weights(weights_of(pmo.nn.MoE(*SIZES).quantize("wint4")), *SIZES).allocated == [False, False]


@pytest.mark.parametrize(
    ("key", "value", "error", "message"),
    [
        ("b1", np.zeros((4, 256), "f"), ValueError, "weights holds .*b1.* but must hold"),
        ("w2", None, ValueError, "must hold .*w2"),
        ("w2", np.zeros((4, 64, 64), "f"), ValueError, r"w2 has shape \[4, 64, 64\]"),
        ("router.weight", np.zeros((64, 4), "float16"), TypeError, "router.weight is float16 but must be float32"),
        ("smooth_scale", np.ones((4, 128), "f"), ValueError, "w2 must be quantised to w8a8 or fp8"),
    ],
)
def test_weights_that_do_not_fit_are_refused(key, value, error, message):
    weights = weights_of(pmo.nn.MoE(*SIZES))
    weights.pop(key, None)
    with pytest.raises(error, match=message):
        pmo.nn.MoE.from_weights(weights if value is None else weights | {key: to_tensor(value)}, *SIZES)


def test_a_row_is_all_that_a_new_tensor_needs_to_be_sharded_and_merged(monkeypatch):
    monkeypatch.setitem(AXES, "gain", Axes(("expert", "channel", "hidden"), halves=True))
    whole = pmo.nn.MoE(*SIZES)
    whole.gain = whole.create_parameter(whole.expert_shape("gain"))
    values = to_numpy(whole.gain)
    parts = [shard(copy.deepcopy(whole), group(rank, 2), "tensor") for rank in range(2)]
    assert_same_bits(to_numpy(parts[1].gain), values[:, np.r_[64:128, 192:256]])
    assert parts[1].gain.no_sync
    whole.gain.set_value(paddle.zeros_like(whole.gain))
    set_state_dicts(whole, [part.state_dict() for part in parts])
    assert_same_bits(to_numpy(whole.gain), values)
