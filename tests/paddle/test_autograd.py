"""fused_moe in Paddle's eager autograd: hooks, views, repeated passes and higher orders."""

import gc
import weakref

import numpy as np
import paddle
import pytest
from paddle.autograd import saved_tensors_hooks

import paddle_moe_ops as pmo
from paddle_moe_ops._paddle import version
from tests.support.moe_cases import Case
from tests.support.tensors import assert_same_bits, to_numpy, to_tensor

NAMES = ("x", "w1", "w2", "topk_weights", "b1", "b2")


@pytest.fixture
def case(device):
    return Case.random(9, 32, 16, 3, 2, "float32", biases=True)


def assert_gradients(case, tensors, names, times=1):
    expected = case.check_gradients(names)
    for name in NAMES:
        if name in names:
            assert_same_bits(to_numpy(tensors[name].grad), times * expected[name])
        else:
            assert tensors[name].grad is None


@pytest.mark.parametrize("names", [NAMES, *([name] for name in NAMES), ["w1", "b2"], ["x", "topk_weights", "b1"]])
def test_each_gradient_reaches_its_input(case, names):
    tensors = case.tensors(names)
    pmo.fused_moe(**tensors).backward(to_tensor(case.y_grad))
    assert_gradients(case, tensors, names)


def test_grad_and_backward_in_turns(case):
    tensors, y_grad = case.tensors(NAMES), to_tensor(case.y_grad)
    y = pmo.fused_moe(**tensors)
    for name in ("w2", "x"):
        (found,) = paddle.grad(y, tensors[name], y_grad, retain_graph=True)
        y.backward(y_grad, retain_graph=True)
        assert_same_bits(to_numpy(found), case.solve([name])[name])
    assert_gradients(case, tensors, NAMES, times=2)


def test_a_pass_over_a_freed_graph_is_an_error(case):
    y, y_grad = pmo.fused_moe(**case.tensors(["x"])), to_tensor(case.y_grad)
    y.backward(y_grad)
    with pytest.raises(RuntimeError, match="give retain_graph=True"):
        y.backward(y_grad)


def test_hooks_on_the_result_and_on_an_input(case):
    tensors, seen = case.tensors(NAMES), []
    y = pmo.fused_moe(**tensors)
    y.register_hook(lambda gradient: gradient.scale(2))
    y.retain_grads()
    tensors["w1"].register_hook(lambda gradient: seen.append(gradient.shape))
    y.backward(to_tensor(case.y_grad))
    assert_gradients(case, tensors, NAMES, times=2)
    assert_same_bits(to_numpy(y.grad), 2 * case.y_grad)
    assert seen == [tensors["w1"].shape]


def test_a_gradient_that_is_a_view(case):
    tensors = case.tensors(NAMES)
    pmo.fused_moe(**tensors).transpose([1, 0]).backward(to_tensor(np.ascontiguousarray(case.y_grad.T)))
    assert_gradients(case, tensors, NAMES)


def test_one_tensor_as_both_weights(case):
    square = Case.random(9, 32, 32, 3, 2, "float32", gated=False)
    square.w2 = square.w1
    tensors, apart = square.tensors(["w1"]), square.solve(["w1", "w2"])
    pmo.fused_moe(**tensors | {"w2": tensors["w1"]}).backward(to_tensor(square.y_grad))
    assert_same_bits(to_numpy(tensors["w1"].grad), apart["w1"] + apart["w2"])


def test_an_input_changed_in_place_is_an_error(case):
    tensors = case.tensors(["w1"])
    y = pmo.fused_moe(**tensors)
    tensors["x"].scale_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        y.backward(to_tensor(case.y_grad))


class Packed:
    def __init__(self, tensor):
        self.values = to_numpy(tensor)


def test_hooks_hold_what_is_kept_until_the_pass_ends(case):
    tensors, packed = case.tensors(NAMES), weakref.WeakSet()

    def pack(tensor):
        packed.add(item := Packed(tensor))
        return item

    with saved_tensors_hooks(pack, lambda item: to_tensor(item.values)):
        y = pmo.fused_moe(**tensors)
    assert (18, 32) in [item.values.shape for item in packed]  # the pre-activation
    y.backward(to_tensor(case.y_grad))
    gc.collect()
    assert not packed or version.PADDLE_2  # whose node leaks them
    assert_gradients(case, tensors, NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_a_second_derivative_is_refused(case, name):
    tensors, y_grad = case.tensors([name]), to_tensor(case.y_grad)
    (gradient,) = paddle.grad(pmo.fused_moe(**tensors), tensors[name], y_grad, create_graph=True)
    assert_same_bits(to_numpy(gradient), case.solve([name])[name])
    with pytest.raises((RuntimeError, OSError), match="fused_moe has no second-order gradient"):
        gradient.square().sum().backward()


@pytest.mark.parametrize("part", ["layer", "quantised layer", "route"])
def test_a_gradient_penalty_and_jvp_are_refused(device, part):
    layer = pmo.nn.MoE(64, 64, 4, 2)
    if part == "quantised layer":
        layer.quantize("wint4")
    function = (lambda x: pmo.route(x, 2)[0]) if part == "route" else layer
    x = to_tensor(np.random.default_rng(0).standard_normal((3, 64), np.float32), stop_gradient=False)
    (x_grad,) = paddle.grad(function(x).square().sum(), x, create_graph=True)
    with pytest.raises((RuntimeError, OSError), match="has no second-order gradient"):
        x_grad.square().sum().backward()
    with pytest.raises((RuntimeError, OSError), match="has no second-order gradient"):
        paddle.incubate.autograd.jvp(function, x)


def test_python_can_walk_the_graph(case):
    node = pmo.fused_moe(**case.tensors(["x", "w2"])).grad_fn
    assert "fused_moe" in node.name()
    assert sum(earlier is not None for earlier in node.next_functions) == 2
