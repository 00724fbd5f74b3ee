"""Several backward passes over one graph. Where Paddle would crash, the second is an error."""

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops.distributed.collectives import apply_linear
from tests.support.moe_cases import Case
from tests.support.tensors import assert_same_bits, to_numpy, to_tensor


def filled_in_place(x):
    return [pmo.index_fill_(x * 2, to_tensor([1]), 0, 7)] * 2


def exchanged(x):
    return apply_linear(lambda rows: rows * 2, lambda rows: rows * 2, x * 1, x * 1)


@pytest.mark.parametrize(("function", "name"), [(filled_in_place, "index_fill_"), (exchanged, "a sharded layer")])
def test_only_paddle_grad_can_be_repeated(function, name):
    x = to_tensor(np.ones(3, np.float32), stop_gradient=False)
    first, second = function(x)
    for y in (first, second, first):
        assert to_numpy(paddle.grad(y, x, retain_graph=True)[0])[0] == 2
    first.backward(retain_graph=True)
    assert to_numpy(x.grad)[0] == 2
    with pytest.raises((RuntimeError, OSError), match=f"has already passed through {name}"):
        second.backward()


def test_fused_moe_allows_any_number(device):
    case = Case.random(9, 32, 16, 3, 2, "float32", biases=True)
    tensors, expected = case.tensors(["x"]), case.solve(["x"])["x"]
    y = pmo.fused_moe(**tensors)
    for _ in range(2):
        y.backward(to_tensor(case.y_grad), retain_graph=True)
    assert_same_bits(to_numpy(tensors["x"].grad), 2 * expected)


def leaf(*shape):
    return to_tensor(np.ones(shape, np.float32), stop_gradient=False)


OPERATORS = {
    "route": lambda: pmo.route(leaf(4, 8), 2)[0],
    "moe_gate_dispatch": lambda: pmo.moe_gate_dispatch(leaf(4, 8), leaf(4, 4), None, 2, 4, True)[0],
    "moe_combine": lambda: pmo.moe_combine(leaf(4, 8), leaf(2, 2), to_tensor(np.int32([[0, 1], [2, 3]]))),
    "index_fill": lambda: pmo.index_fill(leaf(4, 8), to_tensor([1]), 0, 7),
    "dot_interaction": lambda: pmo.dot_interaction(leaf(2, 3, 8), leaf(2, 8)),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_a_pass_over_a_freed_graph_is_an_error(device, name):
    y = OPERATORS[name]()
    y_grad = to_tensor(np.ones(y.shape, np.float32))
    y.backward(y_grad)
    with pytest.raises(RuntimeError, match="give retain_graph=True"):
        y.backward(y_grad)
