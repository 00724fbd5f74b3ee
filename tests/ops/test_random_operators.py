"""Seeded random calls of every operator but fused_moe, in poisoned memory, against the references."""

import numpy as np
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from paddle_moe_ops._paddle import calls
from paddle_moe_ops.ops.shuffle import shuffled
from tests.ops import test_route_grad
from tests.ops.test_route import check_route, run_route
from tests.support.differentiate import ALL_FLOATS, TOLERANCE, differentiate
from tests.support.moe_cases import WINT2_FAMILY
from tests.support.random_layers import Draw
from tests.support.tensors import FLOATS, assert_same_bits, relative_error, rounded, to_numpy, to_tensor

MOST_ELEMENTS = 200_000


def with_gradients(poisoned, *arguments, **options):
    """The outputs, then the gradients."""
    return poisoned(lambda: [array for part in differentiate(*arguments, **options) for array in part])


def assert_sums(actual, expected, magnitudes, dtype):
    """`magnitudes` are the same sums of the terms' sizes, which bound what sums that cancel may lose."""
    summing = TOLERANCE["float64" if dtype == "float64" else "float32"]
    for found, wanted, bound in zip(actual, expected, magnitudes, strict=True):
        assert found.shape == wanted.shape
        tolerance = TOLERANCE[found.dtype.name] * np.linalg.norm(wanted) + summing * np.linalg.norm(bound)
        assert np.linalg.norm(found.astype(np.float64) - wanted) <= tolerance


@pytest.mark.filterwarnings("ignore:with top_k=1")
def test_route(device, poisoned, case_seed):
    draw = Draw(case_seed)
    num_groups = draw.one_of(1, draw.size(64))
    experts, top_groups = num_groups * draw.size(1024 // num_groups), draw.size(num_groups)
    top_k = draw.size(min(32, experts // num_groups * top_groups))
    rule = {"scoring": draw.one_of("softmax", "sigmoid", "none"), "renormalize": draw.chance(0.5)}
    rule["scale"] = draw.one_of(1.0, 2.5, -0.5)
    bias = draw.normal(experts, "float32") / 10 if draw.chance(0.5) else None
    steering = {"bias": bias, "num_groups": num_groups, "top_groups": top_groups}
    steering["group_score"] = draw.one_of("top2", "max")
    leading = draw.one_of(
        [draw.size(MOST_ELEMENTS // max(experts, 32))], draw.rng.integers(0, 10, draw.one_of(0, 1, 2))
    )
    logits = draw.normal((*leading, experts), draw.one_of(*FLOATS))
    if rule["scoring"] == "none":  # raw scores of both signs could sum to nearly 0
        logits = rounded(np.abs(logits) + draw.one_of(0, 0.5), logits.dtype.name)
    weights, _ = poisoned(lambda: run_route(logits, top_k, **rule, **steering))
    check_route(logits, top_k, **rule, **steering)

    upstream = draw.normal(weights.shape, "float32")
    found, ids = poisoned(lambda: test_route_grad.differentiate(logits, upstream, **rule, **steering))
    expected = reference.route_grad(logits, ids, upstream, **rule)
    # Renormalising subtracts terms as large as these: for one expert a token, it leaves nothing.
    tolerance = test_route_grad.TOLERANCE[found.dtype.name] * np.linalg.norm(expected)
    tolerance += test_route_grad.TOLERANCE["float32"] * np.linalg.norm(upstream * weights)
    assert np.linalg.norm(found.astype(np.float64) - expected) <= tolerance


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "num_groups"), [(1, 3, 3, 1), (7, 45, 5, 3), (131, 1001, 31, 7)]
)
def test_route_with_ragged_tiles(device, tokens, experts, top_k, num_groups):
    logits, upstream = test_route_grad.sample((tokens, experts), top_k, "float16")
    check_route(logits, top_k, bias=Draw(0).normal(experts, "float32") / 10, num_groups=num_groups)
    test_route_grad.check(logits, upstream, {}, num_groups=num_groups)


def sorting(draw, poisoned):
    experts, top_k, block_m = draw.size(1024), draw.size(255), draw.size(256)
    ids = draw.ids(draw.size(40_000 // top_k), top_k, experts)
    weights = draw.normal(ids.shape, "float32")
    mask = draw.mask(experts, draw.size(experts)) if draw.chance(0.4) else None
    count = int(draw.rng.integers(-1, len(ids) + 2)) if draw.chance(0.4) else None
    arguments = to_tensor(ids), to_tensor(weights), experts, block_m
    filters = {"expert_mask": to_tensor(mask), "num_tokens": None if count is None else to_tensor(np.int32([count]))}
    actual = poisoned(lambda: [*map(to_numpy, pmo.moe_sorting(*arguments, **filters))])
    expected = reference.moe_sorting(ids, weights, experts, block_m, expert_mask=mask, num_tokens=count)
    for found, wanted in zip(actual, expected, strict=True):
        assert_same_bits(found, wanted)


def gate_dispatch(draw, poisoned):
    experts, width, dtype = draw.size(1024), draw.size(700) * draw.one_of(1, 8), draw.one_of(*ALL_FLOATS)
    top_k = draw.size(min(experts, 32))
    tokens = draw.size(MOST_ELEMENTS // max(experts, width * top_k))
    options = top_k, draw.size(min(2 * tokens, MOST_ELEMENTS // (experts * width))), draw.chance(0.5)
    arrays = [draw.normal((tokens, width), dtype), draw.normal((tokens, experts), "float32")]
    bias = draw.normal(experts, "float32") if draw.chance(0.5) else None
    expected = reference.moe_gate_dispatch(*arrays, bias, *options)
    upstream = [draw.normal(output.shape, output.dtype.name) for output in expected[:2]]
    *outputs, x_grad, scores_grad = with_gradients(
        poisoned, pmo.moe_gate_dispatch, arrays, upstream, to_tensor(bias), *options
    )
    for found, wanted in zip(outputs, expected[:5], strict=True):
        assert_same_bits(found, wanted)
    gradients = reference.moe_gate_dispatch_grad(expected, *upstream)
    magnitudes = reference.moe_gate_dispatch_grad(expected, *map(np.abs, upstream))
    assert_sums([x_grad, scores_grad], gradients, magnitudes, dtype)


def combine(draw, poisoned):
    width, top_k, dtype = draw.size(700) * draw.one_of(1, 8), draw.size(40), draw.one_of(*ALL_FLOATS)
    rows, tokens = draw.size(MOST_ELEMENTS // width), draw.size(MOST_ELEMENTS // (width * top_k))
    x, upstream = draw.normal((rows, width), dtype), draw.normal((tokens, width), dtype)
    weights = draw.normal((tokens, top_k), draw.one_of(dtype, "float32"))
    weights[draw.rng.random(weights.shape) < 0.2] = 0
    index = draw.ids(tokens, top_k, rows).astype(np.int32)

    def results(x, weights, upstream):
        return reference.moe_combine(x, weights, index), *reference.moe_combine_grad(x, weights, index, upstream)

    actual = with_gradients(poisoned, pmo.moe_combine, [x, weights, index], [upstream])
    assert_sums(actual, results(x, weights, upstream), results(*map(np.abs, (x, weights, upstream))), dtype)


def dot_interaction(draw, poisoned):
    count, width, dtype = draw.size(100), draw.size(50) * draw.one_of(1, 8), draw.one_of(*ALL_FLOATS)
    batch = draw.size(MOST_ELEMENTS // (count * max(count, width)))
    x, upstream = (
        draw.normal((batch, count, width), dtype),
        draw.normal((batch, width + count * (count - 1) // 2), dtype),
    )
    bottom = [draw.normal((batch, width), dtype)] if draw.chance(0.5) else []

    def results(x, upstream, bottom=None):
        return reference.dot_interaction(x, bottom), *reference.dot_interaction_grad(x, bottom, upstream)

    actual = with_gradients(poisoned, pmo.dot_interaction, [x, *bottom], [upstream])
    assert_sums(actual, results(x, upstream, *bottom), results(*map(np.abs, (x, upstream, *bottom))), dtype)


def index_fill(draw, poisoned):
    shape = []
    for _ in range(draw.size(4)):
        shape.insert(draw.one_of(0, len(shape)), draw.size(MOST_ELEMENTS // int(np.prod(shape))))
    axis = int(draw.rng.integers(-len(shape), len(shape)))
    dtype = draw.one_of("uint8", "int16", "int32", "int64", "complex64", *ALL_FLOATS)
    reach = shape[axis] + 2
    index = draw.rng.integers(-reach, reach, draw.size(reach), draw.one_of(np.int32, np.int64))
    # Small whole numbers, whose sums are exact in any order.
    x, upstream, value = (rounded(draw.rng.integers(-3, 4, size), dtype) for size in (shape, shape, ()))

    def fill(x, index, value):
        return pmo.index_fill(x, index, axis, value)

    actual = with_gradients(poisoned, fill, [x, index, value], [upstream], wanted=[0, 2])
    x_grad, value_grad = reference.index_fill_grad(index, axis, upstream)
    expected = reference.index_fill(x, index, axis, value), x_grad, rounded(value_grad, dtype)
    for found, wanted in zip(actual, expected, strict=True):
        assert_same_bits(found, wanted)


def encoder(draw, poisoned):
    format = draw.one_of(*WINT2_FAMILY)
    k_order = draw.one_of("natural", "permuted") if format == "wint2" else "natural"
    w = draw.normal((draw.size(3), 64 * draw.size(5), draw.size(150, 8)), draw.one_of(*FLOATS))
    (data,) = poisoned(lambda: [to_numpy(pmo.quantize(to_tensor(w), format, k_order=k_order).data)])
    weight = pmo.QuantizedWeight(format, w.shape, to_tensor(data))
    # A wrong code gives about twice the variance. test_quantize.py holds each format to its own, lower, limit.
    assert relative_error(to_numpy(weight.dequantize()), w) ** 2 < 0.16
    assert_same_bits(to_numpy(pmo.QuantizedWeight.from_packed(format, **weight.to_packed()).data), data)


def shuffle(draw, poisoned):
    w = draw.normal((draw.size(3), 64 * draw.size(6), 4 * draw.size(80)), draw.one_of(*FLOATS))
    weight = pmo.quantize(w, draw.one_of("wint4", "wint8"))
    (data,) = poisoned(lambda: [to_numpy(shuffled(*weight.to_packed().values(), weight.op_attribute))])
    assert_same_bits(data, to_numpy(weight.data))


def exchange(draw, poisoned):
    experts, top_k = draw.size(1024), draw.size(32)
    ranks, ids = draw.size(min(experts, 64)), draw.ids(draw.size(20_000 // top_k), top_k, experts).astype(np.int32)
    sent, _, counts = poisoned(
        lambda: [*map(to_numpy, calls.call("pmo_plan_exchange", to_tensor(ids), experts, ranks))]
    )
    firsts = np.arange(ranks + 1) * experts // ranks
    wanted = [np.flatnonzero(((ids >= firsts[rank]) & (ids < firsts[rank + 1])).any(-1)) for rank in range(ranks)]
    assert counts.tolist() == [*map(len, wanted)]
    assert sent.tolist() == [*np.concatenate(wanted), *[-1] * (ids.size - counts.sum())]


OPERATORS = (sorting, gate_dispatch, combine, dot_interaction, index_fill, encoder, shuffle, exchange)


def test_operator(device, poisoned, case_seed):
    OPERATORS[case_seed % len(OPERATORS)](Draw(case_seed), poisoned)
