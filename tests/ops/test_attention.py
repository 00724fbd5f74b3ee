"""The CPU's attention over many tokens, against float64."""

import numpy as np
import paddle
import pytest

from paddle_moe_ops.ops.attention import fused_attention
from tests.support.processes import run_with
from tests.support.tensors import relative_error, to_numpy, to_tensor

SHAPES = {"q": (2, 6, 200, 70), "k": (2, 2, 240, 70), "v": (2, 2, 240, 9), "sinks": (6,)}


def exact(q, k, v, sinks, first_slot, window, y_grad):
    """The result, and the gradients of q, k and v."""
    k, v = k.repeat(3, 1), v.repeat(3, 1)
    ages = first_slot + np.arange(q.shape[2])[:, None] - np.arange(k.shape[2])
    shares = np.exp(q @ k.swapaxes(2, 3)) * ((ages >= 0) & (ages < (window or np.inf)))
    shares /= shares.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    y_grad = y_grad.reshape(2, -1, 6, v.shape[3]).swapaxes(1, 2)
    grads = y_grad @ v.swapaxes(2, 3)
    grads = shares * (grads - (shares * grads).sum(-1, keepdims=True))
    of_keys = (each.swapaxes(2, 3) @ other for each, other in ((grads, q), (shares, y_grad)))
    y = (shares @ v).swapaxes(1, 2).reshape(2, q.shape[2], -1)
    return y, grads @ k, *(each.reshape(2, 2, 3, *each.shape[2:]).sum(2) for each in of_keys)


@pytest.mark.parametrize("has_sinks", [True, False])
@pytest.mark.parametrize(("tokens", "first_slot", "window"), [(200, 0, 0), (200, 40, 0), (193, 7, 33), (1, 239, 2)])
def test_result_and_gradients(tokens, first_slot, window, has_sinks):
    paddle.set_device("cpu")
    generator = np.random.default_rng(0)
    q, k, v, sinks = (generator.standard_normal(shape, np.float32) / 2 for shape in SHAPES.values())
    q, sinks, y_grad = q[:, :, :tokens], sinks if has_sinks else None, generator.random((2, tokens, 54), np.float32)
    inputs = [to_tensor(array, stop_gradient=False) for array in (q, k, v)]
    y = fused_attention(*inputs, to_tensor(sinks), first_slot, window)
    found = [y, *paddle.grad(y, inputs, to_tensor(y_grad))]
    expected = exact(*(array.astype(np.float64) for array in (q, k, v)), sinks, first_slot, window, y_grad)
    for ours, theirs in zip(found, expected, strict=True):
        assert relative_error(to_numpy(ours), theirs) < 1e-5


def check_one_case():
    test_result_and_gradients(193, 7, 33, True)


@pytest.mark.parametrize("isa", ["portable", "avx2"])
def test_other_instruction_sets(isa):
    run_with(check_one_case, isa=isa, num_threads=3)


@pytest.mark.parametrize(
    ("shapes", "first_slot", "message"),
    [
        ({}, 41, "200 tokens from slot 41"),
        ({"q": (2, 5, 200, 70)}, 0, "a whole number of heads"),
        ({"k": (2, 2, 240, 64)}, 0, "k has shape"),
        ({"v": (2, 2, 239, 9)}, 0, "v has shape"),
        ({"v": (2, 240, 9)}, 0, "must be float32"),
        ({"sinks": (2,)}, 0, "sinks has shape"),
    ],
)
def test_what_does_not_fit_is_refused(shapes, first_slot, message):
    paddle.set_device("cpu")
    with pytest.raises(ValueError, match=message):
        fused_attention(*map(paddle.zeros, (SHAPES | shapes).values()), first_slot, 0)
