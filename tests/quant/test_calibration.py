"""Calibrated quantisation: what it gains, that it loses nothing on thin evidence, and what it refuses."""

import hashlib

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops.nn.encoding import EncodingOptions
from paddle_moe_ops.nn.quantizing import quantize_experts
from paddle_moe_ops.quant import encoder
from tests.support.layer_cases import EVERYTHING, HIDDEN, Parent, arrays, expected
from tests.support.processes import run_with
from tests.support.tensors import FLOATS, assert_same_bits, relative_error, rounded, to_numpy, to_tensor

ENCODINGS = [("wint2", "natural"), ("wint2", "permuted"), ("wint2.5", "natural"), ("wint2.75", "natural")]
encodings = pytest.mark.parametrize(("format", "k_order"), ENCODINGS)
formats = pytest.mark.parametrize("format", ["wint2", "wint2.5", "wint2.75"])


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def correlated(tokens, width, seed=0, basis=0):
    """Tokens whose variances along random directions fall off as a model's do."""
    directions = np.linalg.qr(normal(width, width, seed=100 + basis))[0]
    sizes = np.arange(1, width + 1, dtype=np.float32) ** -0.75
    return normal(tokens, width, seed=seed + 1) * (sizes / np.sqrt(np.mean(sizes**2))) @ directions


def covariance(x):
    return x.T @ x


def decoded(w, format, **options):
    return to_numpy(pmo.quantize(w, format, **options).dequantize())


def stored(w, format="wint2", **options):
    return to_numpy(pmo.quantize(w, format, **options).data)


@encodings
def test_products_with_unseen_inputs_lose_less(format, k_order):
    w, seen, unseen = normal(2, 320, 37), correlated(2000, 320), correlated(500, 320, seed=1)
    plain, calibrated = (
        relative_error(unseen @ decoded(w, format, k_order=k_order, hessian=hessian), unseen @ w)
        for hessian in (None, covariance(seen))
    )
    assert calibrated < 0.45 * plain


@encodings
def test_important_rows_are_kept_better(format, k_order):
    w, important = normal(1, 128, 200), np.arange(128) % 13 == 5
    errors = (decoded(w, format, k_order=k_order, hessian=np.diag(1 + 999.0 * important)) - w)[0] ** 2
    assert errors[important].mean() < 0.25 * errors[~important].mean()


@formats
def test_the_identity_is_as_good_as_no_hessian_and_zeros_are_none(format):
    w = normal(1, 256, 300)
    plain = relative_error(decoded(w, format), w)
    assert relative_error(decoded(w, format, hessian=np.eye(256)), w) < 1.002 * plain
    assert_same_bits(stored(w, format, hessian=np.zeros((256, 256))), stored(w, format))


def test_a_function_gives_each_expert_its_own():
    w, hessians, asked = normal(3, 128, 20), [covariance(correlated(400, 128, basis=e)) for e in range(3)], []
    together = stored(w, hessian=lambda expert: asked.append(expert) or hessians[expert])
    assert asked == [0, 1, 2]
    for expert in range(3):
        assert_same_bits(together[expert], stored(w[expert, None], hessian=hessians[expert])[0])


@pytest.mark.parametrize("dtype", [*FLOATS, "float64"])
def test_only_a_hessians_values_matter(device, dtype):
    w, hessian = normal(1, 64, 20), rounded(covariance(correlated(400, 64)), dtype)
    tensor, wanted = to_tensor(hessian), stored(w, hessian=hessian)
    weight = pmo.quantize(to_tensor(w), "wint2", hessian=tensor)
    assert str(weight.data.place) == str(tensor.place)
    assert_same_bits(to_numpy(weight.data), wanted)
    assert_same_bits(to_numpy(tensor), hessian)
    if dtype == "float64":
        assert_same_bits(stored(w, hessian=hessian * 2.0**-900), wanted)


@formats
def test_dead_inputs_zero_columns_and_outliers_stay_in_their_place(format):
    w, x = normal(1, 192, 40), correlated(3, 192)
    x[:, 60:130] = 0
    ordinary = decoded(w, format, hessian=covariance(x))
    w[0, :, 1], w[0, 70, 2], w[0, :, 3] = 0, 1e15, 3e38
    result = decoded(w, format, hessian=covariance(x))
    assert np.isfinite(result).all() and not result[0, :, 1].any()
    assert_same_bits(result[..., 4:], ordinary[..., 4:])
    assert relative_error(ordinary[0, 60:130, 4:], w[0, 60:130, 4:]) < 0.5


def test_pieces_do_not_change_the_result(monkeypatch):
    w, hessian = normal(1, 128, 150), covariance(correlated(400, 128))
    whole = stored(w, hessian=hessian)
    monkeypatch.setattr(encoder, "PIECE_WEIGHTS", 1)
    assert_same_bits(stored(w, hessian=hessian), whole)


def print_digests():
    paddle.set_device("cpu")
    w, hessian = normal(1, 192, 100), covariance(correlated(400, 192))
    for format, k_order in ENCODINGS:
        test_products_with_unseen_inputs_lose_less(format, k_order)
        print(hashlib.sha256(stored(w, format, k_order=k_order, hessian=hessian)).hexdigest())


@pytest.mark.parametrize("isa", ["portable", "avx2"])
@pytest.mark.slow
def test_other_instruction_sets(isa):
    assert len(run_with(print_digests, isa=isa)) == len(ENCODINGS)


@pytest.mark.slow
def test_threads_change_no_bit(capsys):
    print_digests()
    assert run_with(print_digests, num_threads=pmo.cpu_threads() % 4 + 1) == capsys.readouterr().out.splitlines()


def with_entry(value):
    hessian = np.eye(64)
    hessian[3, 5] = value
    return hessian


@pytest.mark.parametrize(
    ("hessian", "error", "message"),
    [
        ([[1.0]], TypeError, "hessian is a list"),
        (np.ones((2, 64, 64)), ValueError, r"hessian has shape \[2, 64, 64\] but must have shape \[64, 64\]"),
        (np.eye(64, dtype=np.int32), TypeError, "hessian is int32 but must be float64"),
        (with_entry(np.nan), ValueError, r"hessian\[3, 5\] is nan"),
        (with_entry(-np.inf), ValueError, r"hessian\[3, 5\] is -inf"),
        (with_entry(0.5), ValueError, "hessian is not symmetric"),
        (-np.eye(64), ValueError, "hessian has a negative eigenvalue"),
        (lambda expert: None if expert else np.eye(64), TypeError, r"hessian\(1\) is a NoneType"),
    ],
)
def test_a_bad_hessian_is_named(hessian, error, message):
    with pytest.raises(error, match=message):
        pmo.quantize(normal(2, 64, 8), "wint2", hessian=hessian)


def plain_and_calibrated_errors(format, seen, unseen, **options):
    exact = expected(Parent(**options).moe, unseen)
    layers = (Parent(**options).moe.quantize(format, calibration=states) for states in (None, seen))
    return [relative_error(expected(layer, unseen), exact) for layer in layers]


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("wint2", {}),
        ("wint2", {"dtype": "bfloat16", "scoring": "sigmoid", "scale": 2.5, **EVERYTHING}),
        ("wint2.5", {"dtype": "float16", "gated": False, "activation": "gelu", "expert_bias": True}),
        ("wint2.75", {"activation": "swiglu_clamped", "scoring": "none", "renormalize": False}),
    ],
)
def test_a_layer_loses_less_on_unseen_tokens(device, format, options):
    seen = to_tensor(rounded(correlated(3000, HIDDEN), options.get("dtype", "float32")).reshape(6, -1, HIDDEN))
    plain, calibrated = plain_and_calibrated_errors(format, seen, correlated(500, HIDDEN, seed=1), **options)
    assert calibrated < 0.75 * plain


@pytest.mark.parametrize("seen", [correlated(1, HIDDEN), correlated(16, HIDDEN), np.zeros((5, HIDDEN))], ids=len)
def test_few_tokens_do_no_harm(seen):
    plain, calibrated = plain_and_calibrated_errors("wint2", seen, correlated(2000, HIDDEN, seed=1))
    assert calibrated <= plain


def test_experts_that_saw_no_token_gain_too():
    def output(calibration):
        layer = Parent(selection_bias=True).moe
        layer.selection_bias.set_value(np.float32([-9, -9, 0, 0, 0, 0]))
        if calibration is not False:
            layer.quantize("wint2", calibration)
        layer.selection_bias.set_value(np.float32([9, 9, 0, 0, 0, 0]))
        return expected(layer, correlated(500, HIDDEN, seed=1))

    exact = output(False)
    assert relative_error(output(correlated(2000, HIDDEN)), exact) < 0.75 * relative_error(output(None), exact)


@pytest.mark.parametrize("formats", [{"w1": "wint2"}, {"w2": "wint2"}, {"w1": "wint2.75", "w2": "wint2"}])
def test_each_weight_can_have_its_own_format(formats):
    def output(calibration, formats):
        layer = Parent().moe
        weights = quantize_experts(layer, formats, calibration, EncodingOptions("permuted"))
        assert {name: weight.format for name, weight in weights.items()} == formats
        assert all((weight.k_order == "permuted") == (weight.format == "wint2") for weight in weights.values())
        layer.set_expert_weights(**{"w1": layer.w1, "w2": layer.w2} | weights)
        return expected(layer, correlated(500, HIDDEN, seed=1))

    exact, seen = output(None, {}), correlated(3000, HIDDEN)
    assert relative_error(output(seen, formats), exact) < 0.9 * relative_error(output(None, formats), exact)


@pytest.mark.parametrize(
    ("calibration", "error", "message"),
    [
        ("states.npy", TypeError, "calibration is a str"),
        (np.ones((4, 63), np.float32), ValueError, r"calibration has shape \[4, 63\] but must have shape \[..., 64\]"),
        (np.ones((0, 64), np.float32), ValueError, "with a token"),
        (np.ones((4, 64), np.int64), TypeError, "calibration is int64"),
        (with_entry(np.nan), ValueError, r"calibration\[3, 5\] is nan"),
        (np.full((4, 64), 1e30, np.float32), ValueError, "activations that are not finite"),
    ],
)
def test_bad_calibration_is_named_and_changes_nothing(calibration, error, message):
    parent = Parent()
    with pytest.raises(error, match=message):
        parent.moe.quantize("wint2", calibration)
    for name, array in arrays(Parent()).items():
        assert_same_bits(arrays(parent)[name], array)
