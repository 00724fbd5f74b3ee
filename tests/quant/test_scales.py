"""layer.quantize makes up for the shrinkage of the nearest codes. pmo.quantize does not."""

import numpy as np
import pytest

import paddle_moe_ops as pmo
from tests.quant.test_calibration import correlated
from tests.support.layer_cases import HIDDEN, Parent, expected
from tests.support.tensors import assert_same_bits, to_numpy


def gains(found, exact):
    return (found * exact).sum(1) / np.square(exact).sum(1)


@pytest.mark.parametrize("format", ["wint2", "wint2.5", "wint2.75", "trellis2", "trellis3"])
def test_only_the_scales_differ_from_least_squares(device, format):
    layer = Parent().moe
    w, nearest = to_numpy(layer.w1), pmo.quantize(layer.w1, format)
    unbiased = layer.quantize(format).expert_weights()[0]
    assert str(unbiased.data.place) == str(nearest.data.place)
    assert gains(to_numpy(nearest.dequantize()), w).mean() < 0.99
    np.testing.assert_allclose(gains(to_numpy(unbiased.dequantize()), w), 1, atol=2**-8)
    assert_same_bits(to_numpy(unbiased.to_packed()["qweight"]), to_numpy(nearest.to_packed()["qweight"]))


@pytest.mark.parametrize("format", ["wint2", "trellis2"])
def test_a_calibrated_layers_output_keeps_its_size(device, format):
    unseen = correlated(500, HIDDEN, seed=1)
    exact, found = (
        expected(Parent().moe, unseen),
        expected(Parent().moe.quantize(format, correlated(3000, HIDDEN)), unseen),
    )
    assert (found * exact).sum() / np.square(exact).sum() == pytest.approx(1, abs=0.02)
