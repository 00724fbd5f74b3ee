"""Offsets past 2^31, on a GPU. The large arrays are zeros, which take no host memory until they are written."""

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from tests.moe_cases import Case
from tests.tensors import assert_same_bits, to_numpy, to_tensor


def padded(array, rows):
    """A GPU tensor of so many rows that ends in the array."""
    whole = np.zeros((rows, *array.shape[1:]), array.dtype)
    whole[-len(array) :] = array
    return paddle.Tensor(whole, place=paddle.CUDAPlace(0))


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

    def widened(weight):
        if kind == "plain":
            assert experts * hidden * intermediate > 2**31
            return padded(weight.values, experts)
        stored = to_numpy(weight.quantized.data)
        whole = np.zeros((experts, stored.shape[1]), np.uint8)
        assert whole[:-2].size > 2**31
        whole[:, :128], whole[-2:] = stored[0, :128], stored  # every expert needs its header
        data = paddle.Tensor(whole, place=paddle.CUDAPlace(0))
        return pmo.QuantizedWeight("wint2", [experts, *weight.values.shape[1:]], data)

    w1, w2 = widened(small.w1), widened(small.w2)
    for tokens in (1, 40, 600):
        case = Case.random(tokens, hidden, 1, experts=2, dtype="float16")
        case.w1, case.w2 = small.w1, small.w2
        routing = to_tensor(case.weights), to_tensor(case.ids + experts - 2)
        case.compare(to_numpy(pmo.fused_moe(to_tensor(case.x), w1, w2, *routing)))


@pytest.mark.parametrize("kind", ["plain", "wint2-float"])
@pytest.mark.parametrize(
    ("tokens", "hidden", "intermediate", "top_k"),
    [(2**20 + 300, 2048, 64, 1), (2**18 + 300, 64, 1024, 8)],
    ids=["tokens-times-hidden", "pairs-times-intermediate"],
)
def test_rows_times_width(gpu, kind, tokens, hidden, intermediate, top_k):
    case = Case.random(200, hidden, intermediate, experts=8, top_k=top_k, dtype="float16", kind=kind)
    # The earlier tokens all choose expert 0, so ours are also the last rows once sorted.
    x, weights, ids = (padded(array, tokens) for array in (case.x, case.weights, case.ids))
    y = pmo.fused_moe(x, case.w1.on(gpu), case.w2.on(gpu), weights, ids)
    case.compare(last_rows(y, 200))
    assert not to_numpy(y._slice(0, 1000)).any()


def test_tokens_times_experts_in_route(gpu):
    logits = np.random.default_rng(0).standard_normal((50, 1024)).astype(np.float16)
    weights, ids = pmo.route(padded(logits, 2**21 + 100), 4)
    expected_weights, expected_ids = reference.route(logits, 4)
    assert_same_bits(last_rows(ids, 50), expected_ids)
    np.testing.assert_allclose(last_rows(weights, 50), expected_weights, rtol=1e-5)
