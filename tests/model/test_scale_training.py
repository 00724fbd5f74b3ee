"""The steps that train a weight's column scales. tests/cli/test_bits.py has their effect on a model."""

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops.model.calibrating.scale_training import RATE, _Scales
from paddle_moe_ops.quant.scales import column_scales

GRADIENTS = np.random.default_rng(0).standard_normal((5, 2, 64), np.float32)


def moves(gradients, format="trellis2"):
    """How far the logarithm of each scale has gone."""
    weight = pmo.quantize(np.random.default_rng(1).standard_normal((2, 64, 64), np.float32), format)
    weight = weight.to(paddle.CPUPlace())
    first, scales = column_scales(weight), _Scales(weight)
    for gradient in gradients:
        scales.logs.backward(paddle.to_tensor(gradient, place=scales.logs.place))
        scales.step(RATE, 512)
    return np.log(column_scales(weight) / first)


def test_a_window_with_a_huge_gradient_counts_like_the_others():
    loud = GRADIENTS * np.float32([1, 1024, 1, 1, 1])[:, None, None]
    np.testing.assert_array_equal(moves(loud), moves(GRADIENTS))


def test_a_scale_moves_against_its_gradient_and_hardly_for_a_faint_one():
    gradient = np.ones((2, 64), np.float32)
    gradient[1], gradient[0, 0] = -1, 1e-3
    moved = moves([gradient])
    assert (moved[0, 1:] < 0).all()
    assert (moved[1] > 0).all()
    assert abs(moved[0, 0]) < 0.01 * abs(moved[0, 1])


def test_a_finer_format_takes_smaller_steps():
    sizes = [np.abs(moves(GRADIENTS, format)).mean() for format in ("wint2", "trellis2", "trellis3", "trellis4")]
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[-1] > 0


@pytest.mark.parametrize("format", ["wint2", "trellis3"])
def test_no_gradient_moves_nothing(format):
    assert not moves(0 * GRADIENTS, format).any()
