"""The CPU's integer products for weight-only formats, which round each 64 values of a 16-bit row to one unit."""

import numpy as np
import pytest

import paddle_moe_ops as pmo
from tests.support.moe_cases import WEIGHT_ONLY, Case
from tests.support.tensors import FLOATS, relative_error, rounded


def one_expert(tokens, kind, hidden=128):
    return Case.random(tokens, hidden, 64, 1, 1, dtype="float16", kind=kind)


@pytest.mark.parametrize("tokens", range(1, 14))
def test_each_number_of_rows(tokens):
    one_expert(tokens, "wint2").check("cpu")


@pytest.mark.parametrize("kind", [*WEIGHT_ONLY, "wint2-float-permuted"])
@pytest.mark.parametrize("outlier", [1, 1000])
def test_the_error_stays_near_that_of_rounding_the_result(kind, outlier):
    case = one_expert(8, kind)
    case.x[:, 5] *= outlier
    case.x /= outlier**0.5
    expected = case.expected()
    assert relative_error(case.run("cpu"), expected) < 1.2 * relative_error(rounded(expected, "float16"), expected)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", ["wint8", "wint4"])
@pytest.mark.parametrize(
    ("hidden", "channels", "outlier"), [(1024, [5], 1e4), (128, [70], 3e4), (256, [0, 1, 64, 128, 255], 50)]
)
def test_an_outlier_with_small_weights_does_not_drown_its_neighbours(device, hidden, channels, outlier, kind, dtype):
    case = Case.random(4, hidden, 64, 1, 1, dtype=dtype)
    values = case.w1.astype(np.float32)
    values[:, channels] /= outlier
    weight = pmo.quantize(values, kind)
    case.w1, case.x[:, channels] = weight, outlier
    case.check(device)


def test_an_outlier_beyond_two_roundings():
    case = Case.random(2, 128, 64, 1, 1, dtype="bfloat16")
    case.w1[:, 3] = 0
    weight = pmo.quantize(case.w1, "wint8")
    case.w1, case.x[:, 3] = weight, 1e20
    case.check("cpu")


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_sum_of_a_group_does_not_overflow(sign):
    case = one_expert(2, "wint8")
    weight = pmo.quantize(np.full(case.w1.shape, sign / 128, np.float32), "wint8")
    case.w1, case.x[:] = weight, sign * (2 - 2**-10)
    case.check("cpu")


@pytest.mark.parametrize("outlier", [1e4, 1e15])
def test_an_outlier_that_the_rotation_spreads(outlier):
    case = Case.random(3, 128, 64, 1, 1, dtype="bfloat16", kind="trellis2-bytes")
    case.x[:, 70] = outlier
    case.check("cpu")


def test_more_groups_than_the_workspace_holds():
    Case.random(5, 32768, 8, 1, 1, dtype="float16", kind="wint4", w2_kind="plain").check("cpu")
