"""Seeded random calls of fused_moe, in poisoned memory, against the reference. docs/testing.md says how to run more."""

from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops._paddle import calls
from tests.support import hooks
from tests.support.differentiate import misaligned
from tests.support.moe_cases import TOLERANCE, Case, assert_close
from tests.support.random_layers import random_layer
from tests.support.tensors import rounded, to_numpy, to_tensor


def solve(layer):
    """The result, then the wanted gradients."""
    tensors = {}
    if name := layer.misaligned:
        tensors[name] = misaligned(layer.case.inputs[name])
        tensors[name].stop_gradient = name not in layer.wanted
    with hooks.forced_plan(**layer.plan):
        return list(layer.case.solve(layer.wanted, **tensors).values())


def check_routing_gradient(actual, expected, y, y_grad, weights, live):
    """Each element is y_grad . result, and may cancel by chance. So few are held to what such products usually give."""
    assert not actual[~live].any()
    if live.any():
        usual = np.sqrt(live.sum() * np.mean(y_grad.astype(float) ** 2)) * np.linalg.norm(y)
        usual /= np.linalg.norm(np.where(live, weights, 0).sum(-1))
        size = max(np.linalg.norm(expected), usual)
        assert np.linalg.norm(actual - expected) <= TOLERANCE[y_grad.dtype.name] * size


@pytest.mark.parametrize("sort", ["small", *(pytest.param(sort, marks=pytest.mark.slow) for sort in ("plain", "any"))])
def test_layer(device, poisoned, case_seed, sort):
    layer = random_layer(case_seed, sort)
    print(layer)
    y, *grads = poisoned(lambda: solve(layer))
    case = layer.case
    case.compare(y)

    arguments, expected = case.reference_arguments(), case.expected_gradients() if grads else {}
    for name, actual in zip(layer.wanted, grads, strict=True):
        print("the gradient of", name)
        given = attrgetter(name)(case)
        assert (actual.shape, actual.dtype) == (given.shape, given.dtype)
        if name == "topk_weights":
            live = (arguments["topk_ids"] >= 0) & (arguments["topk_ids"] < len(arguments["w1"]))
            check_routing_gradient(actual, expected[name], case.expected(), case.y_grad, arguments[name], live)
        else:  # token by token, or expert by expert
            rows = (-1, actual.shape[-1]) if name == "x" else (len(actual), -1)
            assert_close(actual.reshape(rows), expected[name].reshape(rows), TOLERANCE[case.dtype])


@pytest.mark.parametrize("tokens", [1, 5, 37, 531])
@pytest.mark.parametrize(
    ("hidden", "intermediate", "dtype", "w1_kind", "w2_kind"),
    [
        (75, 37, "float32", "plain", "plain"),
        (75, 37, "float16", "plain", "plain"),
        (208, 80, "bfloat16", "plain", "plain"),
        (192, 64, "bfloat16", "wint2", "wint2-float-permuted"),
        (64, 192, "float16", "wint2.5", "wint2.75"),
        (64, 37, "float32", "wint2-float", "plain"),
        (64, 37, "bfloat16", "wint2.75", "plain"),
        (75, 64, "bfloat16", "plain", "wint2.5"),
        (192, 37, "bfloat16", "trellis2.5-bytes", "plain"),
        (75, 192, "float32", "plain", "trellis3-bytes"),
        (192, 64, "bfloat16", "wint4", "wint8-64-float32"),
        (64, 192, "float16", "wint8", "wint4-128-float32"),
        (192, 37, "bfloat16", "wint8-128-bfloat16", "plain"),
        (75, 192, "float32", "plain", "wint4-64-float16"),
        (192, 64, "bfloat16", "w8a8", "fp8"),
        (64, 192, "float16", "fp8", "w8a8"),
        (64, 37, "float32", "w8a8", "plain"),
        (75, 64, "bfloat16", "plain", "fp8"),
    ],
)
def test_every_tile_is_ragged(device, tokens, hidden, intermediate, dtype, w1_kind, w2_kind):
    case = Case.random(tokens, hidden, intermediate, 3, 3, dtype, kind=w1_kind, w2_kind=w2_kind, biases=True)
    case.topk_ids.flat[1::4] = np.resize([-1, 3], case.topk_ids.flat[1::4].shape)
    case.check()
    case.safe_from_cancelling().check_gradients()


def test_a_routing_gradient_of_four_values(device):
    """A random case in which rounding the activation's gradient to bfloat16 goes past the tolerance."""
    saved = dict(np.load(Path(__file__).parents[2] / "data/few_pairs.npz"))
    y_grad, saved["x"] = rounded(saved.pop("y_grad"), "bfloat16"), rounded(saved["x"], "bfloat16")
    for name, shape in ("w1", (2, 64, 128)), ("w2", (2, 128, 64)):
        saved[name] = pmo.QuantizedWeight("wint4", shape, to_tensor(saved[name]))
    case = Case(**saved, y_grad=y_grad)
    case.compare_gradients({"topk_weights": case.solve(["x", "topk_weights"])["topk_weights"]})


@pytest.mark.parametrize("byte", [0xFF, 0x7F])
def test_the_poison_reaches_outputs_and_scratch(device, byte):
    case = Case.random(tokens=50, hidden=128, intermediate=64)
    case.topk_ids[1:] = -1  # these pairs leave their rows of the pre-activation unwritten
    tensors = map(to_tensor, (case.x, case.w1, case.w2, case.topk_weights, case.topk_ids))
    hooks.poison(byte)
    try:
        _, preactivation = calls.call("pmo_fused_moe", *tensors, *[None] * 6, 0, [], [], 0, 1, [])
    finally:
        scratch_bytes = hooks.poison(None)
    assert (to_numpy(preactivation).view(np.uint8) == byte).all(-1).tolist() == [False] * 2 + [True] * 98
    assert scratch_bytes >= 2 * 64 * 2  # at least the activations of the two pairs
