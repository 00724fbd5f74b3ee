"""The product dequantises and rounds with its own code. The reference must agree with it to the bit."""

import subprocess
import sys

import numpy as np
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops.formats import FORMATS
from paddle_moe_ops.quant.encoder import row_order
from paddle_moe_ops.quant.rounding import rounded_rows
from paddle_moe_ops.reference import minifloats, scaled, trellis, wintx
from tests.support.tensors import assert_same_bits
from tests.support.weights import TRELLISES

VARIANTS = [
    (name, k_order, group_size, zero_point)
    for name, format in FORMATS.items()
    for k_order in format.k_orders
    for group_size in format.group_sizes
    for zero_point in {False, "zero_point" in format.optional_names}
]
variants = pytest.mark.parametrize(("format", "k_order", "group_size", "zero_point"), VARIANTS)


def quantized(format, k_order, group_size, zero_point, columns):
    w = np.random.default_rng(0).standard_normal((2, 320, columns)).astype(np.float16)
    return pmo.quantize(w, format, k_order=k_order, group_size=group_size, zero_point=zero_point)


@variants
@pytest.mark.parametrize("columns", [1, 37, 64])
def test_dequantised_values(format, k_order, group_size, zero_point, columns):
    weight = quantized(format, k_order, group_size, zero_point, columns)
    packed = weight.packed_expert(1)
    if format in minifloats.FORMATS:
        expected = minifloats.decode(format, **packed)
    elif "scale" in packed:
        expected = (trellis if format in TRELLISES else scaled).decode(format, **packed)
    else:
        expected = wintx.decode(format, k_order=k_order, **packed)
    assert_same_bits(weight.dequantize_expert(1), expected)


@variants
@pytest.mark.parametrize("middle", [64, 128])
def test_cut_and_joined_arrays_keep_their_values(format, k_order, group_size, zero_point, middle):
    weight, found = quantized(format, k_order, group_size, zero_point, 40), FORMATS[format]
    packed, expected = weight.packed_expert(0), weight.dequantize_expert(0)

    def values(arrays):
        stacked = {name: array[None] for name, array in arrays.items()}
        return pmo.QuantizedWeight.from_packed(format, k_order=k_order, **stacked).dequantize_expert(0)

    by_rows = [found.cut(packed, rows, [range(40)]) for rows in (range(middle), range(middle, 320))]
    by_columns = [found.cut(packed, range(320), [columns]) for columns in (range(12), range(12, 40))]
    assert_same_bits(values(by_rows[1]), expected[middle:])
    assert_same_bits(values(by_columns[1]), expected[:, 12:])
    assert_same_bits(values(found.join_rows(by_rows)), expected)
    assert_same_bits(values(found.join_columns(by_columns)), expected)


@pytest.mark.parametrize("format", ["w8a8", "fp8"])
def test_rounded_rows(format):
    rng = np.random.default_rng(0)
    rows = (rng.standard_normal((8, 256)) * rng.lognormal(0, 3, 256)).astype(np.float32)
    rows[0], rows[1, 3], rows[2, 5], rows[3] = 0, np.inf, np.nan, 1e-45
    rows[4] = np.resize([scaled.LARGEST_LEVEL[format], 0.5, 1.5, -2.5, 17, 19], 256)  # ties
    levels, scales = scaled.quantize_rows(rows, format)
    np.testing.assert_array_equal(rounded_rows(rows, FORMATS[format]), levels.astype(np.float32) * scales, strict=True)


def test_the_permuted_order():
    np.testing.assert_array_equal(row_order(64, "permuted")[wintx.POSITION_OF_PERMUTED_ROW], np.arange(64))


@pytest.mark.slow
def test_the_product_does_not_load_the_reference():
    program = "import sys, paddle_moe_ops.checkpoint.convert; sys.exit('paddle_moe_ops.reference' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
