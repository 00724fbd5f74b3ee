"""The dense product of whole models."""

import numpy as np
import paddle
import pytest

from paddle_moe_ops.ops.linear import linear
from tests.support.differentiate import MODES, differentiate
from tests.support.tensors import FLOATS, relative_error, rounded, to_numpy, to_tensor


def sample(rows, depth, columns, dtype):
    rng = np.random.default_rng(0)
    x, y_grad = (rng.standard_normal((*rows, width), np.float32) for width in (depth, columns))
    return x, rounded(rng.standard_normal((columns, depth)), dtype), y_grad


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (75, 3), (64, 1027), (531, 300)])
@pytest.mark.parametrize("rows", [(), (0,), (2,), (3,), (2, 2), (5,), (2, 270)])
def test_results_and_the_gradient_of_x(poisoned, rows, depth, columns, dtype):
    x, w, y_grad = sample(rows, depth, columns, dtype)
    y, x_grad = poisoned(lambda: [one for (one,) in differentiate(linear, [x, w], [y_grad], wanted=[0])])
    assert relative_error(y, x @ w.astype(float).T) < 1e-6
    assert relative_error(x_grad, y_grad @ w.astype(float)) < 1e-6
    np.testing.assert_array_equal(to_numpy(linear(to_tensor(x), to_tensor(w))), y)


@pytest.mark.parametrize("mode", MODES)
def test_a_weight_that_trains(mode):
    x, w, y_grad = sample((5,), 24, 7, "float16")
    (y,), (x_grad, w_grad) = differentiate(linear, [x, w], [y_grad], mode=mode)
    assert max(relative_error(y, x @ w.astype(float).T), relative_error(x_grad, y_grad @ w.astype(float))) < 1e-6
    assert relative_error(w_grad, y_grad.T @ x) < 5e-4


def test_on_each_device(device):
    x, w, _ = sample((5,), 24, 7, "float32")
    assert relative_error(to_numpy(linear(to_tensor(x), to_tensor(w))), x @ w.astype(float).T) < 1e-6


@pytest.mark.parametrize(
    ("x", "w", "message"),
    [([2, 3], [4, 5], r"must have shape \[..., 5\]"), ([2, 3], [3], r"must have shape \[N, K\]")],
)
def test_bad_shapes(x, w, message):
    with pytest.raises(ValueError, match=message):
        linear(paddle.zeros(x), paddle.zeros(w))
