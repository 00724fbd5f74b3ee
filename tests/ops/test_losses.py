"""load_balancing_loss and router_z_loss."""

import re

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from paddle_moe_ops._paddle.version import HAS_SOT, PADDLE_2
from tests.support.tensors import FLOATS, rounded, to_numpy, to_tensor

LOSSES = ("softmax", "sigmoid", "none", "z")


def sample(shape, dtype="float32"):
    generator = np.random.default_rng(0)
    logits = rounded(generator.uniform(0.1, 3, shape) + np.linspace(0, 2, shape[-1]), dtype)
    return logits, reference.route(logits, 3)[1]


def loss(module, kind, logits, ids, **options):
    if kind == "z":
        return module.router_z_loss(logits, **options)
    return module.load_balancing_loss(logits, ids, scoring=kind, **options)


def run(kind, logits, ids, mask=None):
    """The loss and its gradient."""
    leaf = to_tensor(logits, stop_gradient=False)
    value = loss(pmo, kind, leaf, to_tensor(ids), token_mask=to_tensor(mask))
    assert (list(value.shape), value.dtype) == ([], paddle.float32)
    value.backward()
    return float(value), to_numpy(leaf.grad)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(8,), (50, 8), (3, 7, 45)])
@pytest.mark.parametrize("kind", LOSSES)
def test_value(device, kind, shape, dtype):
    logits, ids = sample(shape, dtype)
    value, gradient = run(kind, logits, ids)
    assert value == pytest.approx(loss(reference, kind, logits, ids), rel=1e-5)
    assert gradient.dtype == logits.dtype


@pytest.mark.parametrize("kind", LOSSES)
def test_gradient(device, kind):
    logits, ids = sample((6, 5))
    steps = 1e-6 * np.eye(logits.size).reshape(-1, *logits.shape)
    slopes = [loss(reference, kind, logits + s, ids) - loss(reference, kind, logits - s, ids) for s in steps]
    np.testing.assert_allclose(run(kind, logits, ids)[1].ravel(), np.divide(slopes, 2e-6), rtol=1e-3, atol=1e-7)


def test_known_values(device):
    even, skewed = np.float32(30 * np.eye(4)), np.float32([[30, 0, 0, 0]] * 4)
    assert run("softmax", even, np.int32([[0, 1], [1, 2], [2, 3], [3, 0]]))[0] == pytest.approx(1)
    assert run("softmax", skewed, np.int32([[0]] * 4))[0] == pytest.approx(4)
    assert run("z", np.zeros((2, 4), np.float32), None)[0] == pytest.approx(np.log(4) ** 2)
    assert run("z", np.float16([[6e4, 0]]), None)[0] == pytest.approx(3.6e9)


@pytest.mark.parametrize("mask_type", [bool, np.int64, np.float32])
@pytest.mark.parametrize("kind", LOSSES)
def test_masked_tokens_are_left_out_whatever_they_hold(device, kind, mask_type):
    logits, ids = sample((2, 9, 8))
    mask = np.arange(9) < [[4], [8]]
    logits[~mask] = np.nan
    value, gradient = run(kind, logits, ids, mask.astype(mask_type))
    assert value == pytest.approx(loss(reference, kind, logits[mask], ids[mask]), rel=1e-5)
    np.testing.assert_allclose(gradient[mask], run(kind, logits[mask], ids[mask])[1], rtol=1e-4, atol=1e-8)
    assert not gradient[~mask].any()


@pytest.mark.parametrize("kind", LOSSES)
def test_no_tokens_give_zero(device, kind):
    value, gradient = run(kind, *sample((5, 8)), np.zeros(5, bool))
    assert value == 0
    assert not gradient.any()
    logits, ids = sample((0, 8))
    assert float(loss(pmo, kind, to_tensor(logits), to_tensor(ids))) == 0
    if not PADDLE_2:
        assert run(kind, logits, ids)[1].shape == (0, 8)


@pytest.mark.parametrize("kind", ["softmax", "sigmoid", "z"])
def test_experts_masked_by_minus_infinity(device, kind):
    logits, ids = sample((5, 8))
    logits[:, 0] = -np.inf
    value, gradient = run(kind, logits, ids)
    assert value == pytest.approx(loss(reference, kind, logits, ids), rel=1e-5)
    np.testing.assert_allclose(gradient[:, 0], 0, atol=1e-20)


@pytest.mark.parametrize(("id_type", "far"), [(np.int32, 2**31 - 1), (np.int64, 2**32 + 1)])
def test_ids_of_no_expert_are_not_counted(device, id_type, far):
    logits, ids = sample((20, 8))
    ids = ids.astype(id_type)
    ids[::2, 0], ids[::3, 1], ids[::5, 2] = -7, 8, far
    assert run("softmax", logits, ids)[0] == pytest.approx(reference.load_balancing_loss(logits, ids), rel=1e-5)


@pytest.mark.parametrize("full_graph", [True, False] if HAS_SOT else [True])
def test_to_static(full_graph):
    def both(logits, ids, mask):
        return pmo.load_balancing_loss(logits, ids, token_mask=mask) + pmo.router_z_loss(logits, token_mask=mask)

    specs = [InputSpec([None, 8]), InputSpec([None, 3], "int32"), InputSpec([None], "bool")]
    static = paddle.jit.to_static(both, specs if full_graph else None, full_graph=full_graph)
    for tokens in (4, 9, 30):
        (logits, ids), mask = sample((tokens, 8)), np.arange(tokens) % 3 > 0
        leaf = to_tensor(logits, stop_gradient=False)
        value = static(leaf, to_tensor(ids), to_tensor(mask))
        value.backward()
        balance, z = (run(kind, logits, ids, mask) for kind in ("softmax", "z"))
        assert float(value) == pytest.approx(balance[0] + z[0])
        np.testing.assert_allclose(to_numpy(leaf.grad), balance[1] + z[1], rtol=1e-5)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": [1.0]}, TypeError, "logits is a list but must be a paddle.Tensor"),
        ({"logits": np.zeros((4, 8))}, ValueError, "logits is float64 but must be float32, float16 or bfloat16"),
        ({"logits": np.zeros((4, 0), np.float32)}, ValueError, "logits has shape [4, 0] but must have shape"),
        ({"topk_ids": np.zeros((4, 3), np.float32)}, ValueError, "topk_ids is float32 but must be int32 or int64"),
        ({"topk_ids": np.zeros((5, 3), np.int32)}, ValueError, "topk_ids has shape [5, 3] but must have the leading"),
        ({"token_mask": np.ones((4, 1), bool)}, ValueError, "token_mask has shape [4, 1] but must have shape [4]"),
        ({"token_mask": True}, TypeError, "token_mask is a bool but must be a paddle.Tensor"),
        ({"scoring": "tanh"}, ValueError, "scoring is 'tanh' but must be one of"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = dict(zip(("logits", "topk_ids"), sample((4, 8)), strict=True)) | change
    arguments = {name: to_tensor(a) if isinstance(a, np.ndarray) else a for name, a in arguments.items()}
    with pytest.raises(error, match=re.escape(message)):
        pmo.load_balancing_loss(**arguments)
