"""What w8a8 and fp8 add to fused_moe: quantised activations, tokens given in 8 bits, and smooth_scale."""

import re

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from paddle_moe_ops._paddle.host import as_tensor
from paddle_moe_ops._paddle.version import PADDLE_2
from paddle_moe_ops.reference import scaled
from tests.paddle.test_export import FULL_GRAPH, export, serve_afresh, served
from tests.support.moe_cases import EIGHT_BIT, TOLERANCE, Case, assert_close
from tests.support.tensors import FLOATS, assert_same_bits, relative_error, rounded, to_numpy, to_tensor
from tests.support.weights import random_quantized

formats = pytest.mark.parametrize("format", EIGHT_BIT)
token_counts = pytest.mark.parametrize("tokens", [2, 40, 700])


def identity(format, size):
    levels = np.eye(size).astype(scaled.LEVEL_TYPES[format])[None]
    return pmo.QuantizedWeight.from_packed(format, qweight=levels, scale=np.ones((1, size), np.float32))


def through(x, w1, w2, **options):
    """relu(x @ w1) @ w2, for one expert."""
    routing = to_tensor(np.ones((len(x), 1), np.float32)), to_tensor(np.zeros((len(x), 1), np.int32))
    return to_numpy(pmo.fused_moe(to_tensor(x), w1, w2, *routing, activation="relu", **options))


def smoothed(case):
    case.smooth_scale = np.float32(2 ** np.random.default_rng(0).uniform(-2, 2, case.w2.shape[:2]))
    return case


def in_eight_bits(case, device):
    """The keywords of fused_moe with the tokens quantised beforehand."""
    levels, scale = scaled.quantize_rows(case.x, case.w1.format)
    given = {"x": as_tensor(levels, device), "x_scale": to_tensor(scale), "out_dtype": case.x.dtype.name}
    return case.arguments(device) | given


@formats
@pytest.mark.parametrize("product", ["first", "second"])
@pytest.mark.parametrize("repeats", [1, 40])
def test_every_level_and_every_tie(device, format, product, repeats):
    levels = (
        np.arange(128 if format == "w8a8" else 127, dtype=np.uint8).view(scaled.LEVEL_TYPES[format]).astype(np.float32)
    )
    ties = (levels[1:] + levels[:-1]) / 2
    x = np.zeros((4, 128), np.float32)
    x[:, : len(ties)] = levels[:-1], ties, np.nextafter(ties, 0), np.nextafter(ties, 999)
    x[:, -1] = levels[-1]
    even = levels[(np.arange(len(ties)) + 1) // 2 * 2 % 128]
    expected = x.copy()
    expected[1:, : len(ties)] = even, levels[:-1], levels[1:]
    weights = [identity(format, 128), to_tensor(np.eye(128, dtype=np.float32)[None])]
    y = through(np.tile(x / 4, (repeats, 1)), *(weights if product == "first" else weights[::-1]))
    assert_same_bits(y, np.tile(expected / 4, (repeats, 1)))


@formats
@pytest.mark.parametrize("tokens", [1, 150])
def test_the_activation_is_rounded_then_smoothed_then_quantised(device, format, tokens):
    largest = scaled.LARGEST_LEVEL[format]
    # The sum, 1 + 2^-8, is 1 in bfloat16. Times the factor it would be past a tie, and 1 is just before it.
    tie, below = (100.5, 100) if format == "w8a8" else (100, 96)
    x, w1 = np.zeros((tokens, 64)), np.zeros((1, 64, 64))
    x[:, :2], w1[0, 0, :2], w1[0, 1, 0] = (1, 2**-8), 1, 1
    factors = np.ones((1, 64), np.float32)
    factors[0, :2] = tie - 0.1, largest
    y = through(
        rounded(x, "bfloat16"),
        to_tensor(rounded(w1, "bfloat16")),
        identity(format, 64),
        smooth_scale=to_tensor(factors),
    )
    assert (y[:, :2].astype(np.float32) == [below, largest]).all()


@formats
@token_counts
def test_zero_rows_give_the_biases(device, format, tokens):
    case = Case.random(tokens, kind=format, dtype="float32", biases=(False, True))
    case.x[::2] = 0
    np.testing.assert_allclose(case.check(device)[0], case.topk_weights[0] @ case.b2[case.topk_ids[0]], atol=1e-6)


@formats
@pytest.mark.parametrize("activation", ["relu", "swiglu_clamped"])
@pytest.mark.parametrize("poison", [np.nan, -np.inf])
@pytest.mark.parametrize("tokens", [2, 700])
def test_a_row_that_is_not_finite_gives_nan_for_its_token_alone(device, format, activation, poison, tokens):
    case = Case.random(tokens, kind=format, activation=activation)
    clean = case.run(device)
    case.x[1, 77] = poison
    y = case.run(device)
    assert np.isnan(y[1].astype(np.float32)).all()
    assert_same_bits(np.delete(y, 1, 0), np.delete(clean, 1, 0))


def test_the_largest_integer_sums(device):
    rows = 4096
    w1 = pmo.QuantizedWeight.from_packed(
        "w8a8", qweight=np.full((1, rows, 64), -128, np.int8), scale=np.ones((1, 64), np.float32)
    )
    w2 = to_tensor(np.eye(64, rows, dtype=np.float32)[None])
    for tokens in (1, 20):
        x, scale = np.full((tokens, rows), -128, np.int8), to_tensor(np.ones(tokens, np.float32))
        assert (through(x, w1, w2, x_scale=scale, out_dtype="float32")[:, :64] == rows * 128 * 128).all()


@formats
@token_counts
@pytest.mark.parametrize(
    ("dtype", "w1_kind"), [("float32", None), ("bfloat16", None), ("float32", "plain"), ("float16", "wint4")]
)
def test_smooth_scale(device, format, tokens, dtype, w1_kind):
    case = smoothed(Case.random(tokens, 128, 192, dtype=dtype, kind=w1_kind or format, w2_kind=format, biases=True))
    y = case.check(device)
    case.smooth_scale = case.smooth_scale[:, None]
    assert_same_bits(case.run(device), y)


@formats
@token_counts
@pytest.mark.parametrize(
    ("dtype", "w2_kind"), [("float32", None), ("bfloat16", None), ("float16", "plain"), ("bfloat16", "wint2")]
)
def test_tokens_in_eight_bits(device, format, tokens, dtype, w2_kind):
    case = Case.random(tokens, 192, 64, dtype=dtype, kind=format, w2_kind=w2_kind, biases=True)
    arguments = in_eight_bits(case, device)
    y = to_numpy(pmo.fused_moe(**arguments))
    case.compare(y)
    assert_same_bits(y, case.run(device))
    levels, scale = scaled.quantize_rows(case.x, format)
    arguments |= {
        "x": to_tensor(levels.view(np.uint8) if format == "fp8" else levels),
        "x_scale": to_tensor(scale[:, 0]),
    }
    assert_same_bits(to_numpy(pmo.fused_moe(**arguments | {"out_dtype": getattr(paddle, dtype)})), y)
    given = {"x": levels, "x_scale": scale, "out_dtype": case.x.dtype}
    np.testing.assert_array_equal(reference.fused_moe(**case.reference_arguments() | given), case.expected())


@formats
@pytest.mark.parametrize("leading", [(), (2, 3), (2, 0)])
def test_leading_axes_of_eight_bit_tokens(device, format, leading):
    case = Case.random(int(np.prod(leading)), kind=format)
    case = case.with_leading_axes(*leading)
    case.compare(to_numpy(pmo.fused_moe(**in_eight_bits(case, device))))


@token_counts
def test_nan_in_given_levels_or_scales(device, tokens):
    case = Case.random(tokens, kind="fp8")
    levels, scale = scaled.quantize_rows(case.x, "fp8")
    levels[0, 100], scale[1] = np.nan, np.nan
    given = {"x": to_tensor(levels.view(np.uint8)), "x_scale": to_tensor(scale)}
    y = to_numpy(pmo.fused_moe(**in_eight_bits(case, device) | given))
    assert np.isnan(y[:2].astype(np.float32)).all()
    assert_same_bits(y[2:], case.run(device)[2:])


@formats
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("tokens", [3, 300])
def test_gradients_pass_through_smooth_scale(device, format, dtype, tokens):
    case = Case.random(tokens, 192, 128, 5, 3, dtype, w2_kind=format, biases=True)
    case.smooth_scale = np.float32(np.random.default_rng(0).uniform(0.3, 3, (5, 128)))
    case.check_gradients()


@formats
def test_gradients_beside_eight_bit_tokens(device, format):
    case = Case.random(40, 128, 64, 5, 3, "bfloat16", kind=format, w2_kind="plain", biases=True)
    levels, scale = scaled.quantize_rows(case.x, format)
    names = ["w2", "topk_weights", "b1", "b2"]
    tensors = case.tensors(names) | {
        "x": as_tensor(levels, device),
        "x_scale": to_tensor(scale, stop_gradient=False),
    }
    pmo.fused_moe(**tensors, out_dtype="bfloat16").backward(to_tensor(case.y_grad))
    case.compare_gradients({name: to_numpy(tensors[name].grad) for name in names})
    assert tensors["x"].grad is None and tensors["x_scale"].grad is None


def test_straight_through_gradients_are_those_of_the_unquantised_layer_nearby():
    case = Case.random(50, 128, 64, 3, 2, "float32", kind="w8a8", biases=True)
    arguments = case.reference_arguments() | {"y_grad": case.y_grad}
    factors = np.float32(np.random.default_rng(0).uniform(0.3, 3, (3, 64)))
    found = reference.fused_moe_grad(**arguments, smooth_scale=factors)
    plain = reference.fused_moe_grad(
        **arguments | {"formats": (None, None), "w2": arguments["w2"] * factors[..., None]}
    )
    for name in ("x", "topk_weights", "b1", "b2"):
        assert relative_error(found[name], plain[name]) < 0.02


class Experts(paddle.nn.Layer):
    def __init__(self, case, device):
        super().__init__()
        self.format, self.shapes = case.w1.format, (case.w1.shape, case.w2.shape)
        self.register_buffer("w1", case.w1.to(device).data)
        self.register_buffer("w2", case.w2.to(device).data)
        self.register_buffer("smooth_scale", to_tensor(case.smooth_scale))

    def forward(self, x, x_scale, weights, ids):
        w1 = pmo.QuantizedWeight(self.format, self.shapes[0], self.w1)
        w2 = pmo.QuantizedWeight(self.format, self.shapes[1], self.w2)
        return pmo.fused_moe(
            x, w1, w2, weights, ids, x_scale=x_scale, smooth_scale=self.smooth_scale, out_dtype="bfloat16"
        )


@pytest.mark.slow
def test_eight_bit_tokens_in_an_export(device, tmp_path):
    cases = [smoothed(Case.random(tokens, kind="w8a8")) for tokens in (1, 300)]
    calls = [[*scaled.quantize_rows(case.x, "w8a8"), case.topk_weights, case.topk_ids] for case in cases]
    specs = [InputSpec([None, array.shape[1]], array.dtype.name, f"input{i}", True) for i, array in enumerate(calls[0])]
    export(Experts(cases[0], device), specs, calls, tmp_path)
    serve_afresh(device, tmp_path)
    for case, results in zip(cases, served(tmp_path), strict=True):
        for y in results:
            case.compare(y)


@formats
@pytest.mark.parametrize("full_graph", FULL_GRAPH)
def test_eight_bit_tokens_under_to_static(format, full_graph):
    case = smoothed(Case.random(9, kind=format))
    arguments, layer = in_eight_bits(case, "cpu"), Experts(case, "cpu")
    grads = []
    for run in (layer.forward, paddle.jit.to_static(layer, full_graph=full_graph)):
        # Paddle 2 can differentiate a custom op only with respect to all its inputs.
        weights = to_tensor(case.topk_weights, stop_gradient=PADDLE_2)
        y = run(arguments["x"], arguments["x_scale"], weights, arguments["topk_ids"])
        case.compare(to_numpy(y))
        if not PADDLE_2:
            y.backward(to_tensor(case.x))
            grads.append(to_numpy(weights.grad))
    if grads:
        assert_close(*grads, TOLERANCE["float32"])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x_scale": None}, ValueError, "x is int8 but must be float32, float16 or bfloat16, unless x_scale is given"),
        ({"out_dtype": None}, ValueError, "out_dtype is None but must be float32, float16 or bfloat16, since x_scale"),
        ({"out_dtype": "int8"}, TypeError, "out_dtype is 'int8' but must be float32"),
        ({"out_dtype": "float16"}, ValueError, "b2 is bfloat16 but must be float16, like out_dtype"),
        ({"x": np.zeros((7, 128), np.float32)}, ValueError, "x is float32 but must be int8, since x_scale is given"),
        ({"x": np.zeros((7, 128), np.uint8)}, ValueError, "x is uint8 but must be int8"),
        (
            {"x": np.zeros((7, 128), np.float32), "x_scale": None},
            ValueError,
            "out_dtype is bfloat16 but must be float32",
        ),
        ({"w1": "fp8"}, ValueError, "x is int8 but must be float8_e4m3fn, or its bits as uint8"),
        ({"w1": "wint8"}, ValueError, "x_scale is given, so w1 must be quantised to w8a8 or fp8"),
        ({"w2": "wint8"}, ValueError, "smooth_scale is given, so w2 must be quantised to w8a8 or fp8"),
        ({"x_scale": 0.5}, TypeError, "x_scale is a float but must be a paddle.Tensor"),
        ({"x_scale": np.ones(1, np.float32)}, ValueError, "x_scale has shape [1] but must have shape [7] or [7, 1]"),
        ({"x_scale": np.ones(0, np.float32)}, ValueError, "x_scale has shape [0]"),
        ({"x_scale": np.ones(7)}, ValueError, "x_scale is float64 but must be float32"),
        ({"smooth_scale": np.ones(64, np.float32)}, ValueError, "must have shape [5, 64] or [5, 1, 64]"),
        ({"smooth_scale": np.ones((5, 0), np.float32)}, ValueError, "smooth_scale has shape [5, 0]"),
    ],
)
def test_bad_arguments_are_named(device, change, error, message):
    arguments = in_eight_bits(smoothed(Case.random(kind="w8a8", biases=(False, True))), device)
    for name, value in change.items():
        if name in ("w1", "w2"):
            value = random_quantized(tuple(arguments[name].shape), value).to(device)
        arguments[name] = to_tensor(value) if isinstance(value, np.ndarray) else value
    with pytest.raises(error, match=re.escape(message)):
        pmo.fused_moe(**arguments)
