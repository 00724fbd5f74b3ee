"""quantize: its error on ordinary and on awkward weights, the exactness of its search, and what it refuses."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops.formats import FORMATS
from paddle_moe_ops.formats.layout import CodeKind
from paddle_moe_ops.quant import encoder
from paddle_moe_ops.reference import wintx
from tests.support.tensors import FLOATS, assert_same_bits, relative_error, rounded, to_numpy, to_tensor

NORMAL_LIMITS = {"wint2": 0.108, "wint2.5": 0.096, "wint2.75": 0.079}
formats = pytest.mark.parametrize("format", NORMAL_LIMITS)
on_each_device = pytest.mark.usefixtures("device")


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def decoded(w, format, **options):
    return to_numpy(pmo.quantize(w, format, **options).dequantize())


def relative_mse(w, format, **options):
    return relative_error(decoded(w, format, **options), w) ** 2


@formats
@pytest.mark.parametrize("shape", [(2, 64, 1001), (3, 448, 70), (1, 8192, 48)])
@on_each_device
def test_error_on_normal_weights(format, shape):
    assert relative_mse(normal(*shape), format) <= NORMAL_LIMITS[format]


@on_each_device
def test_permuted_order_encodes_the_permuted_rows():
    w = normal(2, 192, 200)
    weight = pmo.quantize(w, "wint2", k_order="permuted", group_size=64)
    assert weight.k_order == "permuted"
    assert relative_error(to_numpy(weight.dequantize()), w) ** 2 <= NORMAL_LIMITS["wint2"]


@formats
@pytest.mark.parametrize("dtype", FLOATS)
def test_tensors_of_each_type_give_what_their_values_give(device, format, dtype):
    w = rounded(0.02 * normal(3, 128, 37), dtype)
    tensor = to_tensor(w, stop_gradient=False)
    weight = pmo.quantize(tensor, format)
    assert str(weight.data.place) == str(tensor.place)
    assert_same_bits(to_numpy(weight.data), to_numpy(pmo.quantize(w.astype(np.float32), format).data))
    assert_same_bits(to_numpy(tensor), w)


def test_strided_weights():
    w = normal(2, 40, 128)
    expected = decoded(w.swapaxes(1, 2).copy(), "wint2.5")
    assert_same_bits(decoded(w.swapaxes(1, 2), "wint2.5"), expected)
    assert_same_bits(decoded(to_tensor(w).transpose([0, 2, 1]), "wint2.5"), expected)


@formats
@on_each_device
def test_no_other_word_is_nearer(format):
    w = normal(1, 64, 20)
    packed = {name: to_numpy(value) for name, value in pmo.quantize(w, format).to_packed().items() if name != "k_order"}
    found = (wintx.decode(format, **packed) - w)[0] ** 2
    # Each value of a word in turn fills all words but for L; wint2.5's two chains are independent, so 512 do.
    values = np.arange(512) % 128 << 9 | np.arange(512) if format == "wint2.5" else np.arange(256)
    trials = {name: np.repeat(array, len(values), axis=0) for name, array in packed.items()}
    trials["qweight"][:] = values[:, None, None].astype(trials["qweight"].dtype)
    if format != "wint2":
        scale_bits = {"wint2.5": 8191, "wint2.75": 15}[format]
        trials["qweight"][:, -1] = trials["qweight"][:, -1] & ~scale_bits | packed["qweight"][:, -1] & scale_bits
    tried = (wintx.decode(format, **trials) - w) ** 2
    chain_lengths = {"wint2": [4] * 16, "wint2.5": [3, 4] * 9 + [1], "wint2.75": [3] * 21 + [1]}[format]
    starts = np.cumsum([0, *chain_lengths[:-1]])
    least = np.add.reduceat(tried, starts, axis=1).min(axis=0)
    np.testing.assert_allclose(np.add.reduceat(found, starts), least, rtol=1e-4, atol=1e-3)


@on_each_device
def test_wint2_codes_are_integers_that_every_kernel_decodes_alike():
    weight = pmo.quantize(normal(2, 64, 50), "wint2")
    (layout,) = FORMATS["wint2"].layouts(64, 50)
    assert [layout.read_header(stored).code_kind for stored in to_numpy(weight.data)] == [CodeKind.INTEGER] * 2
    packed = weight.to_packed()
    assert packed["super_scale"].dtype == paddle.bfloat16
    assert (to_numpy(packed["code_zp"]) + 255 * to_numpy(packed["code_scale"])).max() <= 32767


@formats
@pytest.mark.parametrize("exponent", [-110, -20, 100])
@on_each_device
def test_magnitude_does_not_matter(format, exponent):
    w, factor = normal(1, 128, 20), np.float32(2.0**exponent)
    assert_same_bits(decoded(w * factor, format), decoded(w, format) * factor)


@formats
@on_each_device
def test_small_float16_weights_keep_their_accuracy(format):
    assert relative_mse(rounded(1e-5 * normal(1, 256, 256), "float16"), format) <= NORMAL_LIMITS[format]


@formats
@pytest.mark.parametrize("dtype", FLOATS)
@on_each_device
def test_the_ends_of_a_type_decode_to_finite_values(format, dtype):
    limits, signs = ml_dtypes.finfo(rounded(0, dtype).dtype), np.sign(normal(1, 64, 16))
    huge, tiny = rounded(signs * limits.max, dtype), rounded(signs * limits.smallest_subnormal, dtype)
    assert relative_error(to_numpy(pmo.quantize(huge, format).dequantize(dtype)), huge) < 0.5
    assert relative_mse(tiny, format) <= 1


@formats
@on_each_device
def test_zeros_stay_zeros_and_harm_nothing_else(format):
    w = normal(2, 256, 300)
    w[0, 64:128], w[0, :, 7], w[1] = 0, 0, 0
    result = decoded(w, format)
    assert not result[w == 0].any()
    assert relative_error(result, w) ** 2 <= NORMAL_LIMITS[format]


@formats
@on_each_device
def test_heavy_tails_cost_less_than_twice_the_error(format):
    w = np.random.default_rng(0).standard_t(5, (1, 1024, 128)).astype(np.float32)
    assert relative_mse(w, format) <= 2 * NORMAL_LIMITS[format]


@formats
@on_each_device
def test_an_outlier_stays_in_its_column_and_no_group_is_worse_than_zeros(format):
    w = normal(1, 256, 32)
    plain = decoded(w, format)
    w[0, 70, :4] = 10, -100, 1e4, 1e15
    result = decoded(w, format)
    assert_same_bits(result[..., 4:], plain[..., 4:])
    assert (np.sign(result[0, 70, :4]) == np.sign(w[0, 70, :4])).all()
    errors, energies = (np.square(array.astype(np.float64)).reshape(4, 64, 32).sum(1) for array in (result - w, w))
    assert (errors <= energies).all()


@formats
@on_each_device
def test_pieces_do_not_change_the_result(monkeypatch, format):
    w = normal(2, 192, 150)
    whole = to_numpy(pmo.quantize(w, format).data)
    monkeypatch.setattr(encoder, "PIECE_WEIGHTS", 1)
    monkeypatch.setattr(encoder, "GPU_PIECE_WEIGHTS", 1)
    assert_same_bits(to_numpy(pmo.quantize(w, format).data), whole)


@pytest.mark.parametrize(("format", "k_order"), [("wint2", "permuted"), *((name, "natural") for name in NORMAL_LIMITS)])
@pytest.mark.parametrize("shape", [(3, 64, 1), (2, 448, 70), (2, 512, 256)])
def test_the_gpu_encodes_as_the_cpu_does(gpu, format, k_order, shape):
    w = rounded(0.02 * normal(*shape), "bfloat16")
    on_cpu, on_gpu = (pmo.quantize(to_tensor(w, place), format, k_order=k_order) for place in ("cpu", "gpu"))
    # The devices round sums differently, which can decide a near tie.
    assert (to_numpy(on_gpu.data) != to_numpy(on_cpu.data)).mean() < 0.01
    cpu_error, gpu_error = (relative_error(to_numpy(weight.dequantize()), w) for weight in (on_cpu, on_gpu))
    assert gpu_error == pytest.approx(cpu_error, rel=1e-4)
    repacked = pmo.QuantizedWeight.from_packed(format, **on_gpu.to_packed())
    assert_same_bits(to_numpy(on_gpu.data), to_numpy(repacked.data))


def test_the_gpu_encodes_experts_past_its_first_batch(gpu):
    w = rounded(normal(2, 1024, 2048), "bfloat16")
    chosen = np.arange(131) % 3 % 2
    expected = to_numpy(pmo.quantize(w, "wint2.5").data)[chosen]
    assert_same_bits(to_numpy(pmo.quantize(to_tensor(w[chosen]), "wint2.5").data), expected)


@pytest.mark.parametrize("isa", ["portable", "avx2"])
@pytest.mark.slow
def test_other_instruction_sets(isa):
    script = f"""
from {__name__} import *
for format in NORMAL_LIMITS:
    test_error_on_normal_weights(format, (3, 448, 70))
    test_no_other_word_is_nearer(format)
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"PADDLE_MOE_OPS_ISA": isa}, check=True)


def test_only_long_runs_show_progress(monkeypatch, capsys):
    monkeypatch.setattr(encoder, "SECONDS_BEFORE_PROGRESS_BAR", 3600)
    pmo.quantize(normal(1, 64, 8), "wint2")
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(encoder, "SECONDS_BEFORE_PROGRESS_BAR", 0)
    pmo.quantize(normal(1, 64, 8), "wint2")
    assert "quantising to wint2: 100%" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
def test_a_weight_that_is_not_finite_is_named(device, dtype, value):
    w = normal(3, 128, 9)
    w[2, 100, 4] = value
    with pytest.raises(ValueError, match=r"w\[2, 100, 4\] is -?(nan|inf) but weights must be finite"):
        pmo.quantize(to_tensor(rounded(w, dtype)), "wint2")


def test_a_fault_in_a_later_piece_of_an_array_is_named(device, monkeypatch):
    monkeypatch.setattr(encoder, "GPU_PIECE_WEIGHTS", 1)
    w = normal(3, 64, 9)
    w[2, 1, 4] = np.inf
    with pytest.raises(ValueError, match=r"w\[2, 1, 4\] is inf"):
        pmo.quantize(w, "wint2.5")


def test_a_tensor_of_another_type_is_named(device):
    with pytest.raises(TypeError, match="w is int32 but must be float32"):
        pmo.quantize(to_tensor(np.zeros((1, 64, 8), np.int32)), "wint2")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"w": [[[1.0]]]}, TypeError, "w is a list"),
        ({"w": normal(64, 8)}, ValueError, r"w has shape \[64, 8\] but must be \[E, K, N\]"),
        ({"w": normal(0, 64, 8)}, ValueError, "none of them 0"),
        ({"w": normal(1, 96, 8)}, ValueError, "K to be a multiple of 64"),
        ({"w": np.zeros((1, 64, 8))}, TypeError, "w is float64 but must be float32"),
        ({"format": "int2"}, ValueError, "format is 'int2'"),
        ({"group_size": 128}, ValueError, "group_size is 128 but must be 64"),
        ({"format": "wint2.5", "k_order": "permuted"}, ValueError, "k_order is 'permuted'"),
    ],
)
@on_each_device
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        pmo.quantize(**{"w": normal(1, 64, 8), "format": "wint2"} | change)
