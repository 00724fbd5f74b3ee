"""QuantizedWeight: the public formats in and out, and the stored layout between them."""

from pathlib import Path

import ml_dtypes
import numpy as np
import paddle
import pytest

from paddle_moe_ops import QuantizedWeight
from paddle_moe_ops._paddle.host import as_array, as_tensor
from paddle_moe_ops.formats import FORMATS
from paddle_moe_ops.formats.layout import CodeKind
from paddle_moe_ops.formats.wint2 import code_kind
from paddle_moe_ops.reference import wintx
from tests.support.weights import random_packed

VECTORS = np.load(Path(__file__).parents[1] / "data/wintx_vectors.npz")
VARIANTS = [("wint2", "natural"), ("wint2", "permuted"), ("wint2.5", None), ("wint2.75", None)]
variants = pytest.mark.parametrize(("format", "k_order"), VARIANTS)


@variants
def test_published_vectors(device, format, k_order):
    prefix = format.replace(".", "_")
    packed = {name: VECTORS[f"{prefix}_{name}"] for name in FORMATS[format].packed_shapes([1, 64, 1])}
    expected = VECTORS[f"{prefix}_out_{k_order}" if k_order else f"{prefix}_out"]
    np.testing.assert_array_equal(wintx.decode(format, k_order=k_order, **packed), expected)
    weight = QuantizedWeight.from_packed(format, k_order=k_order, **packed)
    assert (weight.format, weight.shape, weight.k_order) == (format, [2, 256, 16], k_order or "natural")
    assert weight.nbytes == as_array(weight.data).nbytes
    assert weight.data.place.is_gpu_place() == ("gpu" in device)
    for dtype, element in [("float32", np.float32), (paddle.float16, np.float16), ("bfloat16", ml_dtypes.bfloat16)]:
        values = as_array(weight.dequantize(dtype))
        assert values.dtype == element
        np.testing.assert_array_equal(values, expected.astype(element))


@variants
@pytest.mark.parametrize("shape", [(1, 64, 1), (3, 192, 33), (2, 128, 64)])
@pytest.mark.parametrize("scale_type", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_to_packed_is_lossless(device, format, k_order, shape, scale_type):
    packed = random_packed(format, shape, dtype=scale_type)
    weight = QuantizedWeight.from_packed(format, k_order=k_order, **packed)
    keywords = weight.to_packed()
    assert keywords.get("k_order") == k_order
    for name, expected in packed.items():
        np.testing.assert_array_equal(as_array(keywords[name]), expected, strict=True)
    again = QuantizedWeight.from_packed(format, **keywords)
    np.testing.assert_array_equal(as_array(again.data), as_array(weight.data))
    np.testing.assert_array_equal(as_array(weight.dequantize()), wintx.decode(format, k_order=k_order, **packed))


@variants
def test_stored_bytes_are_where_the_layout_says(format, k_order):
    groups, columns, width = 3, 40, 64
    packed = random_packed(format, (2, 64 * groups, columns))
    stored = as_array(QuantizedWeight.from_packed(format, k_order=k_order, **packed).data)[1]
    format_id, words, tail = {"wint2": (1, 4, 16), "wint2.5": (2, 5, 0), "wint2.75": (3, 5, 64)}[format]
    header = np.zeros(32, np.int32)
    header[:6] = 1, format_id, 64 * groups, columns, k_order == "permuted", format == "wint2"
    body, tails = np.zeros((2, words, 8, 4, 4, 4), np.uint8), np.zeros((8, tail), np.uint8)
    for group, column in np.ndindex(groups, columns):
        strip, lane = divmod(column, 32)
        public = packed["qweight"][1, :, column].reshape(groups, -1)[group].copy().view(np.uint8)
        record = strip * groups + group
        body[record // 4, :, lane // 4, record % 4, lane % 4] = public[: 4 * words].reshape(words, 4)
        if format == "wint2":
            scale = packed["local_scale"][1, group // 2, column] >> (0 if group % 2 else 4) & 15
            tails[record, lane // 2] |= scale << 4 * (lane % 2)
        elif format == "wint2.75":
            tails[record, 2 * lane : 2 * lane + 2] = public[20:]
    per_column = [np.pad(packed[name][1], (0, width - columns)) for name in FORMATS[format].column_names]
    parts = [header, body, tails, np.zeros(-tails.size % 128, np.uint8), *per_column]
    assert stored.tobytes() == b"".join(part.tobytes() for part in parts)


def test_other_signs_and_strides_give_the_same_weight():
    packed = random_packed("wint2", (2, 128, 8), dtype="bfloat16")
    expected = as_array(QuantizedWeight.from_packed("wint2", k_order="natural", **packed).data)
    viewed = {
        "qweight": np.asfortranarray(packed["qweight"].view(np.int8)),
        "local_scale": as_tensor(packed["local_scale"].view(np.int8), "cpu"),
        "super_scale": packed["super_scale"].view(np.uint16),
        "code_scale": as_tensor(packed["code_scale"].T, "cpu").transpose([1, 0]),
        "code_zp": packed["code_zp"],
    }
    weight = QuantizedWeight.from_packed("wint2", k_order="natural", **viewed)
    np.testing.assert_array_equal(as_array(weight.data), expected)


def test_moves_between_devices(device):
    weight = QuantizedWeight.from_packed("wint2.5", **random_packed("wint2.5", (2, 64, 8)))
    on_cpu = weight.to("cpu")
    back = on_cpu.to(device)
    assert on_cpu.data.place.is_cpu_place()
    assert str(back.data.place) == str(weight.data.place)
    np.testing.assert_array_equal(as_array(back.data), as_array(weight.data))


@pytest.mark.parametrize(
    ("scale", "zp", "kind"),
    [
        (121, 956, CodeKind.INTEGER),
        (257, 0, CodeKind.INTEGER),
        (-257, 65535, CodeKind.INTEGER),
        (257, 1, CodeKind.FLOAT),
        (121, -1, CodeKind.FLOAT),
        (100.5, 37, CodeKind.FLOAT),
        (0, 2**20 - 1, CodeKind.FLOAT),
        (0, 2**20, CodeKind.ANY),
        (8200, -255 * 4100, CodeKind.ANY),
        (1e-20, 5, CodeKind.ANY),
        (3, 1e-20, CodeKind.ANY),
        (1, 0.5 - 2**-25, CodeKind.ANY),
        (2**23, 0, CodeKind.ANY),
    ],
)
def test_one_column_decides_the_code_kind(scale, zp, kind):
    assert code_kind(np.float32([121, scale]), np.float32([956, zp]), 0) == kind


@pytest.mark.parametrize(
    ("name", "value"),
    [("code_scale", np.nan), ("code_scale", 2.0**24), ("code_zp", -np.inf), ("code_zp", 3e38), ("super_scale", np.inf)],
)
def test_bad_values_are_refused_by_place(name, value):
    packed = random_packed("wint2", (2, 64, 8))
    packed[name][1, 5] = value
    with pytest.raises(ValueError, match=rf"{name}\[1, 5\]"):
        QuantizedWeight.from_packed("wint2", k_order="natural", **packed)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"format": "wint3"}, ValueError, "format is 'wint3' but must be one of wint2,"),
        ({"k_order": None}, ValueError, "wint2 needs k_order"),
        ({"k_order": "shuffled"}, ValueError, "k_order is 'shuffled'"),
        ({"format": "wint2.5", "k_order": "permuted"}, ValueError, "must be 'natural' for wint2.5"),
        ({"format": "wint2.75"}, TypeError, "wint2.75 is made of qweight, super_scale, but got"),
        ({"qweight": [1]}, TypeError, "qweight is a list"),
        ({"qweight": np.zeros((32, 8), np.uint8)}, ValueError, r"qweight has shape \[32, 8\]"),
        ({"qweight": np.zeros((2, 31, 8), np.uint8)}, ValueError, r"qweight has shape \[2, 31, 8\]"),
        ({"qweight": np.zeros((2, 32, 8), np.int32)}, TypeError, "qweight is int32 but must be uint8 or int8"),
        ({"local_scale": np.zeros((2, 2, 8), np.uint8)}, ValueError, r"local_scale .* must be \[2, 1, 8\]"),
        ({"code_zp": np.zeros((2, 8))}, TypeError, "code_zp is float64 but must be float32"),
        ({"super_scale": np.zeros((2, 8), np.int32)}, TypeError, "super_scale is int32"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    arguments = {"format": "wint2", "k_order": "natural", **random_packed("wint2", (2, 128, 8))}
    with pytest.raises(error, match=message):
        QuantizedWeight.from_packed(**arguments | change)


def test_data_must_belong_to_the_format_and_shape():
    weight = QuantizedWeight.from_packed("wint2.5", **random_packed("wint2.5", (2, 64, 8)))
    assert QuantizedWeight("wint2.5", (2, 64, 8), weight.data).op_attribute == [2, 1, 64, 8]
    with pytest.raises(ValueError, match="data has shape"):
        QuantizedWeight("wint2.75", weight.shape, weight.data)
    with pytest.raises(TypeError, match="must be uint8"):
        QuantizedWeight("wint2.5", weight.shape, as_tensor(as_array(weight.data).view(np.int8), "cpu"))
    with pytest.raises(ValueError, match="must hold layout 1"):
        QuantizedWeight("wint2.5", (2, 64, 9), weight.data).dequantize()
    with pytest.raises(TypeError, match="dtype is 'int4'"):
        weight.dequantize("int4")
