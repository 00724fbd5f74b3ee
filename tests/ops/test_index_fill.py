import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from tests.support.differentiate import (
    ALL_FLOATS,
    MODES,
    STATIC_MODES,
    differentiate,
    finite_differences,
    in_mode,
    misaligned,
)
from tests.support.tensors import assert_same_bits, relative_error, rounded, to_numpy, to_tensor

DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", *ALL_FLOATS, "complex64", "complex128")
INDEX = np.array([3, -1, 0, 3])


def sample(shape, dtype="float32", seed=0):
    """Small whole numbers, whose sums are exact in any order."""
    real, imaginary = np.random.default_rng(seed).integers(-9, 9, (2, *shape))
    return rounded(real + 1j * imaginary if dtype.startswith("complex") else real, dtype)


def with_tensor_value(x, index, value, axis):
    return pmo.index_fill(x, index, axis, value)


def check(shape, index, axis, dtype="float32", mode="eager"):
    """Both forms, with a number and with a tensor as the value, and every gradient."""
    x, out_grad, value = sample(shape, dtype), sample(shape, dtype, 1), rounded(77, dtype)
    expected = reference.index_fill(x, index, axis, value)
    x_grad, value_grad = reference.index_fill_grad(index, axis, out_grad)
    by_number = differentiate(pmo.index_fill, [x, index], [out_grad], axis, 77, wanted=[0], mode=mode)
    by_tensor = differentiate(with_tensor_value, [x, index, value], [out_grad], axis, wanted=[0, 2], mode=mode)
    for outputs, gradients in (by_number, by_tensor):
        assert_same_bits(outputs[0], expected)
        assert_same_bits(gradients[0], x_grad)
    assert_same_bits(by_tensor[1][1], rounded(value_grad, dtype))
    tensor = to_tensor(x)
    assert pmo.index_fill_(tensor, to_tensor(index), axis, 77) is tensor
    assert_same_bits(to_numpy(tensor), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "axis"), [((3, 5, 32), 1), ((7, 48), -1), ((9, 7, 3), -2), ((37,), 0)])
def test_dtypes_and_layouts(device, dtype, shape, axis):
    check(shape, INDEX, axis, dtype)


@pytest.mark.parametrize("index_dtype", ["int32", "int64"])
@pytest.mark.parametrize(
    ("shape", "axis", "count"),
    [((301, 520), 0, 70), ((301, 520), 1, 130), ((301, 523), 1, 130), ((600001,), 0, 9), ((2, 50001, 3), 1, 40000)],
)
def test_large(device, shape, axis, count, index_dtype):
    check(shape, np.random.default_rng(2).integers(-shape[axis], shape[axis], count, index_dtype), axis)


@pytest.mark.parametrize("index", [[], [5, -6, 2**31, 2**32 + 1, 2**63 - 1, -(2**63)], [-5, 4, 7]])
def test_empty_index_and_entries_out_of_range(device, index):
    check((3, 5, 4), np.array(index, "int64"), 1)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0)])
def test_no_elements(device, shape):
    check(shape, INDEX, 1)


@pytest.mark.parametrize("mode", MODES)
def test_modes(device, mode):
    check((3, 5, 4), INDEX, 1, mode=mode)


@pytest.mark.parametrize(
    ("dtype", "value", "expected"),
    [
        ("int64", 2**53 + 1, 2**53 + 1),
        ("int64", -(2**63), -(2**63)),
        ("float64", 0.1, 0.1),
        ("float64", 0.0, 0.0),
        ("float64", -0.0, -0.0),
        ("float32", np.nan, np.nan),
        ("complex128", 0.1 - 0.3j, 0.1 - 0.3j),
        ("complex64", 2, 2),
        ("bfloat16", np.float32(0.1), 0.1),
        ("float16", 1e6, np.inf),
        ("int32", -2.7, -2),
        ("uint8", 300, 44),
        ("bool", 0.5, True),
        ("int8", True, 1),
    ],
)
def test_values_arrive_exactly(device, dtype, value, expected):
    out = pmo.index_fill(to_tensor(sample((1,), dtype)), to_tensor([0]), 0, value)
    assert_same_bits(to_numpy(out), rounded([expected], dtype))


@pytest.mark.parametrize("mode", STATIC_MODES)
@pytest.mark.parametrize(("dtype", "value"), [("int64", 2**53 + 1), ("float64", 0.1)])
def test_values_survive_static_graphs(mode, dtype, value):
    tensors = [to_tensor(np.zeros(2, dtype)), to_tensor([1])]
    assert to_numpy(in_mode(mode, pmo.index_fill, tensors, 0, value)(*tensors)).tolist() == [0, value]


def test_tensor_value_of_another_dtype(device):
    x, value = sample((5,), "float64"), np.array(2.5, "float32")
    (out,), (_, value_grad) = differentiate(with_tensor_value, [x, INDEX, value], [np.ones(5)], 0)
    assert out[3] == 2.5
    assert_same_bits(value_grad, np.array(3, "float32"))


def test_axis_may_come_before_index(device):
    x = sample((3, 5))
    for function in (pmo.index_fill, pmo.index_fill_):
        out = function(to_tensor(x), np.int64(1), to_tensor(INDEX), 2)
        assert_same_bits(to_numpy(out), reference.index_fill(x, INDEX, 1, 2))


@pytest.mark.parametrize("dtype", ["bool", "int32", "int64", "float32", "float64"])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_equals_paddles_own(dtype, axis):
    x, index = to_tensor(sample((4, 5, 6), dtype)), to_tensor(INDEX)
    assert_same_bits(to_numpy(pmo.index_fill(x, index, axis, 1)), to_numpy(paddle.index_fill(x, index, axis, 1)))


def test_finite_differences(device):
    call = (with_tensor_value, [sample((2, 5), "float64"), INDEX, np.array(0.3)], [sample((2, 5), "float64", 1)], 1)
    for at, gradient in zip([0, 2], differentiate(*call)[1], strict=True):
        assert relative_error(gradient, finite_differences(*call, of=at)) < 1e-9


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1), "number"])
def test_second_order(device, used, in_place):
    shapes = [(3, 5), (), (3, 5)]
    x, value, out_grad = (to_tensor(sample(shape), stop_gradient=False) for shape in shapes)
    directions = [sample((3, 5), seed=1), np.array(7, "float32")]
    filler, used = (2, (0,)) if used == "number" else (value, used)
    out = (pmo.index_fill_ if in_place else pmo.index_fill)(x * 1, to_tensor(INDEX), 1, filler)
    gradients = paddle.grad([out], [[x, value][at] for at in used], [out_grad], create_graph=True)
    (second,) = paddle.grad(gradients, [out_grad], [to_tensor(directions[at]) for at in used])
    x_direction, value_direction = (direction * (at in used) for at, direction in enumerate(directions))
    np.testing.assert_array_equal(to_numpy(second), reference.index_fill(x_direction, INDEX, 1, value_direction))


def test_strided_and_misaligned_inputs(device):
    x = sample((6, 16))
    for tensor in (to_tensor(x.T).T, misaligned(x)):
        for function in (pmo.index_fill, pmo.index_fill_):
            out = function(tensor, to_tensor(np.repeat(INDEX, 2))[::2], 0, 77)
            assert_same_bits(to_numpy(out), reference.index_fill(x, INDEX, 0, 77))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("where", [np.s_[1:, ::2], np.s_[2:7], np.s_[:, 3]])
def test_in_place_writes_through_a_view(device, where, dtype):
    array = sample((8, 6), dtype)
    base = to_tensor(array)
    view = base[where]
    if not view._is_shared_buffer_with(base):
        pytest.skip("this Paddle copies slices")
    pmo.index_fill_(view, to_tensor(INDEX), 0, 77)
    array[where][INDEX] = 77
    assert_same_bits(to_numpy(base), array)


def fill_a_result_in_place(x, index, transposed):
    doubled = (x * 2).T if transposed else x * 2
    pmo.index_fill_(doubled, index, 0, 77)
    return doubled


def check_gradient_in_place(mode, transposed):
    x, out_grad = sample((5, 5)), sample((5, 5), seed=1)
    turn = np.transpose if transposed else np.asarray
    (out,), (x_grad,) = differentiate(fill_a_result_in_place, [x, INDEX], [out_grad], transposed, mode=mode)
    np.testing.assert_array_equal(out, reference.index_fill(turn(x * 2), INDEX, 0, 77))
    np.testing.assert_array_equal(x_grad, turn(2 * reference.index_fill(out_grad, INDEX, 0, 0)))


@pytest.mark.parametrize("transposed", [False, True])
def test_gradient_in_place(device, transposed):
    check_gradient_in_place("eager", transposed)


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("transposed", [False, True])
def test_gradient_in_place_in_a_static_graph(mode, transposed):
    check_gradient_in_place(mode, transposed)


def test_in_place_on_a_leaf_is_refused_and_changes_nothing(device):
    x = to_tensor(sample((5,)), stop_gradient=False)
    with pytest.raises(ValueError, match="x is a leaf"):
        pmo.index_fill_(x, to_tensor(INDEX), 0, 77)
    assert_same_bits(to_numpy(x), sample((5,)))
    with paddle.no_grad():
        pmo.index_fill_(x, to_tensor(INDEX), 0, 77)
    assert to_numpy(x)[0] == 77 and not x.stop_gradient


def test_in_place_on_a_constant_gives_the_value_its_gradient(device):
    x, value = to_tensor(sample((5,))), to_tensor(np.float32(2), stop_gradient=False)
    pmo.index_fill_(x, to_tensor(INDEX), 0, value)
    assert float(paddle.grad([x], [value], [to_tensor(np.ones(5, "float32"))])[0]) == 3


@pytest.mark.parametrize("grad_enabled", [True, False])
def test_in_place_change_of_a_saved_tensor_is_noticed(device, grad_enabled):
    saved = to_tensor(sample((1, 5, 2)), stop_gradient=False) * 2
    out = pmo.dot_interaction(saved)
    with paddle.set_grad_enabled(grad_enabled):
        pmo.index_fill_(saved, to_tensor(INDEX), 1, 77)
    with pytest.raises((RuntimeError, OSError), match="inplace"):
        out.backward()


@pytest.mark.parametrize("function", [pmo.index_fill, pmo.index_fill_])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"axis": 2}, ValueError, "axis is 2 but must be from -2 to 1"),
        ({"axis": 0.0}, TypeError, "axis is 0.0"),
        ({"x": np.array(1.0)}, ValueError, r"x has shape \[\]"),
        ({"index": [0]}, TypeError, "index is a list"),
        ({"index": [0]}, ValueError, "index is a list"),
        ({"axis": 0.0}, ValueError, "axis is 0.0"),
        ({"index": np.array([True])}, ValueError, "index is bool"),
        ({"index": np.array([[0]])}, ValueError, r"index has shape \[1, 1\]"),
        ({"value": "1"}, TypeError, "value is '1'"),
        ({"value": 1j}, TypeError, "must be real"),
        ({"value": np.nan}, ValueError, "must be finite"),
        ({"value": np.ones(2, "int32")}, ValueError, r"value has shape \[2\]"),
    ],
)
def test_bad_arguments(device, function, change, error, message):
    arguments = {"x": sample((3, 5), "int32"), "index": INDEX, "axis": 1, "value": 1} | change
    arguments = {key: to_tensor(value) if isinstance(value, np.ndarray) else value for key, value in arguments.items()}
    with pytest.raises(error, match=message):
        function(**arguments)
