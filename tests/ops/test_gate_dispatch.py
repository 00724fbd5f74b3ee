import inspect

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

both_paddings = pytest.mark.parametrize("use_pad", [True, False])


def sample(tokens, width, experts, dtype="float32"):
    """Tokens, and scores of both signs."""
    rng = np.random.default_rng(0)
    return rounded(rng.normal(size=(tokens, width)), dtype), rng.normal(size=(tokens, experts)).astype("float32")


def check(x, scores, bias, k, capacity, use_pad, mode="eager", used=(True, True)):
    expected = reference.moe_gate_dispatch(x, scores, bias, k, capacity, use_pad)
    rng = np.random.default_rng(1)
    full = [rng.normal(size=output.shape).astype(output.dtype) for output in expected[:2]]
    cotangents = [cotangent if use else None for cotangent, use in zip(full, used, strict=True)]
    arrays, constants = ([x, scores], [None]) if bias is None else ([x, scores, bias], [])
    outputs, (x_grad, scores_grad) = differentiate(
        pmo.moe_gate_dispatch, arrays, cotangents, *constants, k, capacity, use_pad, wanted=[0, 1], mode=mode
    )
    for actual, wanted in zip(outputs, expected[:5], strict=True):
        assert actual.dtype == wanted.dtype
        np.testing.assert_array_equal(actual.astype("float64"), wanted.astype("float64"), strict=True)
    zeroed = [cotangent.astype("float64") * use for cotangent, use in zip(full, used, strict=True)]
    expected_grads = reference.moe_gate_dispatch_grad(expected, *zeroed)
    assert x_grad.dtype == x.dtype
    assert relative_error(x_grad, expected_grads[0]) < TOLERANCE[x.dtype.name]
    np.testing.assert_array_equal(scores_grad, expected_grads[1].astype("float32"), strict=True)
    return expected


@pytest.mark.parametrize(
    ("use_pad", "rows", "weights", "scatter_index"),
    [
        (True, [2, 3, 1, 3, 4, 2], [[0.6, 0], [0.5, 0.3], [0.7, 0.2], [0.5, 0]], [[2, 0, 1, 4], [0, 5, 3, 0]]),
        (False, [1, 2, 0, 1, 3, 0, 2, 4], [[0.6, 0.3], [0.5, 0.3], [0, 0.2], [0.5, 0]], [[3, 1, 0, 7], [0, 6, 4, 0]]),
    ],
)
def test_worked_example(device, use_pad, rows, weights, scatter_index):
    scores = np.array([[0.3, 0.6, 0.1], [0.5, 0.2, 0.3], [0.7, 0.2, 0.1], [0.1, 0.4, 0.5]], "float32")
    outputs = check(np.array([[1], [2], [3], [4]], "float32"), scores, None, 2, 2, use_pad)
    assert outputs.y.ravel().tolist() == rows
    assert_same_bits(outputs.combine_weights, np.array(weights, "float32"))
    assert outputs.scatter_index.tolist() == scatter_index
    assert outputs.expert_offset.tolist() == [3, 6, 8]
    assert outputs.expert_id.tolist() == [[1, 0], [0, 2], [0, 1], [2, 1]]


def test_has_paddles_parameter_names():
    names = list(inspect.signature(pmo.moe_gate_dispatch).parameters)
    assert names == ["x", "gate_logits", "corr_bias", "k", "capacity", "use_pad", "name"]


@both_paddings
@pytest.mark.parametrize("dtype", ALL_FLOATS)
@pytest.mark.parametrize("width", [1, 6, 36, 264])
def test_dtypes_and_widths(device, dtype, width, use_pad):
    kept = check(*sample(37, width, 7, dtype), None, 3, 16, use_pad).kept
    assert kept.any() and not kept.all()


@both_paddings
@pytest.mark.parametrize(
    ("tokens", "experts", "k", "capacity"),
    [(1, 1, 1, 1), (3, 1024, 32, 2), (50, 5, 5, 49), (700, 60, 1, 9), (3001, 61, 6, 290), (9, 3, 2, 5000)],
)
def test_sizes(device, tokens, experts, k, capacity, use_pad):
    check(*sample(tokens, 8, experts), None, k, capacity, use_pad)


@both_paddings
@pytest.mark.parametrize(("width", "k"), [(2500, 4), (2500, 2), (2501, 4)])
def test_more_tokens_than_shared_memory_holds(gpu, width, k, use_pad):
    check(*sample(2700, width, 9), None, k, 300 * k, use_pad)


@both_paddings
@pytest.mark.parametrize(("tokens", "width"), [(0, 8), (5, 0)])
def test_no_elements(device, tokens, width, use_pad):
    check(*sample(tokens, width, 4), None, 2, 3, use_pad)


@both_paddings
def test_ties_put_all_tokens_on_the_first_experts(device, use_pad):
    x, scores = sample(300, 8, 6)
    outputs = check(x, np.zeros_like(scores), None, 2, 100, use_pad)
    assert outputs.expert_offset.tolist() == [300, 600, 600, 600, 600, 600]


def test_bias_steers_the_choice_only(device):
    x, scores = sample(20, 8, 5)
    outputs = check(x, scores, np.array([-50, -50, -50, -20, -50], "float32"), 2, 20, True)
    assert_same_bits(outputs.combine_weights[:, 0], scores[:, 3])


def test_scores_that_are_not_finite_get_distinct_experts(device):
    x, scores = sample(6, 8, 5)
    scores[0], scores[1], scores[2], scores[3, 1] = np.nan, -np.inf, np.inf, np.nan
    assert check(x, scores, None, 3, 6, True).expert_id[:3].tolist() == [[0, 1, 2]] * 3


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("used", [(True, True), (True, False), (False, True)])
def test_modes(device, mode, used):
    bias = np.linspace(-1, 1, 5, dtype="float32") if used[0] else None
    check(*sample(11, 8, 5), bias, 2, 4, used[1], mode, used)


def only_rows(x, scores):
    return pmo.moe_gate_dispatch(x, scores, None, 2, 4, True)[0]


@pytest.mark.parametrize("mode", MODES)
def test_output_dropped_inside_the_graph(mode):
    x, scores = sample(11, 8, 5)
    expected = reference.moe_gate_dispatch(x, scores, None, 2, 4, True)
    _, (x_grad, scores_grad) = differentiate(only_rows, [x, scores], [expected.y], mode=mode)
    np.testing.assert_array_equal(x_grad, x * expected.kept.sum(1, keepdims=True))
    np.testing.assert_array_equal(scores_grad, np.zeros_like(scores))


def test_export_takes_any_number_of_tokens(device):
    function = in_mode("loaded", pmo.moe_gate_dispatch, list(map(to_tensor, sample(4, 8, 5))), None, 2, 4, False)
    x, scores = sample(13, 8, 5)
    y = function(to_tensor(x), to_tensor(scores))[0]
    assert_same_bits(to_numpy(y), reference.moe_gate_dispatch(x, scores, None, 2, 4, False).y)


@both_paddings
def test_finite_differences_with_zero_and_negative_scores(device, use_pad):
    rng = np.random.default_rng(0)
    x, scores = rng.normal(size=(5, 2)), -rng.permuted(np.tile(np.arange(3, dtype="float32"), (5, 1)), axis=1)
    cotangents = [rng.normal(size=(9 if use_pad else 10, 2)), rng.normal(size=(5, 2)).astype("float32")]
    call = (pmo.moe_gate_dispatch, [x, scores], cotangents, None, 2, 3, use_pad)
    for at, gradient in enumerate(differentiate(*call)[1]):
        assert gradient.any()
        assert relative_error(gradient, finite_differences(*call, of=at)) < 1e-9


def test_gradient_is_summed_in_float32(device):
    x, scores = sample(1, 8, 32, "bfloat16")
    y_grad = rounded(np.ones((32, 8)), "bfloat16")
    y_grad[np.argmax(scores)] = 256  # to which bfloat16 cannot add 1
    _, (x_grad, _) = differentiate(pmo.moe_gate_dispatch, [x, scores], [y_grad], None, 31, 1, True)
    assert (x_grad == 286).all()


def test_strided_and_misaligned_inputs(device):
    x, scores = sample(9, 16, 4)
    expected = reference.moe_gate_dispatch(x, scores, None, 2, 4, True).y
    for tensors in ([to_tensor(x.T).T, to_tensor(scores.T).T], [misaligned(x), misaligned(scores)]):
        assert_same_bits(to_numpy(pmo.moe_gate_dispatch(*tensors, None, 2, 4, True)[0]), expected)


def test_trainable_bias_does_not_stop_backward(device):
    source = to_tensor(sample(4, 8, 4)[1], stop_gradient=False)
    scores = source * 2
    outputs = pmo.moe_gate_dispatch(to_tensor(np.ones((4, 8), "float32")), scores, scores.mean(0), 4, 4, True)
    assert all(output.stop_gradient for output in outputs[2:])
    outputs[1].backward()
    np.testing.assert_array_equal(to_numpy(source.grad), np.full((4, 4), 2))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": 0}, ValueError, "k is 0"),
        ({"k": 5}, ValueError, "k is 5 but must be at most the 4 experts"),
        ({"k": 2.0}, TypeError, "k is 2.0"),
        ({"capacity": 0}, ValueError, "capacity is 0"),
        ({"capacity": 2**30}, ValueError, r"experts \* capacity is"),
        ({"use_pad": "yes"}, TypeError, "use_pad is 'yes'"),
        ({"x": [1.0]}, TypeError, "x is a list"),
        ({"x": np.ones((3, 8), "int32")}, ValueError, "x is int32"),
        ({"x": np.ones((1, 3, 8), "float32")}, ValueError, r"x has shape \[1, 3, 8\]"),
        ({"gate_logits": np.ones((3, 4), "float16")}, ValueError, "gate_logits is float16"),
        ({"gate_logits": np.ones((2, 4), "float32")}, ValueError, r"gate_logits has shape \[2, 4\]"),
        ({"gate_logits": np.ones((3, 1025), "float32")}, ValueError, "1025 experts"),
        ({"corr_bias": np.ones(3, "float32")}, ValueError, r"corr_bias has shape \[3\]"),
        ({"corr_bias": np.ones(0, "float32")}, ValueError, r"corr_bias has shape \[0\]"),
        ({"corr_bias": np.ones(4, "float64")}, ValueError, "corr_bias is float64"),
    ],
)
def test_bad_arguments(device, change, error, message):
    x, scores = sample(3, 8, 4)
    arguments = {"x": x, "gate_logits": scores, "corr_bias": None, "k": 2, "capacity": 2, "use_pad": True} | change
    arguments = {key: to_tensor(value) if isinstance(value, np.ndarray) else value for key, value in arguments.items()}
    with pytest.raises(error, match=message):
        pmo.moe_gate_dispatch(**arguments)


def test_bad_shape_in_a_static_graph(device):
    tensors = [to_tensor(np.ones(3, "float32")), to_tensor(np.ones((3, 4), "float32"))]
    with pytest.raises(ValueError, match=r"x has shape \[3\]"):
        in_mode("full_graph", pmo.moe_gate_dispatch, tensors, None, 2, 2, True)(*tensors)


def test_second_order_is_refused(device):
    x, scores = (to_tensor(array, stop_gradient=False) for array in sample(3, 8, 4))
    y = pmo.moe_gate_dispatch(x, scores, None, 2, 2, True)[0]
    (x_grad,) = paddle.grad([y * y], [x], create_graph=True)
    with pytest.raises((RuntimeError, OSError), match="moe_gate_dispatch has no second-order gradient"):
        x_grad.backward()
