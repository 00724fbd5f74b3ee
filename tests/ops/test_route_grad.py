import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from tests.support.tensors import FLOATS, assert_same_bits, relative_error, rounded, to_numpy, to_tensor

RULES = [{"scoring": name, "renormalize": flag} for name in ("softmax", "sigmoid", "none") for flag in (True, False)]
TOLERANCE = {"float32": 1e-5, "float16": 6e-4, "bfloat16": 4e-3}


def sample(shape, top_k, dtype, scoring="softmax"):
    rng = np.random.default_rng(0)
    logits = rng.uniform(0.5, 3, shape) if scoring == "none" else 2 * rng.standard_normal(shape)
    return rounded(logits, dtype), rng.standard_normal((*shape[:-1], top_k)).astype(np.float32)


def differentiate(logits, weights_grad, bias=None, **options):
    leaf = to_tensor(logits, stop_gradient=False)
    weights, ids = pmo.route(leaf, weights_grad.shape[-1], bias=to_tensor(bias), **options)
    return to_numpy(paddle.grad(weights, leaf, to_tensor(weights_grad))[0]), to_numpy(ids)


def check(logits, weights_grad, rule, **steering):
    actual, ids = differentiate(logits, weights_grad, **rule, **steering)
    assert actual.dtype == logits.dtype
    assert (
        relative_error(actual, reference.route_grad(logits, ids, weights_grad, **rule)) <= TOLERANCE[logits.dtype.name]
    )


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_the_reference_is_the_derivative_of_the_forward_reference(rule):
    logits, weights_grad = sample((5, 12), 3, "float64", rule["scoring"])
    step = 1e-6 * np.random.default_rng(1).standard_normal(logits.shape)
    (ahead, ids), (behind, _) = (reference.route(logits + move, 3, scale=2.5, **rule) for move in (step, -step))
    expected = np.vdot(reference.route_grad(logits, ids, weights_grad, scale=2.5, **rule), step)
    assert np.vdot(ahead - behind, weights_grad) / 2 == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("shape", "top_k"), [((1, 8), 2), ((3, 11, 37), 5), ((5000, 64), 6), ((9, 1024), 32)])
@pytest.mark.parametrize("rule", RULES, ids=str)
def test_every_rule(device, rule, shape, top_k, dtype):
    check(*sample(shape, top_k, dtype, rule["scoring"]), rule)


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_with_a_bias_groups_and_a_scale(device, rule):
    bias = np.random.default_rng(1).uniform(0, 0.3, 48).astype(np.float32)
    check(
        *sample((70, 48), 4, "float32", rule["scoring"]), rule | {"scale": 2.5}, bias=bias, num_groups=6, top_groups=2
    )


def test_a_softmax_sum_below_its_floor_is_a_constant(device):
    logits = np.float32([[32, 0, 1, 0.5]])
    check(logits, np.float32([[1, -2]]), {}, bias=np.float32([-9, 1, 2, 0]))


def test_the_bias_steers_only(device):
    logits, weights_grad = sample((6, 8), 2, "float32")
    logits, bias = to_tensor(logits, stop_gradient=False), to_tensor(np.ones(8, np.float32), stop_gradient=False)
    pmo.route(logits, 2, bias=bias)[0].backward(to_tensor(weights_grad))
    assert bias.grad is None
    assert to_numpy(logits.grad).any()


def test_no_tokens(device):
    assert differentiate(*sample((0, 8), 2, "float32"))[0].shape == (0, 8)


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_a_row_of_nan_harms_no_other(device, rule):
    logits, weights_grad = sample((20, 13), 3, "bfloat16", rule["scoring"])
    clean, _ = differentiate(logits, weights_grad, **rule)
    logits[4] = np.nan
    assert_same_bits(np.delete(differentiate(logits, weights_grad, **rule)[0], 4, 0), np.delete(clean, 4, 0))


@pytest.mark.parametrize("rule", RULES[:4], ids=str)
def test_experts_masked_by_minus_infinity_get_zero(device, rule):
    logits, weights_grad = sample((20, 13), 3, "float32")
    logits[:, 2:] = -np.inf  # so each token also chooses a masked one
    check(logits, weights_grad, rule)
    assert not differentiate(logits, weights_grad, **rule)[0][:, 2:].any()
