"""route against its float64 reference."""

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from tests.support.tensors import FLOATS, assert_same_bits, rounded, to_numpy, to_tensor

FAMILIES = {
    "mixtral": (8, 2, {}),
    "qwen": (60, 4, {"renormalize": False}),
    "ernie": (64, 6, {"bias": True}),
    "deepseek": (256, 8, {"scoring": "sigmoid", "bias": True, "num_groups": 8, "top_groups": 4, "scale": 2.5}),
    "deepseek-v2": (160, 6, {"num_groups": 8, "top_groups": 3, "group_score": "max", "renormalize": False}),
    "glm": (128, 8, {"scoring": "sigmoid", "bias": True}),
    "largest": (1024, 32, {}),
}


def run_route(logits, top_k, bias=None, **options):
    weights, ids = pmo.route(to_tensor(logits), top_k, bias=to_tensor(bias), **options)
    assert ids.stop_gradient
    weights, ids = to_numpy(weights), to_numpy(ids)
    assert (weights.dtype, ids.dtype) == (np.float32, np.int32)
    assert weights.shape == ids.shape == (*logits.shape[:-1], top_k)
    return weights, ids


def check_route(logits, top_k, **options):
    weights, ids = run_route(logits, top_k, **options)
    expected_weights, expected_ids = reference.route(logits, top_k, **options)
    same = (ids == expected_ids).all(-1)
    np.testing.assert_allclose(weights[same], expected_weights[same], rtol=2e-5, atol=1e-30)
    # float32 may order a near tie the other way. Such a row must be the reference's answer for a bias within rounding.
    for row in map(tuple, np.argwhere(~same)):
        assert options.get("bias") is not None or options.get("num_groups", 1) > 1
        bias = 0 if options.get("bias") is None else options["bias"].astype(np.float64)
        nudges = np.random.default_rng(0).uniform(-3e-7, 3e-7, (200, logits.shape[-1]))
        answers = (reference.route(logits[row], top_k, **options | {"bias": bias + nudge}) for nudge in nudges)
        assert any((i == ids[row]).all() and np.allclose(w, weights[row], 2e-5, 1e-30) for w, i in answers)


@pytest.mark.parametrize("tokens", [0, 1, 33, 1000])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("family", FAMILIES)
def test_model_families(device, family, dtype, tokens):
    experts, top_k, options = FAMILIES[family]
    generator = np.random.default_rng(tokens)
    if "bias" in options:
        options = options | {"bias": generator.normal(0, 0.05, experts).astype(np.float32)}
    check_route(rounded(generator.normal(0, 2, (tokens, experts)), dtype), top_k, **options)


def test_over_100000_tokens(device):
    check_route(np.random.default_rng(0).standard_normal((100_003, 12), np.float32), 3)


def test_top_k_then_softmax_is_the_default_rule(device):
    logits = np.float32([[1, 4, -2, 3]])
    weights, ids = run_route(logits, 2)
    assert ids.tolist() == [[1, 3]]
    np.testing.assert_allclose(weights, [np.exp([4, 3]) / np.exp([4, 3]).sum()], rtol=1e-6)


def test_the_bias_steers_but_does_not_weigh(device):
    options = {"scoring": "none", "renormalize": False, "bias": np.float32([0, 0, 9])}
    weights, ids = run_route(np.float32([[-3, -2, -4]]), 2, **options)
    assert (ids.tolist(), weights.tolist()) == ([[2, 1]], [[-4, -2]])


def test_excluded_groups_lose_even_to_negative_scores(device):
    options = {"scoring": "sigmoid", "bias": np.float32([-9, -9, -5, -4]), "num_groups": 2}
    assert run_route(np.zeros((1, 4), np.float32), 2, **options)[1].tolist() == [[3, 2]]


def test_a_group_is_ranked_by_its_two_best_or_by_its_best(device):
    logits, options = np.float32([[4, 4, 0, 5, 1, 0]]), {"scoring": "none", "num_groups": 2}
    assert run_route(logits, 2, **options)[1].tolist() == [[0, 1]]
    assert run_route(logits, 2, **options, group_score="max")[1].tolist() == [[3, 4]]
    with pytest.raises(ValueError, match="group_score is 'sum' but must be one of top2, max"):
        run_route(logits, 2, **options, group_score="sum")


def test_ties_go_to_the_lower_number(device):
    logits = np.zeros((2, 96), np.float32)
    logits[1, [70, 40]] = 1
    assert run_route(logits, 3)[1].tolist() == [[0, 1, 2], [40, 70, 0]]
    assert run_route(logits, 3, num_groups=3, scoring="sigmoid")[1].tolist() == [[0, 1, 2], [40, 32, 33]]


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_far_apart_logits_keep_their_order(device, scoring):
    check_route(np.float32([[-500, 1e30, -300, -1e30, 200, 400]]), 5, scoring=scoring)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_bias(device, dtype):
    generator = np.random.default_rng(0)
    check_route(rounded(generator.normal(size=(9, 7)), dtype), 2, bias=rounded(generator.normal(size=7), dtype))


@pytest.mark.parametrize("family", FAMILIES)
def test_bad_rows_get_valid_ids_and_harm_no_other(device, family):
    experts, top_k, options = FAMILIES[family]
    options = options | {"bias": np.zeros(experts, np.float32) if "bias" in options else None}
    logits = np.random.default_rng(0).standard_normal((14, experts), np.float32)
    clean = run_route(logits, top_k, **options)
    logits[0], logits[2], logits[4] = np.nan, np.inf, -np.inf
    logits[6, 1], logits[8, 1], logits[10, 1:], logits[12, ::2] = np.nan, np.inf, -np.inf, np.nan
    weights, ids = run_route(logits, top_k, **options)
    assert all(len(set(row) & set(range(experts))) == top_k for row in ids.tolist())
    assert_same_bits(weights[1::2], clean[0][1::2])
    assert_same_bits(ids[1::2], clean[1][1::2])


def test_masked_experts_are_not_chosen(device):
    check_route(np.float32([[-np.inf, 1, -np.inf, 2, 0]]), 3)


def test_strided_logits(device):
    logits = np.random.default_rng(0).standard_normal((6, 9), np.float32)
    _, ids = pmo.route(paddle.transpose(to_tensor(logits.T), [1, 0]), 2)
    assert_same_bits(to_numpy(ids), reference.route(logits, 2)[1])
