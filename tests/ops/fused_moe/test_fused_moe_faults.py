"""The kinds of fault that fused MoE kernels are known for."""

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from tests.support.moe_cases import FORMATS, TOLERANCE, Case, assert_close
from tests.support.tensors import assert_same_bits, rounded, to_numpy, to_tensor


@pytest.fixture(params=["plain", *FORMATS])
def kind(request):
    return request.param


@pytest.fixture(params=[3, 40, 700], ids=lambda tokens: f"{tokens}tokens")
def case(request, kind):
    return Case.random(request.param, kind=kind, top_k=3, biases=True)


def test_no_tokens(device, kind):
    assert Case.random(0, kind=kind, biases=True).check(device).shape == (0, 128)


def test_no_token_has_an_expert(device, case):
    case.topk_ids[:] = -1
    case.topk_weights[:] = np.nan
    assert not case.run(device).astype(np.float32).any()


@pytest.mark.parametrize("expert", [0, 4])
def test_all_tokens_on_one_expert(device, case, expert):
    case.topk_ids[:] = expert
    case.check(device)


@pytest.mark.parametrize(
    "absent",
    [np.int32([-1, 5, -(2**31), 2**31 - 1, 2**16 + 1]), np.int64([-1, 2**32, 2**32 + 1, 1 - 2**32, -(2**63)])],
    ids=["int32", "int64"],
)
def test_ids_out_of_range_add_nothing(device, case, absent):
    case.topk_ids = case.topk_ids.astype(absent.dtype)
    case.topk_ids.flat[::2] = np.resize(absent, case.topk_ids.flat[::2].shape)
    case.topk_weights.flat[::2] = np.inf
    case.check(device)


def test_unchosen_experts_are_never_used(device):
    for tokens in (3, 700):
        case = Case.random(tokens, 75, 37, biases=True)
        case.topk_ids = case.topk_ids % 2 * 2 + 1
        for array in (case.w1, case.w2, case.b1, case.b2):
            array[::2] = np.nan
        case.check(device)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_bad_token_harms_no_other(device, case, poison):
    clean = case.run(device)
    case.x[1, 5] = poison
    y = case.run(device)
    assert not np.isfinite(y[1].astype(np.float32)).any()
    assert_same_bits(np.delete(y, 1, 0), np.delete(clean, 1, 0))


@pytest.mark.parametrize("scale", [1e-12, 1e-4, 3e5, 1e12])
def test_very_small_and_large_tokens(device, case, scale):
    case.x, case.b1, case.b2 = rounded(case.x.astype(np.float32) * scale, "bfloat16"), None, None
    case.check(device)


def test_tokens_of_very_different_sizes(device, case):
    scales = np.resize([1e-6, 1, 1e6], len(case.x))
    case.x, case.b1, case.b2 = rounded(case.x.astype(np.float32) * scales[:, None], "bfloat16"), None, None
    y, expected = case.run(device), case.expected()
    for size in range(3):
        assert_close(y[size::3], expected[size::3], TOLERANCE["bfloat16"], case.slack()[size::3])


@pytest.mark.parametrize("tokens", [3, 700])
def test_float16_near_its_largest_value(device, kind, tokens):
    case = Case.random(tokens, dtype="float16", kind=kind, activation="relu", gated=False)
    case.x *= 4000
    case.check(device)


def test_recycled_memory_is_not_read(device, case):
    case.topk_ids[::2] = -1
    arguments = case.arguments(device)
    first = to_numpy(pmo.fused_moe(**arguments))
    # Freed at once, these leave NaN, and -1 as integers, in the blocks that the allocator hands out next.
    garbage = [to_tensor(np.full(2**power, 255, np.uint8)) for power in range(8, 23) for _ in range(3)]
    del garbage
    assert_same_bits(to_numpy(pmo.fused_moe(**arguments)), first)
    case.compare(first)


def test_strided_inputs(device):
    case = Case.random(dtype="float32")
    arguments = case.arguments(device)
    for name in ("x", "w1", "topk_weights", "topk_ids"):
        transposed = to_tensor(to_numpy(arguments[name]).T)
        arguments[name] = paddle.transpose(transposed, list(range(transposed.ndim))[::-1])
    case.compare(to_numpy(pmo.fused_moe(**arguments)))


@pytest.mark.parametrize("tokens", [3, 700])
def test_tensors_that_start_at_an_odd_address(device, kind, tokens):
    case = Case.random(tokens, kind=kind, top_k=3, biases=True)
    arguments = case.arguments(device)
    for name, tensor in arguments.items():
        if isinstance(tensor, paddle.Tensor):
            array = to_numpy(tensor)
            arguments[name] = to_tensor(np.concatenate([array.ravel()[:1], array.ravel()]))._slice(1, array.size + 1)
            arguments[name].get_tensor()._set_dims(array.shape)
    case.compare(to_numpy(pmo.fused_moe(**arguments)))


def test_inputs_are_left_unchanged(device):
    arguments = Case.random(biases=True).arguments(device)
    before = {name: to_numpy(value).copy() for name, value in arguments.items() if name != "activation"}
    pmo.fused_moe(**arguments)
    for name, array in before.items():
        assert_same_bits(to_numpy(arguments[name]), array)
