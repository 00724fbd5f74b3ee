"""wint4, wint8, w8a8 and fp8 as stored weights: their public arrays, their stored bytes and their encoder."""

import re

import ml_dtypes
import numpy as np
import paddle
import pytest

from paddle_moe_ops import QuantizedWeight, quantize
from paddle_moe_ops._paddle.host import as_array
from paddle_moe_ops._paddle.version import PADDLE_2
from paddle_moe_ops.quant import encoder
from paddle_moe_ops.reference import scaled
from tests.formats.test_quantized_weight import VECTORS
from tests.quant.test_calibration import correlated, covariance, normal
from tests.support.tensors import FLOATS, assert_same_bits, relative_error, rounded, to_tensor
from tests.support.weights import random_packed

WEIGHT_ONLY = [(format, size) for format in ("wint4", "wint8") for size in (None, 64, 128)]
variants = pytest.mark.parametrize(
    ("format", "group_size"), [*WEIGHT_ONLY, ("wint4", 32), ("wint8", 32), ("w8a8", None), ("fp8", None)]
)


def values(weight):
    return as_array(weight.dequantize())


@pytest.mark.parametrize("format", ["wint4", "wint8"])
def test_published_vectors(device, format):
    qweight, levels = VECTORS[f"{format}_qweight"], VECTORS[f"{format}_levels"]
    np.testing.assert_array_equal(scaled.levels(format, qweight), levels)
    scale = np.arange(1, 65, dtype=np.float16)[None] / 64
    for shape in (qweight.shape, qweight.shape[::-1]):
        weight = QuantizedWeight.from_packed(format, qweight=qweight.reshape(1, *shape), scale=scale)
        assert (weight.format, weight.shape, weight.group_size) == (format, [1, 128, 64], None)
        assert weight.data.place.is_gpu_place() == (device == "gpu")
        assert_same_bits(values(weight)[0], levels * scale.astype(np.float32))
        assert_same_bits(as_array(weight.to_packed()["qweight"])[0], qweight)


@pytest.mark.skipif(PADDLE_2, reason="needs Paddle 3's weight_quantize for the CPU")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("rows", [192, 256])
@pytest.mark.parametrize(("format", "group_size"), WEIGHT_ONLY)
def test_quantize_gives_the_bits_of_paddles_weight_quantize(format, group_size, rows, dtype):
    w = rounded(normal(2, rows, 48), dtype)
    w[0, :, 5] = np.resize([7, 0.5, -0.5, 1.5, 2.5, -2.5] if format == "wint4" else [127, 0.5, -0.5, 2.5], rows)  # ties
    ours, options = quantize(w, format, group_size=group_size).to_packed(), {"arch": 80, "group_size": group_size or -1}
    for expert in range(2):
        theirs = paddle.nn.quant.weight_quantize(to_tensor(w[expert]), f"weight_only_int{format[-1]}", **options)
        for name, tensor in zip(("qweight", "scale"), theirs, strict=True):
            assert_same_bits(as_array(ours[name])[expert], as_array(tensor))


@variants
@pytest.mark.parametrize(
    ("shape", "dtype"), [((1, 128, 4), "float32"), ((3, 192, 36), "float16"), ((2, 256, 64), "bfloat16")]
)
def test_to_packed_is_lossless(device, format, group_size, shape, dtype):
    packed = random_packed(format, shape, group_size, dtype)
    weight = QuantizedWeight.from_packed(format, **packed)
    assert (weight.shape, weight.group_size, weight.nbytes) == (list(shape), group_size, as_array(weight.data).nbytes)
    keywords = weight.to_packed()
    assert_same_bits(as_array(keywords["qweight"]).view(np.int8), packed["qweight"])
    assert_same_bits(as_array(keywords["scale"]), rounded(packed["scale"], dtype if "int" in format else "float32"))
    assert_same_bits(as_array(QuantizedWeight.from_packed(format, **keywords).data), as_array(weight.data))
    assert QuantizedWeight(format, shape, weight.data).op_attribute == weight.op_attribute
    for expert in range(shape[0]):
        steps = packed["scale"][expert].astype(np.float32).reshape(-1, shape[2]).repeat(group_size or shape[1], 0)
        levels = scaled.levels(format, packed["qweight"][expert]).astype(np.float32)
        assert_same_bits(values(weight)[expert], levels * steps[: shape[1]])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("format", "group_size"), WEIGHT_ONLY)
def test_weight_only_bytes_are_where_the_layout_says(format, group_size, dtype):
    groups, columns, bits = 3, 40, int(format[-1])
    packed = random_packed(format, (1, 64 * groups, columns), group_size, dtype)
    scale, levels = packed["scale"][0], scaled.levels(format, packed["qweight"][0]).astype(int) + 2 ** (bits - 1)
    scale[..., 0], scale[..., 1] = 0, -0.25
    header = np.zeros(32, np.int32)
    format_id = (4 if bits == 4 else 7) + (scale.itemsize // 2 if group_size else 0)
    header[:8] = 1, format_id, 64 * groups, columns, 0, 0, FLOATS.index(dtype), group_size or 0
    words, tails = np.zeros((2, 2 * bits, 8, 4, 4), np.uint32), np.zeros((8, 32 if group_size else 0), scale.dtype)
    for group, column in np.ndindex(groups, columns):
        record, lane = column // 32 * groups + group, column % 32
        fields = levels[64 * group : 64 * group + 64, column].reshape(2 * bits, -1) << np.arange(0, 32, bits)
        words[record // 4, :, lane // 4, record % 4, lane % 4] = fields.sum(-1)
        if group_size:
            tails[record, lane] = scale[64 * group // group_size, column]
    per_column = scale.astype(np.float64)
    if group_size:
        per_column = 2 ** np.ceil(np.log2(np.maximum(np.abs(per_column).max(0), 2.0**-100)))
    parts = [header, words, tails, np.pad(per_column.astype(np.float32), (0, 24))]
    assert as_array(QuantizedWeight.from_packed(format, **packed).data).tobytes() == b"".join(
        map(np.ndarray.tobytes, parts)
    )


@pytest.mark.parametrize(("format", "format_id"), [("w8a8", 10), ("fp8", 11)])
def test_eight_bit_bytes_are_where_the_layout_says(format, format_id):
    packed = random_packed(format, (1, 192, 37))
    header = np.pad(np.int32([1, format_id, 192, 37]), (0, 28))
    parts = [header, np.pad(packed["qweight"][0].T, ((0, 27), (0, 0))), np.pad(packed["scale"][0], (0, 27))]
    assert as_array(QuantizedWeight.from_packed(format, **packed).data).tobytes() == b"".join(
        map(np.ndarray.tobytes, parts)
    )


def test_other_types_and_strides_give_the_same_fp8_weight():
    packed = random_packed("fp8", (2, 64, 9))
    expected = as_array(QuantizedWeight.from_packed("fp8", **packed).data)
    for element in (np.uint8, ml_dtypes.float8_e4m3fn):
        qweight = np.asfortranarray(packed["qweight"].view(element))
        weight = QuantizedWeight.from_packed("fp8", qweight=qweight, scale=packed["scale"][:, None])
        assert_same_bits(as_array(weight.data), expected)


@variants
@pytest.mark.parametrize("columns", [1, 37])
def test_each_weight_gets_the_nearest_level(device, format, group_size, columns):
    w = normal(2, 192, columns) * np.float32([1, 1e-3, 0]).repeat(64)[:, None]
    weight = quantize(to_tensor(w), format, group_size=group_size)
    assert (weight.shape, weight.group_size) == ([2, 192, columns], group_size)
    size = group_size or 192
    largest = np.maximum.reduceat(np.abs(w), range(0, 192, size), axis=1).repeat(size, 1)[:, :192]
    step = largest / scaled.LARGEST_LEVEL[format]
    bound = np.maximum(np.abs(w) / 16, step / 1024) if format == "fp8" else step / 2
    assert (np.abs(values(weight) - w) <= 1.0001 * bound).all()
    assert_same_bits(values(QuantizedWeight.from_packed(format, **weight.to_packed())), values(weight))


@variants
def test_a_hessian_helps_unseen_inputs(format, group_size):
    w, seen, unseen = normal(2, 320, 37), correlated(2000, 320), correlated(500, 320, seed=1)
    plain, calibrated = (
        relative_error(unseen @ values(quantize(w, format, group_size=group_size, hessian=hessian)), unseen @ w)
        for hessian in (None, covariance(seen))
    )
    assert calibrated < 0.45 * plain


@variants
def test_pieces_do_not_change_the_result(monkeypatch, format, group_size):
    w = normal(1, 192, 151)
    whole = as_array(quantize(w, format, group_size=group_size).data)
    monkeypatch.setattr(encoder, "PIECE_WEIGHTS", 1)
    assert_same_bits(as_array(quantize(w, format, group_size=group_size).data), whole)


@pytest.mark.parametrize(
    ("format", "change", "error", "message"),
    [
        ("wint4", {"g_idx": np.zeros(1)}, TypeError, "wint4 is made of qweight, scale, perhaps zero_point, but got"),
        ("wint4", {"zero_point": np.zeros((2, 8), np.uint8)}, TypeError, "zero_point is uint8 but must be int8"),
        ("wint4", {"zero_point": np.zeros((2, 4, 8), np.int8)}, ValueError, "[2, 4, 8] but must be scale's [2, 8]"),
        ("wint4", {"zero_point": np.full((2, 8), 8, np.int8)}, ValueError, "zero_point[0, 0] is 8 but must be a level"),
        ("w8a8", {"zero_point": np.zeros((2, 8), np.int8)}, TypeError, "w8a8 is made of qweight, scale, but got"),
        ("wint4", {"k_order": "permuted"}, ValueError, "must be 'natural' for wint4"),
        (
            "wint4",
            {"qweight": np.zeros((2, 4, 100), np.int8)},
            ValueError,
            "must be [2, 4, K] for wint4, with K a multiple of 64",
        ),
        (
            "wint8",
            {"qweight": np.zeros((8, 256), np.int8)},
            ValueError,
            "qweight has shape [8, 256] but must be [2, 8, K]",
        ),
        ("wint8", {"qweight": np.zeros((2, 8, 64), np.int32)}, TypeError, "qweight is int32 but must be int8 or uint8"),
        ("wint8", {"scale": np.ones(8, np.float32)}, ValueError, "scale has shape [8] but must be [E, N] or"),
        (
            "wint8",
            {"scale": np.ones((2, 16, 8), np.float32)},
            ValueError,
            "be [2, 8] or [2, 8, 8] or [2, 4, 8] or [2, 2, 8]",
        ),
        ("wint8", {"scale": np.ones((2, 8))}, TypeError, "scale is float64"),
        ("wint4", {"scale": np.full((2, 4, 8), np.inf, np.float16)}, ValueError, "scale[0, 0, 0] is inf"),
        (
            "w8a8",
            {"scale": np.ones((2, 4, 8), np.float32)},
            ValueError,
            "scale has shape [2, 4, 8] but must be [2, 8],",
        ),
        ("w8a8", {"scale": np.full((2, 8), np.nan, np.float32)}, ValueError, "scale[0, 0] is nan"),
        ("w8a8", {"qweight": np.zeros((2, 8, 256), np.int8)}, ValueError, "must be [2, K, 8] for w8a8"),
        ("fp8", {"qweight": np.full((2, 64, 8), 255, np.uint8)}, ValueError, "qweight[0, 0, 0] is nan"),
        ("fp8", {"qweight": np.zeros((2, 64, 8), ml_dtypes.float8_e5m2)}, TypeError, "must be float8_e4m3fn or"),
    ],
)
def test_bad_arrays_are_named(format, change, error, message):
    with pytest.raises(error, match=re.escape(message)):
        QuantizedWeight.from_packed(format, **random_packed(format, (2, 256, 8)) | change)


@pytest.mark.parametrize(
    ("format", "group_size", "wanted"), [("wint4", 16, "128 or 64 or 32 or None"), ("fp8", 64, "None")]
)
def test_a_bad_group_size_is_named(format, group_size, wanted):
    with pytest.raises(ValueError, match=f"group_size is {group_size} but must be {wanted} for {format}"):
        quantize(normal(1, 128, 8), format, group_size=group_size)
