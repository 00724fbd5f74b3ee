"""fused_moe against its float64 reference."""

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from paddle_moe_ops._paddle import calls
from paddle_moe_ops.formats.table import STORED_FORMATS
from paddle_moe_ops.reference.fused_moe import activate
from tests.support.moe_cases import ACTIVATIONS, FORMATS, QUANTIZED, TOLERANCE, UNGATED, Case, assert_close
from tests.support.tensors import FLOATS, assert_same_bits, rounded, to_numpy, to_tensor
from tests.support.weights import dequantized, random_quantized

# The kernels change with the tokens for each expert.
TOKEN_COUNTS = (1, 2, 7, 16, 33, 128, 300, *(pytest.param(many, marks=pytest.mark.slow) for many in (1000, 5000)))


@pytest.mark.parametrize("tokens", TOKEN_COUNTS)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("hidden", "intermediate"), [(256, 128), (75, 37), (200, 72)])
def test_plain_weights(device, tokens, dtype, hidden, intermediate):
    Case.random(tokens, hidden, intermediate, experts=6, dtype=dtype).check(device)


@pytest.mark.parametrize("tokens", TOKEN_COUNTS)
@pytest.mark.parametrize("kind", QUANTIZED)
@pytest.mark.parametrize(("hidden", "intermediate", "dtype"), [(256, 128, "bfloat16"), (192, 64, "float16")])
def test_quantized_weights(device, tokens, kind, hidden, intermediate, dtype):
    Case.random(tokens, hidden, intermediate, experts=6, dtype=dtype, kind=kind).check(device)


@pytest.mark.parametrize("tokens", [1, 33, 1000])
@pytest.mark.parametrize("kind", QUANTIZED)
def test_quantized_weights_with_float32_tokens(device, tokens, kind):
    Case.random(tokens, 192, 64, experts=6, dtype="float32", kind=kind).check(device)


@pytest.mark.parametrize("tokens", [2, 33, 1000])
@pytest.mark.parametrize("kind", QUANTIZED)
def test_quantized_columns_that_fill_no_strip(device, tokens, kind):
    Case.random(tokens, 128, 37, kind=kind, w2_kind="plain", biases=True).check(device)
    Case.random(tokens, 75, 64, kind="plain", w2_kind=kind, biases=True).check(device)


@pytest.mark.parametrize("tokens", [1, 16, 300])
@pytest.mark.parametrize("kind", ["plain", "wint2-float", "wint4-128-float32", "w8a8", "fp8"])
@pytest.mark.slow
def test_long_sums(device, tokens, kind):
    Case.random(tokens, 2624, 576, experts=3, kind=kind).check(device)


@pytest.mark.parametrize("tokens", [3, 300])
@pytest.mark.parametrize(("kind", "dtype"), [("plain", "float32"), ("plain", "bfloat16"), ("wint2", "bfloat16")])
@pytest.mark.parametrize(
    ("activation", "gated"), [(name, True) for name in ACTIVATIONS] + [(name, False) for name in UNGATED]
)
def test_activations(device, tokens, kind, dtype, activation, gated):
    case = Case.random(tokens, dtype=dtype, kind=kind, activation=activation, gated=gated, biases=True)
    case.check(device)
    case.x *= 6  # past the clamp at 7
    case.check(device)


@pytest.mark.parametrize(("hidden", "intermediate"), [(1, 1), (1, 5), (3, 1)])
def test_narrowest_layers(device, hidden, intermediate):
    Case.random(40, hidden, intermediate, dtype="float32", biases=True).check(device)


@pytest.mark.parametrize("kind", ["plain", "wint2"])
@pytest.mark.slow
def test_over_100000_tokens(device, kind):
    Case.random(100_003, 64, 64, experts=7, kind=kind).check(device)


@pytest.mark.parametrize("tokens", [1, 200])
@pytest.mark.parametrize("kind", ["plain", "wint2-float"])
def test_most_experts_and_choices(device, tokens, kind):
    Case.random(tokens, 64, 64, experts=1024, top_k=32, kind=kind, gated=False).check(device)


@pytest.mark.parametrize("leading", [(), (1, 1), (2, 3), (2, 1, 3), (2, 0)])
def test_leading_axes(device, leading):
    case = Case.random(int(np.prod(leading)))
    case = case.with_leading_axes(*leading)
    case.check(device)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_routing_weights(device, dtype):
    case = Case.random(dtype=dtype)
    case.topk_weights = rounded(case.topk_weights, dtype)
    case.check(device)


@pytest.mark.parametrize("tokens", [1, 16, 300, 3000])
@pytest.mark.parametrize("kind", ["plain", *FORMATS])
def test_equal_inputs_give_equal_bits(device, tokens, kind):
    arguments = Case.random(tokens, 256, 128, experts=6, top_k=4, kind=kind).arguments(device)
    first = to_numpy(pmo.fused_moe(**arguments))
    for _ in range(3):
        assert_same_bits(to_numpy(pmo.fused_moe(**arguments)), first)


@pytest.mark.parametrize("tokens", [3, 300])
@pytest.mark.parametrize("kind", ["plain", "wint2"])
def test_preactivation_is_kept_by_pair_or_on_a_gpu_by_expert(device, tokens, kind):
    case = Case.random(tokens, kind=kind, biases=(True, False))
    w1, w2 = (case.tensors()[name] for name in ("w1", "w2"))
    data, formats = (
        ([w1, w2], [[], []]) if kind == "plain" else ([w1.data, w2.data], [w1.op_attribute, w2.op_attribute])
    )
    inputs = [to_tensor(case.x), *data, *map(to_tensor, (case.topk_weights, case.topk_ids, case.b1)), *[None] * 5]
    y, kept = calls.call("pmo_fused_moe", *inputs, 0, *formats, 0, 1, [])
    case.compare(to_numpy(y))
    products = np.einsum("th,ehn->ten", case.x.astype(float), dequantized(case.w1).astype(float)) + case.b1.astype(
        float
    )
    expected = np.take_along_axis(products, case.topk_ids[..., None], 1).reshape(case.topk_ids.size, -1)
    if device == "gpu":
        expected = expected[np.argsort(case.topk_ids.ravel(), kind="stable")]
    assert_close(to_numpy(kept), expected, TOLERANCE["bfloat16"])
    assert calls.call("pmo_fused_moe", *inputs, 0, *formats, 0, 0, [])[1].shape[0] == 0


def test_the_kinds_of_weight_reach_every_row_of_the_table():
    assert {random_quantized((1, 256, 8), kind).op_attribute[0] for kind in QUANTIZED} == {
        row.id for row in STORED_FORMATS
    }


def test_reference_on_a_worked_example():
    w1 = np.array([[[1.0, 2.0]], [[-1.0, 3.0]], [[2.0, -1.0]]])
    w2, b2 = np.array([[[10.0]], [[20.0]], [[30.0]]]), np.array([[1.0], [2.0], [3.0]])
    y = reference.fused_moe(
        np.array([[2.0]]), w1, w2, np.array([[0.5, 0.25, 9]]), np.array([[0, 1, 3]]), activation="relu", b2=b2
    )
    assert y.tolist() == [[0.5 * (2 * 4 * 10 + 1) + 0.25 * (0 + 2)]]


@pytest.mark.parametrize("activation", UNGATED)
def test_reference_activations_are_paddles(activation):
    z = np.linspace(-9, 9, 101)
    functions = paddle.nn.functional
    others = {"gelu_tanh": lambda z: functions.gelu(z, approximate=True), "relu2": lambda z: functions.relu(z) ** 2}
    function = others.get(activation) or getattr(functions, activation)
    np.testing.assert_allclose(activate(z, activation, gated=False), function(to_tensor(z)).numpy(), atol=1e-6)
