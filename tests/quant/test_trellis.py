"""The trellis encoders of the CPU and the GPU: their error, their feedback, and awkward weights."""

import hashlib

import ml_dtypes
import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops.quant import encoder
from tests.quant.test_calibration import correlated, covariance, decoded, normal, stored
from tests.support.processes import run_with
from tests.support.tensors import FLOATS, assert_same_bits, relative_error, rounded, to_numpy, to_tensor

LIMITS = {"trellis2": 0.083, "trellis2.5": 0.044, "trellis3": 0.023, "trellis4": 0.0070}  # of the relative MSE
formats = pytest.mark.parametrize("format", LIMITS)
on_each_device = pytest.mark.usefixtures("device")


def relative_mse(w, format, **options):
    return relative_error(decoded(w, format, **options), w) ** 2


@formats
@pytest.mark.parametrize("shape", [(2, 64, 1001), (3, 448, 70), (1, 8192, 24)])
@on_each_device
def test_error_on_normal_weights(format, shape):
    assert relative_mse(normal(*shape), format) <= LIMITS[format]


@formats
@on_each_device
def test_heavy_tails_meet_the_same_limit_in_as_few_bits(format):
    w = np.random.default_rng(0).standard_t(4, (1, 1024, 256)).astype(np.float32)
    weight = pmo.quantize(w, format)
    assert relative_error(to_numpy(weight.dequantize()), w) ** 2 <= LIMITS[format]
    assert 8 * weight.nbytes / w.size <= float(format.removeprefix("trellis")) + 0.08


@formats
@on_each_device
def test_products_with_unseen_inputs_lose_less(format):
    w, seen, unseen = normal(2, 320, 37), correlated(2000, 320), correlated(500, 320, seed=1)
    plain, calibrated = (
        relative_error(unseen @ decoded(w, format, hessian=hessian), unseen @ w) for hessian in (None, covariance(seen))
    )
    assert calibrated < 0.45 * plain


@formats
@on_each_device
def test_feedback_works_inside_a_single_group(format):
    w, x = normal(1, 64, 200), correlated(1000, 64)
    plain, calibrated = (relative_error(x @ decoded(w, format, hessian=h), x @ w) for h in (None, covariance(x)))
    assert calibrated < 0.7 * plain


@formats
@on_each_device
def test_the_identity_is_as_good_as_no_hessian_and_zeros_are_none(format):
    w = normal(1, 256, 300)
    assert relative_mse(w, format, hessian=np.eye(256)) < 1.02 * relative_mse(w, format)
    assert_same_bits(stored(w, format, hessian=np.zeros((256, 256))), stored(w, format))


@on_each_device
def test_a_function_gives_each_expert_its_own_hessian():
    w, hessians = normal(3, 128, 20), [covariance(correlated(400, 128, basis=e)) for e in range(3)]
    together = stored(to_tensor(w), "trellis2", hessian=hessians.__getitem__)
    for expert in range(3):
        assert_same_bits(together[expert], stored(w[expert, None], "trellis2", hessian=hessians[expert])[0])


@formats
@pytest.mark.parametrize("dtype", FLOATS)
def test_tensors_give_what_their_values_give_in_the_layout_of_from_packed(device, format, dtype):
    w = rounded(0.02 * normal(3, 192, 37), dtype)
    weight = pmo.quantize(tensor := to_tensor(w), format)
    assert str(weight.data.place) == str(tensor.place)
    assert_same_bits(to_numpy(weight.data), stored(w.astype(np.float32), format))
    repacked = pmo.QuantizedWeight.from_packed(format, **weight.to_packed())
    assert_same_bits(to_numpy(weight.data), to_numpy(repacked.data))


@formats
@pytest.mark.parametrize("exponent", [-110, 100])
@on_each_device
def test_magnitude_does_not_matter(format, exponent):
    w, factor = normal(1, 128, 20), np.float32(2.0**exponent)
    assert_same_bits(decoded(w * factor, format), decoded(w, format) * factor)


@formats
@pytest.mark.parametrize("dtype", FLOATS)
@on_each_device
def test_the_ends_of_a_type_decode_to_finite_values(format, dtype):
    limits, signs = ml_dtypes.finfo(rounded(0, dtype).dtype), np.sign(normal(1, 64, 16))
    huge, tiny = rounded(signs * limits.max, dtype), rounded(signs * limits.smallest_subnormal, dtype)
    assert relative_error(to_numpy(pmo.quantize(huge, format).dequantize(dtype)), huge) < 0.5
    assert relative_mse(tiny, format) <= 1


@formats
@pytest.mark.parametrize("hessian", [None, covariance(correlated(3, 256))], ids=["plain", "calibrated"])
@on_each_device
def test_zeros_and_outliers_stay_in_their_columns(format, hessian):
    w = normal(1, 256, 40)
    ordinary = decoded(w, format, hessian=hessian)
    w[0, 70, :3], w[0, :, 3], w[0, :, 4] = (-100, 1e4, 1e15), 0, 3e38
    result = decoded(w, format, hessian=hessian)
    assert np.isfinite(result).all() and not result[0, :, 3].any()
    np.testing.assert_allclose(result[0, 70, :3], w[0, 70, :3], rtol=0.3)
    assert_same_bits(result[..., 5:], ordinary[..., 5:])


@formats
@on_each_device
def test_a_group_of_zeros_stays_zero(format):
    w = normal(1, 256, 300)
    w[0, 64:128] = 0
    assert not decoded(w, format)[0, 64:128].any()
    assert relative_mse(w, format) <= LIMITS[format]


@on_each_device
def test_pieces_do_not_change_the_result(monkeypatch):
    w, hessian = normal(2, 128, 150), covariance(correlated(400, 128))
    whole = stored(w, "trellis2.5", hessian=hessian)
    monkeypatch.setattr(encoder, "PIECE_WEIGHTS", 1)
    monkeypatch.setattr(encoder, "GPU_PIECE_WEIGHTS", 1)
    assert_same_bits(stored(w, "trellis2.5", hessian=hessian), whole)


def test_the_gpu_encodes_columns_past_its_first_batch(gpu):
    w, chosen = rounded(normal(2, 1024, 2048), "bfloat16"), np.arange(19) % 3 % 2
    assert_same_bits(stored(to_tensor(w[chosen]), "trellis2"), stored(w, "trellis2")[chosen])


@pytest.mark.parametrize("format", ["trellis2", "wint2"])
def test_a_tensor_stays_on_its_gpu_whatever_the_current_device(gpu, format):
    w = to_tensor(normal(2, 64, 40))
    paddle.set_device("cpu")
    assert pmo.quantize(w, format).data.place.is_gpu_place()


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_weight_that_is_not_finite_is_named(device, value):
    w = normal(3, 128, 9)
    w[2, 100, 4] = value
    with pytest.raises(ValueError, match=r"w\[2, 100, 4\] is -?(nan|inf) but weights must be finite"):
        pmo.quantize(to_tensor(w), "trellis3")


def print_digests():
    paddle.set_device("cpu")
    w, hessian = normal(1, 192, 100), covariance(correlated(400, 192))
    for format in LIMITS:
        test_error_on_normal_weights(format, (3, 448, 70))
        test_products_with_unseen_inputs_lose_less(format)
        print(hashlib.sha256(stored(w, format, hessian=hessian)).hexdigest())


@pytest.mark.parametrize("isa", ["portable", "avx2"])
@pytest.mark.slow
def test_other_instruction_sets(isa):
    assert len(run_with(print_digests, isa=isa)) == len(LIMITS)


@pytest.mark.slow
def test_threads_change_no_bit(capsys):
    print_digests()
    assert run_with(print_digests, num_threads=pmo.cpu_threads() % 4 + 1) == capsys.readouterr().out.splitlines()
