"""Faults that only a GPU shows: offsets past 2^31, replayed graphs and tensors on two devices."""

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from tests.support.tensors import assert_same_bits, relative_error, rounded, to_numpy, to_tensor

WIDTH = 8192
ROWS = 2**31 // WIDTH + 64


def whole_numbers(*shape, seed=0):
    return rounded(np.random.default_rng(seed).integers(-4, 5, shape), "float16")


def tiled(pattern, rows):
    """A large tensor made on the device, whose row r is pattern[r % len(pattern)]."""
    index = (np.arange(rows, dtype="int32") % len(pattern))[:, None]
    flat = to_tensor(pattern.reshape(len(pattern), -1))
    tensor = pmo.moe_combine(flat, to_tensor(np.ones(index.shape, "float32")), to_tensor(index))
    tensor = tensor.reshape([rows, *pattern.shape[1:]]).detach()
    tensor.stop_gradient = False
    return tensor


def rows_of(tensor, start, stop):
    return to_numpy(tensor._slice(start, stop).cpu())  # numpy() alone would fetch the whole allocation


def assert_tiled(tensor, pattern):
    """Compare the first and last rows, which lie on either side of 2^31 elements."""
    assert np.prod(tensor.shape) > 2**31
    for start in (0, tensor.shape[0] - 16):
        expected = pattern[np.arange(start, start + 16) % len(pattern)]
        np.testing.assert_array_equal(rows_of(tensor, start, start + 16), expected)


@pytest.mark.parametrize("use_pad", [True, False])
def test_dispatch_past_2_to_the_31(gpu, use_pad):
    pattern = whole_numbers(7, WIDTH)
    x, scores = tiled(pattern, ROWS), to_tensor(np.ones((ROWS, 1), "float32"))
    y = pmo.moe_gate_dispatch(x, scores, None, 1, ROWS + 16 if use_pad else ROWS - 16, use_pad)[0]
    assert not rows_of(y, y.shape[0] - 16, y.shape[0]).any()
    kept = y.shape[0] - 16
    assert_tiled(y._slice(0, kept), pattern)
    (x_grad,) = paddle.grad([y], [x], [y.detach()])
    assert_tiled(x_grad._slice(0, kept), pattern)


def test_combine_past_2_to_the_31(gpu):
    pattern = whole_numbers(7, WIDTH)
    x, weights = tiled(pattern, ROWS + 16), to_tensor(np.full((ROWS, 1), 2, "float32"), stop_gradient=False)
    out = pmo.moe_combine(x, weights, to_tensor(np.arange(ROWS, dtype="int32")[:, None]))
    assert_tiled(out, 2 * pattern)
    x_grad, weights_grad = paddle.grad([out], [x, weights], [out.detach()])
    assert_tiled(x_grad._slice(0, ROWS), 4 * pattern)
    assert not rows_of(x_grad, ROWS, ROWS + 16).any()
    dots = 2 * (pattern.astype("float32") ** 2).sum(1)
    np.testing.assert_array_equal(to_numpy(weights_grad)[:, 0], dots[np.arange(ROWS) % 7])


@pytest.mark.parametrize("shape", [(WIDTH,), (WIDTH + 1,), (8, WIDTH // 8)])
def test_index_fill_past_2_to_the_31(gpu, shape):
    pattern, index = whole_numbers(7, *shape), np.array([1, -1])
    x, value = tiled(pattern, ROWS), to_tensor(np.float16(9), stop_gradient=False)
    out = pmo.index_fill(x, to_tensor(index), 1, value)
    assert_tiled(out, reference.index_fill(pattern, index, 1, 9))
    assert_tiled(paddle.grad([out], [x], [x.detach()])[0], reference.index_fill(pattern, index, 1, 0))
    out = pmo.index_fill(x, to_tensor([-1]), 0, value)
    value_grad = paddle.grad([out], [value], [x.detach()])[0]
    assert float(value_grad) == pattern[(ROWS - 1) % 7].astype("float64").sum()
    assert_tiled(pmo.index_fill_(x.detach(), to_tensor(index), 1, 5), reference.index_fill(pattern, index, 1, 5))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_dot_interaction_past_2_to_the_31(gpu, dtype):
    pattern, grad_pattern = whole_numbers(7, 32, 256).astype(dtype), whole_numbers(7, 752, seed=1).astype(dtype)
    x = tiled(pattern, ROWS)
    out = pmo.dot_interaction(x)
    expected = reference.dot_interaction(pattern)[np.arange(ROWS - 16, ROWS) % 7].astype(dtype)
    np.testing.assert_array_equal(rows_of(out, ROWS - 16, ROWS), expected)
    (x_grad,) = paddle.grad([out], [x], [tiled(grad_pattern, ROWS).detach()])
    assert_tiled(x_grad, reference.dot_interaction_grad(pattern, None, grad_pattern)[0])


def chain(x, scores, index, out_grad):
    """All four operators, and all their gradients."""
    y, weights, _, _, ids = pmo.moe_gate_dispatch(x, scores, None, 2, 12, True)
    combined = pmo.moe_combine(pmo.index_fill(y, index, 0, 0.5), weights, ids)
    out = pmo.dot_interaction(combined.reshape([8, 5, 16]))
    return [out, *paddle.grad([out], [x, scores], [out_grad])]


def test_replayed_graph_follows_new_routing(gpu):
    from paddle.device.cuda.graphs import CUDAGraph

    def inputs(seed):
        rng = np.random.default_rng(seed)
        x, scores, out_grad = (rng.normal(size=shape).astype("float32") for shape in [(40, 16), (40, 6), (8, 26)])
        return [to_tensor(x, None, False), to_tensor(scores, None, False), to_tensor([seed]), to_tensor(out_grad)]

    captured, graph = inputs(0), CUDAGraph()
    before = [to_numpy(result) for result in chain(*captured)]
    graph.capture_begin()
    results = chain(*captured)
    graph.capture_end()
    for tensor, new in zip(captured, inputs(1), strict=True):
        tensor.detach().copy_(new.detach(), True)
    graph.replay()
    for old, replayed, eager in zip(before, results, chain(*inputs(1)), strict=True):
        assert_same_bits(to_numpy(replayed), to_numpy(eager))
        assert relative_error(to_numpy(replayed), old) > 0.1
    graph.reset()


@pytest.mark.parametrize(
    ("operator", "shapes", "constants", "name"),
    [
        (pmo.moe_gate_dispatch, [(3, 8), (3, 4)], (None, 2, 2, True), "gate_logits"),
        (pmo.moe_combine, [(3, 8), (3, 2), (3, 2)], (), "scatter_index"),
        (pmo.index_fill, [(3, 8), (2,)], (0, 1), "index"),
        (pmo.dot_interaction, [(3, 2, 8), (3, 8)], (), "bottom_mlp"),
    ],
)
def test_an_input_left_on_the_cpu_is_named(gpu, operator, shapes, constants, name):
    last = to_tensor(np.ones(shapes[-1], "int32" if name.endswith("index") else "float32"), "cpu")
    with pytest.raises(ValueError, match=f"{name} is on"):
        operator(*(to_tensor(np.ones(shape, "float32")) for shape in shapes[:-1]), last, *constants)
