"""fused_moe against its float64 reference."""

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from paddle_moe_ops._paddle import calls
from paddle_moe_ops.reference.fused_moe import activate
from tests.support.moe_cases import ACTIVATIONS, FORMATS, QUANTIZED, TOLERANCE, UNGATED, Case, assert_close
from tests.support.tensors import FLOATS, assert_same_bits, rounded, to_numpy, to_tensor

# The kernels change with the tokens for each expert.
TOKEN_COUNTS = (1, 2, 7, 16, 33, 128, 300, 1000, 5000)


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
    Case.random(tokens, 128, 37, kind=kind, w2_kind="plain", biases=(True, True)).check(device)
    Case.random(tokens, 75, 64, kind="plain", w2_kind=kind, biases=(True, True)).check(device)


@pytest.mark.parametrize("tokens", [1, 16, 300])
@pytest.mark.parametrize("kind", ["plain", "wint2-float", "wint4-128-float32", "w8a8", "fp8"])
def test_long_sums(device, tokens, kind):
    Case.random(tokens, 2624, 576, experts=3, kind=kind).check(device)


@pytest.mark.parametrize("tokens", [3, 300])
@pytest.mark.parametrize(("kind", "dtype"), [("plain", "float32"), ("plain", "bfloat16"), ("wint2", "bfloat16")])
@pytest.mark.parametrize(
    ("activation", "gated"), [(name, True) for name in ACTIVATIONS] + [(name, False) for name in UNGATED]
)
def test_activations(device, tokens, kind, dtype, activation, gated):
    case = Case.random(tokens, dtype=dtype, kind=kind, activation=activation, gated=gated, biases=(True, True))
    case.check(device)
    case.x *= 6  # past the clamp at 7
    case.check(device)


@st.composite
def cases(draw):
    kinds = [draw(st.sampled_from(("plain",) * 4 + QUANTIZED)) for _ in range(2)]
    hidden, intermediate = (
        draw(st.integers(8, 200) if kind == "plain" else st.sampled_from([64, 128, 192])) for kind in kinds
    )
    experts = draw(st.integers(1, 11))
    activation = draw(st.sampled_from(ACTIVATIONS))
    case = Case.random(
        draw(st.integers(0, 20) | st.integers(0, 700)),
        hidden,
        intermediate,
        experts,
        draw(st.integers(1, experts)),
        dtype=draw(st.sampled_from(FLOATS)),
        kind=kinds[0],
        w2_kind=kinds[1],
        activation=activation,
        gated=activation == "swiglu_clamped" or draw(st.booleans()),
        biases=(draw(st.booleans()), draw(st.booleans())),
        seed=draw(st.integers(0, 2**16)),
    )
    generator = np.random.default_rng(draw(st.integers(0, 2**16)))
    routings = {
        "distinct": case.ids,
        "repeated": generator.integers(0, experts, case.ids.shape),
        "skewed": np.minimum(generator.geometric(0.6, case.ids.shape), experts) - 1,
        "partly absent": generator.integers(-2, experts + 2, case.ids.shape),
    }
    case.ids = routings[draw(st.sampled_from(list(routings)))].astype(draw(st.sampled_from(["int32", "int64"])))
    return case


@settings(max_examples=150)
@given(case=cases())
def test_any_shape_format_and_routing(device, case):
    case.check(device)


@pytest.mark.parametrize(("hidden", "intermediate"), [(1, 1), (1, 5), (3, 1)])
def test_narrowest_layers(device, hidden, intermediate):
    Case.random(40, hidden, intermediate, dtype="float32", biases=(True, True)).check(device)


@pytest.mark.parametrize("kind", ["plain", "wint2"])
def test_over_100000_tokens(device, kind):
    Case.random(100_003, 64, 64, experts=7, kind=kind).check(device)


@pytest.mark.parametrize("tokens", [1, 200])
@pytest.mark.parametrize("kind", ["plain", "wint2-float"])
def test_most_experts_and_choices(device, tokens, kind):
    Case.random(tokens, 64, 64, experts=1024, top_k=32, kind=kind, gated=False).check(device)


@pytest.mark.parametrize("leading", [(), (1, 1), (2, 3), (2, 1, 3), (2, 0)])
def test_leading_axes(device, leading):
    case = Case.random(int(np.prod(leading)))
    case.x, case.weights, case.ids = (a.reshape(*leading, a.shape[-1]) for a in (case.x, case.weights, case.ids))
    case.check(device)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_routing_weights(device, dtype):
    case = Case.random(dtype=dtype)
    case.weights = rounded(case.weights, dtype)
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
    w1, w2 = case.w1.on(device), case.w2.on(device)
    data, formats = (
        ([w1, w2], [[], []]) if kind == "plain" else ([w1.data, w2.data], [w1.op_attribute, w2.op_attribute])
    )
    inputs = [to_tensor(case.x), *data, *map(to_tensor, (case.weights, case.ids, case.b1)), *[None] * 5]
    y, kept = calls.call("pmo_fused_moe", *inputs, 0, *formats, 0, 1, [])
    case.compare(to_numpy(y))
    products = np.einsum("th,ehn->ten", case.x.astype(float), case.w1.values.astype(float)) + case.b1.astype(float)
    expected = np.take_along_axis(products, case.ids[..., None], 1).reshape(case.ids.size, -1)
    if device == "gpu":
        expected = expected[np.argsort(case.ids.ravel(), kind="stable")]
    assert_close(to_numpy(kept), expected, TOLERANCE["bfloat16"])
    assert calls.call("pmo_fused_moe", *inputs, 0, *formats, 0, 0, [])[1].shape[0] == 0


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
