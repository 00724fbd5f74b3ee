"""Seeded random calls of fused_moe, in poisoned memory, against the reference. docs/testing.md says how to run more."""

from pathlib import Path

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from paddle_moe_ops._paddle import calls
from tests.support import hooks
from tests.support.differentiate import misaligned
from tests.support.gradient_problems import Problem
from tests.support.moe_cases import TOLERANCE, Case, assert_close, rounding_slack
from tests.support.random_layers import random_layer
from tests.support.tensors import rounded, to_numpy, to_tensor


def solve(layer):
    """The result, then the wanted gradients."""
    problem = layer.problem
    tensors = problem.tensors(layer.wanted)
    if name := layer.misaligned:
        tensors[name] = misaligned(problem.inputs[name])
        tensors[name].stop_gradient = name not in layer.wanted
    out_dtype = problem.y_grad.dtype.name if "x_scale" in tensors else None
    with hooks.forced_plan(**layer.plan):
        y = pmo.fused_moe(**tensors, activation=problem.activation, out_dtype=out_dtype)
        leaves = [tensors[name] for name in layer.wanted]
        grads = paddle.grad(y, leaves, to_tensor(problem.y_grad)) if leaves else []
    return [to_numpy(result) for result in (y, *grads)]


def reference_arguments(problem):
    arguments = problem.reference_arguments()
    mask, count = arguments.pop("expert_mask", None), arguments.pop("num_tokens", [None])[0]
    return arguments | {"topk_ids": reference.local_ids(arguments["topk_ids"], len(arguments["w1"]), mask, count)}


def check_routing_gradient(actual, expected, y, y_grad, weights, live):
    """Each element is y_grad . result, and may cancel by chance. So few are held to what such products usually give."""
    assert not actual[~live].any()
    if live.any():
        usual = np.sqrt(live.sum() * np.mean(y_grad.astype(float) ** 2)) * np.linalg.norm(y)
        usual /= np.linalg.norm(np.where(live, weights, 0).sum(-1))
        size = max(np.linalg.norm(expected), usual)
        assert np.linalg.norm(actual - expected) <= TOLERANCE[y_grad.dtype.name] * size


def test_layer(device, poisoned, case_seed):
    layer = random_layer(case_seed)
    print(layer)
    y, *grads = poisoned(lambda: solve(layer))

    arguments, y_grad = reference_arguments(layer.problem), layer.problem.y_grad
    forward, tolerance = arguments | {"out_dtype": y_grad.dtype}, TOLERANCE[y_grad.dtype.name]
    expected_y = reference.fused_moe(**forward)
    assert y.dtype == y_grad.dtype
    assert_close(y, expected_y, tolerance, rounding_slack(forward))

    expected = reference.fused_moe_grad(**arguments, y_grad=y_grad) if grads else {}
    for name, actual in zip(layer.wanted, grads, strict=True):
        print("the gradient of", name)
        assert (actual.shape, actual.dtype) == (arguments[name].shape, arguments[name].dtype)
        if name == "topk_weights":
            live = arguments["topk_ids"] >= 0
            check_routing_gradient(actual, expected[name], expected_y, y_grad, arguments[name], live)
        else:  # token by token, or expert by expert
            rows = (-1, actual.shape[-1]) if name == "x" else (len(actual), -1)
            assert_close(actual.reshape(rows), expected[name].reshape(rows), tolerance)


def test_a_routing_gradient_of_four_values(device):
    """A random case in which rounding the activation's gradient to bfloat16 goes past the tolerance."""
    saved = dict(np.load(Path(__file__).parents[2] / "data/few_pairs.npz"))
    y_grad, saved["x"] = rounded(saved.pop("y_grad"), "bfloat16"), rounded(saved["x"], "bfloat16")
    for name, shape in ("w1", (2, 64, 128)), ("w2", (2, 128, 64)):
        saved[name] = pmo.QuantizedWeight("wint4", shape, to_tensor(saved[name]))
    problem = Problem(saved, y_grad, "silu")
    problem.check({"topk_weights": problem.solve(["x", "topk_weights"])["topk_weights"]})


@pytest.mark.parametrize("byte", [0xFF, 0x7F])
def test_the_poison_reaches_outputs_and_scratch(device, byte):
    case = Case.random(tokens=50, hidden=128, intermediate=64)
    case.ids[1:] = -1  # these pairs leave their rows of the pre-activation unwritten
    tensors = map(to_tensor, (case.x, case.w1.values, case.w2.values, case.weights, case.ids))
    hooks.poison(byte)
    try:
        _, preactivation = calls.call("pmo_fused_moe", *tensors, *[None] * 6, 0, [], [], 0, 1, [])
    finally:
        scratch_bytes = hooks.poison(None)
    assert (to_numpy(preactivation).view(np.uint8) == byte).all(-1).tolist() == [False] * 2 + [True] * 98
    assert scratch_bytes >= 2 * 64 * 2  # at least the activations of the two pairs
