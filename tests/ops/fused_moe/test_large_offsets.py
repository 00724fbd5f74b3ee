"""Offsets past 2^31, on a GPU. The large arrays are zeros, which take no host memory until they are written."""

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from tests.support.moe_cases import Case
from tests.support.tensors import assert_same_bits, relative_error, to_numpy, to_tensor

LONG_BATCHES = pytest.mark.parametrize(
    ("tokens", "hidden", "intermediate", "top_k"),
    [(2**20 + 300, 2048, 64, 1), (2**18 + 300, 64, 1024, 8)],
    ids=["tokens-times-hidden", "pairs-times-intermediate"],
)


def padded(array, rows):
    """A GPU tensor of so many rows that ends in the array."""
    whole = np.zeros((rows, *array.shape[1:]), array.dtype)
    whole[-len(array) :] = array
    return paddle.Tensor(whole, place=paddle.CUDAPlace(0))


def padded_weight(weight, experts):
    """Like `padded`, for a weight whose last experts must lie past 2^31."""
    if isinstance(weight, np.ndarray):
        assert (experts - len(weight)) * weight[0].size > 2**31
        return padded(weight, experts)
    stored = to_numpy(weight.data)
    whole = np.zeros((experts, stored.shape[1]), np.uint8)
    assert whole[: -len(stored)].size > 2**31
    whole[:, :128], whole[-len(stored) :] = stored[0, :128], stored  # every expert needs its header
    data = paddle.Tensor(whole, place=paddle.CUDAPlace(0))
    return pmo.QuantizedWeight(weight.format, [experts, *weight.shape[1:]], data)


def last_rows(tensor, rows):
    return to_numpy(tensor._slice(tensor.shape[0] - rows, tensor.shape[0]))


@pytest.fixture(autouse=True)
def _release_memory(gpu):
    yield
    paddle.device.cuda.empty_cache()


@pytest.mark.parametrize(("kind", "experts"), [("plain", 520), ("wint2-float", 1024)])
def test_experts_times_matrix(gpu, kind, experts):
    hidden, intermediate = (2048, 2048) if kind == "plain" else (4096, 2112)
    small = Case.random(1, hidden, intermediate, experts=2, dtype="float16", kind=kind, gated=False)
    w1, w2 = (padded_weight(weight, experts) for weight in (small.w1, small.w2))
    for tokens in (1, 40, 600):
        case = Case.random(tokens, hidden, 1, experts=2, dtype="float16")
        case.w1, case.w2 = small.w1, small.w2
        routing = to_tensor(case.topk_weights), to_tensor(case.topk_ids + experts - 2)
        case.compare(to_numpy(pmo.fused_moe(to_tensor(case.x), w1, w2, *routing)))


@pytest.mark.parametrize("kind", ["plain", "wint2-float"])
@LONG_BATCHES
def test_rows_times_width(gpu, kind, tokens, hidden, intermediate, top_k):
    case = Case.random(200, hidden, intermediate, experts=8, top_k=top_k, dtype="float16", kind=kind)
    # The earlier tokens all choose expert 0, so ours are also the last rows once sorted.
    x, weights, ids = (padded(array, tokens) for array in (case.x, case.topk_weights, case.topk_ids))
    y = pmo.fused_moe(**case.tensors() | {"x": x, "topk_weights": weights, "topk_ids": ids})
    case.compare(last_rows(y, 200))
    assert not to_numpy(y._slice(0, 1000)).any()


def test_tokens_times_experts_in_route(gpu):
    logits = np.random.default_rng(0).standard_normal((50, 1024)).astype(np.float16)
    weights, ids = pmo.route(padded(logits, 2**21 + 100), 4)
    expected_weights, expected_ids = reference.route(logits, 4)
    assert_same_bits(last_rows(ids, 50), expected_ids)
    np.testing.assert_allclose(last_rows(weights, 50), expected_weights, rtol=1e-5)


def check_last_rows_of_gradients(case, tensors, y_grad):
    """`tensors` are the case's, some of them padded."""
    names = case.differentiable()
    for name in names:
        tensors[name].stop_gradient = False
    grads = paddle.grad(pmo.fused_moe(**tensors), [tensors[name] for name in names], y_grad)
    for name, grad in zip(names, grads, strict=True):
        rows = len(case.inputs[name])
        assert grad.shape[0] == rows or not to_numpy(grad._slice(0, 2)).any()
    case.compare_gradients(
        {name: last_rows(grad, len(case.inputs[name])) for name, grad in zip(names, grads, strict=True)}
    )


@pytest.mark.parametrize("tokens", [3, 600])
@pytest.mark.parametrize(("kind", "experts"), [("plain", 520), ("wint2-bytes", 1024)])
def test_gradients_with_experts_times_matrix(gpu, kind, experts, tokens):
    widths = (2048, 2048) if kind == "plain" else (4096, 2112)
    case = Case.random(tokens, *widths, 2, 2, "float16", kind=kind, gated=False, biases=True)
    tensors = case.tensors()
    tensors |= {name: padded_weight(case.inputs[name], experts) for name in ("w1", "w2")}
    tensors |= {name: padded(case.inputs[name], experts) for name in ("b1", "b2")}
    tensors["topk_ids"] = to_tensor(case.topk_ids + experts - 2)
    check_last_rows_of_gradients(case, tensors, to_tensor(case.y_grad))


@pytest.mark.parametrize("kind", ["plain", "wint2-bytes"])
@LONG_BATCHES
def test_gradients_with_rows_times_width(gpu, kind, tokens, hidden, intermediate, top_k):
    case = Case.random(200, hidden, intermediate, 8, top_k, "float16", kind=kind, biases=True)
    tensors = case.tensors()
    tensors |= {name: padded(case.inputs[name], tokens) for name in ("x", "topk_weights", "topk_ids")}
    check_last_rows_of_gradients(case, tensors, padded(case.y_grad, tokens))


def test_gradients_with_tokens_times_experts_in_route(gpu):
    generator, tokens = np.random.default_rng(0), 2**21 + 100
    logits, weights_grad = np.float16(generator.normal(size=(50, 1024))), np.float32(generator.normal(size=(50, 4)))
    leaf = padded(logits, tokens)
    leaf.stop_gradient = False
    (grad,) = paddle.grad(pmo.route(leaf, 4)[0], leaf, padded(weights_grad, tokens))
    expected = reference.route_grad(logits, reference.route(logits, 4)[1], weights_grad)
    assert relative_error(last_rows(grad, 50), expected) <= 6e-4
