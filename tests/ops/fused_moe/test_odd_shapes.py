"""A few small calls in which every tile is ragged."""

import numpy as np
import pytest

from tests.ops import test_route_grad
from tests.ops.test_route import check_route
from tests.support.gradient_problems import Problem
from tests.support.moe_cases import Case, Weight
from tests.support.tensors import rounded

TOKENS = pytest.mark.parametrize("tokens", [1, 5, 37, 531])
LAYERS = pytest.mark.parametrize(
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
ROUTERS = pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "num_groups"), [(1, 3, 3, 1), (7, 45, 5, 3), (131, 1001, 31, 7)]
)


@TOKENS
@LAYERS
def test_fused_moe(device, tokens, hidden, intermediate, dtype, w1_kind, w2_kind):
    case = Case.random(
        tokens, hidden, intermediate, 3, 3, dtype=dtype, kind=w1_kind, w2_kind=w2_kind, biases=(True, True)
    )
    case.ids.flat[1::4] = np.resize([-1, 3], case.ids.flat[1::4].shape)
    case.check(device)


@TOKENS
@LAYERS
def test_fused_moe_gradients(device, tokens, hidden, intermediate, dtype, w1_kind, w2_kind):
    problem = Problem.random(tokens, hidden, intermediate, 3, 3, dtype)
    for name, kind in (("w1", w1_kind), ("w2", w2_kind)):
        if kind != "plain":
            shape = problem.inputs[name].shape
            problem.inputs[name] = Weight.random(None, shape, kind, dtype).on(device)
    ids = problem.inputs["topk_ids"]
    ids.flat[1::4] = np.resize([-1, 3], ids.flat[1::4].shape)
    # A routing weight's gradient is y_grad . result. Among so few, one that cancels by chance would rule the error.
    problem.y_grad = rounded(problem.y_grad + problem.expected()["y"], dtype)
    problem.check(problem.solve())


@ROUTERS
def test_route(device, tokens, experts, top_k, num_groups):
    generator = np.random.default_rng(0)
    logits, bias = generator.standard_normal((tokens, experts)), generator.normal(0, 0.1, experts)
    check_route(logits.astype(np.float16), top_k, bias=bias.astype(np.float32), num_groups=num_groups)


@ROUTERS
def test_route_gradients(device, tokens, experts, top_k, num_groups):
    test_route_grad.check(*test_route_grad.sample((tokens, experts), top_k, "float16"), {}, num_groups=num_groups)
