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
from tests.support.tensors import relative_error, rounded, to_numpy, to_tensor

with_and_without_bottom = pytest.mark.parametrize("with_bottom", [False, True])


def sample(batch, count, width, with_bottom=False, dtype="float32"):
    """The inputs, and the output's gradient."""
    rng = np.random.default_rng(0)
    shapes = [(batch, count, width), (batch, width), (batch, width + count * (count - 1) // 2)]
    x, bottom, out_grad = (rounded(rng.normal(size=shape), dtype) for shape in shapes)
    return [x, bottom] if with_bottom else [x], out_grad


def check(arrays, out_grad, mode="eager"):
    x, bottom = [*arrays, None][:2]
    outputs, gradients = differentiate(pmo.dot_interaction, arrays, [out_grad], mode=mode)
    expected = [reference.dot_interaction(x, bottom), *reference.dot_interaction_grad(x, bottom, out_grad)]
    for actual, wanted in zip(outputs + gradients, expected, strict=True):
        assert actual.dtype == x.dtype
        assert relative_error(actual, wanted) < TOLERANCE[x.dtype.name]
    np.testing.assert_array_equal(outputs[0][:, : x.shape[2]].astype("float64"), expected[0][:, : x.shape[2]])


def test_order_of_the_outputs(device):
    x = np.array([[[2], [3], [5], [7]]], "float32")
    assert to_numpy(pmo.dot_interaction(to_tensor(x))).tolist() == [[2, 6, 10, 15, 14, 21, 35]]


@with_and_without_bottom
@pytest.mark.parametrize("dtype", ALL_FLOATS)
@pytest.mark.parametrize(
    ("count", "width"),
    [(1, 8), (2, 1), (27, 128), (32, 16), (9, 328), (33, 72), (27, 13), (27, 126), (64, 138), (70, 131), (97, 8)],
)
def test_dtypes_and_sizes(device, dtype, count, width, with_bottom):
    check(*sample(7, count, width, with_bottom, dtype))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_many_samples(device, dtype):
    check(*sample(3001, 5, 16, dtype=dtype))


@with_and_without_bottom
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("batch", "width"), [(0, 8), (3, 0)])
def test_no_elements(device, batch, width, dtype, with_bottom):
    check(*sample(batch, 4, width, with_bottom, dtype))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_nan_stays_in_its_sample(device, dtype):
    (x,), out_grad = sample(5, 27, 24, dtype=dtype)
    x[2], out_grad[2] = np.nan, np.nan
    outputs, gradients = differentiate(pmo.dot_interaction, [x], [out_grad])
    for result in outputs + gradients:
        assert np.isnan(result.astype("float32")).reshape(5, -1).any(1).tolist() == [False, False, True, False, False]


@with_and_without_bottom
@pytest.mark.parametrize("mode", MODES)
def test_modes(device, mode, with_bottom):
    check(*sample(3, 5, 8, with_bottom), mode)


@with_and_without_bottom
def test_export_takes_any_batch(device, with_bottom):
    function = in_mode("loaded", pmo.dot_interaction, list(map(to_tensor, sample(3, 5, 8, with_bottom)[0])))
    arrays, _ = sample(11, 5, 8, with_bottom)
    assert relative_error(to_numpy(function(*map(to_tensor, arrays))), reference.dot_interaction(*arrays)) < 1e-6


@with_and_without_bottom
def test_finite_differences(device, with_bottom):
    arrays, out_grad = sample(2, 4, 3, with_bottom, "float64")
    for at, gradient in enumerate(differentiate(pmo.dot_interaction, arrays, [out_grad])[1]):
        assert relative_error(gradient, finite_differences(pmo.dot_interaction, arrays, [out_grad], of=at)) < 1e-9


def test_strided_and_misaligned_input(device):
    (x,), _ = sample(3, 5, 16, dtype="float16")
    for tensor in (to_tensor(x.T).T, misaligned(x)):
        assert relative_error(to_numpy(pmo.dot_interaction(tensor)), reference.dot_interaction(x)) < 5e-4


@pytest.mark.parametrize(
    ("x", "bottom", "message"),
    [
        (np.ones((2, 3, 4), "int32"), None, "x is int32"),
        (np.ones((2, 4), "float32"), None, r"x has shape \[2, 4\]"),
        (np.ones((2, 0, 4), "float32"), None, "at least one feature"),
        (np.ones((2, 3, 4), "float32"), np.ones((2, 3), "float32"), r"bottom_mlp has shape \[2, 3\]"),
        (np.ones((2, 3, 4), "float32"), np.ones((0, 4), "float32"), r"bottom_mlp must have shape \[2, 4\]"),
        (np.ones((2, 3, 4), "float32"), np.ones((2, 4), "float64"), "bottom_mlp is float64"),
    ],
)
def test_bad_arguments(device, x, bottom, message):
    with pytest.raises(ValueError, match=message):
        pmo.dot_interaction(to_tensor(x), to_tensor(bottom))


@with_and_without_bottom
def test_second_order_is_refused(device, with_bottom):
    tensors = [to_tensor(array, stop_gradient=False) for array in sample(2, 3, 4, with_bottom)[0]]
    (x_grad,) = paddle.grad([pmo.dot_interaction(*tensors)], tensors[:1], create_graph=True)
    with pytest.raises((RuntimeError, OSError), match="dot_interaction has no second-order gradient"):
        x_grad.backward()
