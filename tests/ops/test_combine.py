import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from tests.support.differentiate import (
    ALL_FLOATS,
    MODES,
    TOLERANCE,
    differentiate,
    finite_differences,
    in_mode,
    misaligned,
)
from tests.support.tensors import assert_same_bits, relative_error, rounded, to_numpy, to_tensor


def sample(rows, width, tokens, k, dtype="float32", weights_dtype=None):
    """x, weights, index and the output's gradient. Rows have no pair, one or several; a fifth of the weights are 0."""
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(tokens, k)) * (rng.random((tokens, k)) > 0.2)
    return [
        rounded(rng.normal(size=(rows, width)), dtype),
        rounded(weights, weights_dtype or dtype),
        rng.integers(0, max(rows, 1), (tokens, k), "int32"),
        rounded(rng.normal(size=(tokens, width)), dtype),
    ]


def check(x, weights, index, out_grad, mode="eager"):
    outputs, gradients = differentiate(pmo.moe_combine, [x, weights, index], [out_grad], mode=mode)
    expected = [reference.moe_combine(x, weights, index), *reference.moe_combine_grad(x, weights, index, out_grad)]
    for actual, wanted, like in zip(outputs + gradients, expected, [x, x, weights], strict=True):
        assert actual.dtype == like.dtype
        assert relative_error(actual, wanted) < TOLERANCE[like.dtype.name]
    return outputs + gradients


@pytest.mark.parametrize("dtype", ALL_FLOATS)
@pytest.mark.parametrize("weights_dtype", [None, "float32"])
@pytest.mark.parametrize("width", [1, 35, 64, 515, 2312, 8200])
def test_dtypes_and_widths(device, dtype, weights_dtype, width):
    check(*sample(60, width, 19, 3, dtype, weights_dtype))


@pytest.mark.parametrize(
    ("rows", "width", "tokens", "k"),
    [(1, 8, 1, 1), (40000, 4, 3000, 9), (90, 8, 3, 40), (6, 8, 0, 2), (0, 8, 3, 2), (6, 0, 3, 2), (0, 8, 0, 2)],
)
def test_sizes(device, rows, width, tokens, k):
    check(*sample(rows, width, tokens, k))


@pytest.mark.parametrize("pairs_on_a_row", [2, 256, 257, 700])
def test_pairs_on_one_row_add_up_to_the_same_bits_every_time(device, pairs_on_a_row):
    x, weights, index, out_grad = sample(900, 1032, 400, 2)
    index[index == 5] = 6
    crowd = np.random.default_rng(1).permutation(800)[:pairs_on_a_row]
    index.flat[crowd], weights.flat[crowd] = 5, np.linspace(1, 2, pairs_on_a_row)
    for first, second in zip(check(x, weights, index, out_grad), check(x, weights, index, out_grad), strict=True):
        assert_same_bits(first, second)


def test_weight_of_zero_hides_a_row_of_nan(device):
    x = np.array([[np.nan] * 8, [3] * 8], "float32")
    weights, index = np.array([[0, 2]], "float32"), np.array([[0, 1]], "int32")
    (out,), (x_grad, weights_grad) = differentiate(pmo.moe_combine, [x, weights, index], [np.ones((1, 8), "float32")])
    np.testing.assert_array_equal(out, [[6] * 8])
    np.testing.assert_array_equal(x_grad, [[0] * 8, [2] * 8])
    np.testing.assert_array_equal(weights_grad, [[np.nan, 24]])


def test_index_out_of_range_is_skipped(device):
    x, weights, index, out_grad = sample(5, 16, 4, 3)
    index[:, 1], weights[:, 1] = [-1, 5, 2**31 - 1, -(2**31)], [1, np.nan, np.inf, 1]
    _, _, weights_grad = check(x, weights, index, out_grad)
    assert not weights_grad[:, 1].any()


def test_sum_is_rounded_once(device):
    x, weights = rounded([[256] * 8, [1] * 8], "bfloat16"), np.ones((1, 3), "float32")
    out = pmo.moe_combine(to_tensor(x), to_tensor(weights), to_tensor(np.array([[0, 1, 1]], "int32")))
    assert (to_numpy(out) == 258).all()


@pytest.mark.parametrize("mode", MODES)
def test_modes(device, mode):
    check(*sample(12, 8, 7, 2), mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("wanted", [0, 1])
def test_one_input_frozen(device, mode, wanted):
    *arrays, out_grad = sample(12, 8, 7, 2)
    _, (gradient,) = differentiate(pmo.moe_combine, arrays, [out_grad], wanted=[wanted], mode=mode)
    assert relative_error(gradient, reference.moe_combine_grad(*arrays, out_grad)[wanted]) < TOLERANCE["float32"]


def test_export_takes_any_number_of_tokens(device):
    function = in_mode("loaded", pmo.moe_combine, list(map(to_tensor, sample(12, 8, 7, 2)[:3])))
    arrays = sample(30, 8, 13, 2)[:3]
    assert relative_error(to_numpy(function(*map(to_tensor, arrays))), reference.moe_combine(*arrays)) < 1e-6


def test_finite_differences(device):
    *arrays, out_grad = sample(6, 3, 5, 2, "float64")
    for at, gradient in enumerate(differentiate(pmo.moe_combine, arrays, [out_grad])[1]):
        assert relative_error(gradient, finite_differences(pmo.moe_combine, arrays, [out_grad], of=at)) < 1e-9


def test_strided_and_misaligned_inputs(device):
    arrays = sample(12, 16, 7, 2)[:3]
    for tensors in ([to_tensor(array.T).T for array in arrays], map(misaligned, arrays)):
        assert relative_error(to_numpy(pmo.moe_combine(*tensors)), reference.moe_combine(*arrays)) < 1e-6


@pytest.mark.parametrize(
    ("at", "array", "message"),
    [
        (0, np.ones((6, 8), "int32"), "x is int32"),
        (0, np.ones((2, 3, 8), "float32"), r"x has shape \[2, 3, 8\]"),
        (1, np.ones((3, 2), "float16"), "combine_weights is float16"),
        (1, np.ones(6, "float32"), r"combine_weights has shape \[6\]"),
        (2, np.ones((3, 2), "int64"), "scatter_index is int64"),
        (2, np.ones((2, 3), "int32"), r"scatter_index has shape \[2, 3\].*transpose"),
    ],
)
def test_bad_arguments(device, at, array, message):
    arrays = sample(6, 8, 3, 2)[:3]
    arrays[at] = array
    with pytest.raises(ValueError, match=message):
        pmo.moe_combine(*map(to_tensor, arrays))


def test_second_order_is_refused(device):
    x, weights, index = (to_tensor(array, stop_gradient=False) for array in sample(6, 8, 3, 2)[:3])
    (x_grad,) = paddle.grad([pmo.moe_combine(x, weights, index)], [x], create_graph=True)
    with pytest.raises((RuntimeError, OSError), match="moe_combine has no second-order gradient"):
        x_grad.backward()
