"""mxfp4, nvfp4, fp8_block, and integers with zero points or groups of 32: values, sizes, stored bytes and encoders."""

import re

import ml_dtypes
import numpy as np
import pytest

from paddle_moe_ops import QuantizedWeight, quantize
from paddle_moe_ops._paddle.host import as_array
from paddle_moe_ops.formats import FORMATS, assemble
from paddle_moe_ops.quant import encoder
from paddle_moe_ops.reference import minifloats, scaled
from tests.quant.test_calibration import correlated, covariance, normal
from tests.support.moe_cases import Case
from tests.support.tensors import FLOATS, assert_same_bits, relative_error, rounded
from tests.support.weights import random_packed

E4M3 = ml_dtypes.float8_e4m3fn
OPTIONS = [
    *((format, {}) for format in minifloats.FORMATS),
    *((format, {"zero_point": True, "group_size": size}) for format in ("wint4", "wint8") for size in (None, 32, 128)),
]
each_encoder = pytest.mark.parametrize(("format", "options"), OPTIONS, ids=str)
BLOCKS = [(128, 128), (64, 64), (1, 128), (1, 64)]


def values(weight):
    return as_array(weight.dequantize())


def with_zero_points(format, shape, group_size, dtype):
    packed, middle = random_packed(format, shape, group_size, dtype), FORMATS[format].middle
    return packed | {"zero_point": np.random.default_rng(0).integers(-middle, middle, packed["scale"].shape, np.int8)}


def in_blocks(shape, block):
    grid = (shape[0], -(-shape[2] // block[0]), -(-shape[1] // block[1]))
    return random_packed("fp8_block", shape) | {"scale": np.random.default_rng(0).normal(0, 1e-3, grid).astype("f")}


def check_kept(format, packed):
    weight = QuantizedWeight.from_packed(format, **packed)
    kept = {name: as_array(tensor) for name, tensor in weight.to_packed().items()}
    assert kept.keys() == packed.keys()
    for name, array in packed.items():
        assert (kept[name].shape, kept[name].tobytes()) == (array.shape, array.tobytes())
    decode = minifloats.decode if format in minifloats.FORMATS else scaled.decode
    for expert, matrix in enumerate(values(weight)):
        assert_same_bits(matrix, decode(format, **{name: array[expert] for name, array in packed.items()}))
    return weight


@pytest.mark.parametrize("shape", [(1, 64, 1), (2, 320, 37)])
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_four_bit_floats_are_kept(device, format, shape):
    assert check_kept(format, random_packed(format, shape)).group_size == {"mxfp4": 32, "nvfp4": 16}[format]


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("shape", [(1, 64, 1), (2, 320, 200)])
def test_blocks_are_kept_with_their_partial_edges(device, shape, block):
    check_kept("fp8_block", in_blocks(shape, block))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("group_size", [None, 32, 64, 128])
@pytest.mark.parametrize("format", ["wint4", "wint8"])
def test_zero_points_are_kept(device, format, group_size, dtype):
    assert check_kept(format, with_zero_points(format, (2, 320, 36), group_size, dtype)).group_size == group_size


def test_the_documented_example():
    qweight = np.zeros((1, 1, 32), np.uint8)
    qweight[0, 0, [0, 16]] = 0xF1, 0x25
    weight = QuantizedWeight.from_packed("mxfp4", qweight=qweight, scale=np.uint8([[[127, 125]]]))
    assert values(weight)[0, [0, 1, 32, 33], 0].tolist() == [0.5, -6, 0.75, 0.25]


@pytest.mark.parametrize(
    ("format", "group_size", "dtype", "zero_points"),
    [
        *((format, None, "float32", False) for format in minifloats.FORMATS),
        *(
            (format, size, dtype, zero_points)
            for format in ("wint4", "wint8")
            for size in (32, 64, 128)
            for dtype in ("float32", "float16")
            for zero_points in (False, True)
        ),
    ],
)
def test_a_weight_is_at_most_a_tenth_larger_than_its_file(format, group_size, dtype, zero_points):
    packed = random_packed(format, (1, 1024, 256), group_size, dtype)
    in_file = packed["qweight"].nbytes + packed["scale"].nbytes
    if zero_points:
        packed["zero_point"] = np.zeros(packed["scale"].shape, np.int8)
        in_file += packed["scale"].size * FORMATS[format].bits // 8
    assert QuantizedWeight.from_packed(format, **packed).nbytes <= 1.1 * in_file


@pytest.mark.parametrize(
    ("format", "packed", "header", "tail"),
    [
        ("mxfp4", {"scale": np.uint8([[[126, 129]]])}, (21, 0, 32, 0), {0: b"\x7e\x81"}),
        ("nvfp4", {"scale": np.uint8([[[1, 2, 3, 4]]])}, (22, 0, 16, 0), {0: b"\1\2\3\4"}),
        ("fp8_block", {"scale": np.float32([[[2]]])}, (23, 0, 128, 0), {0: b"\0\0\0\x40"}),
        ("wint4", {"scale": np.float16([[[1], [2]]])}, (6, 1, 32, 0), {0: b"\0\x3c\0\x40"}),
        (
            "wint4",
            {"scale": np.float16([[1]]), "zero_point": np.int8([[-5]])},
            (16, 1, 0, 1),
            {0: b"\0\x3c", 64: b"\x33"},
        ),
        (
            "wint8",
            {"scale": np.float32([[[2], [-2]]]), "zero_point": np.int8([[[-127], [1]]])},
            (20, 0, 32, 1),
            {0: b"\0\0\0\x40", 128: b"\0\0\0\xc0", 256: b"\x01\x81"},
        ),
    ],
)
def test_bytes_are_where_the_layout_says(format, packed, header, tail):
    packed = random_packed(format, (1, 64, 1)) | packed
    stored = as_array(QuantizedWeight.from_packed(format, **packed).data)[0]
    assert stored[:36].view(np.int32).tolist() == [1, header[0], 64, 1, 0, 0, *header[1:]]
    words = FORMATS[format].forms[0].words
    if format in minifloats.FORMATS:
        assert stored[128:][: 512 * words].view(np.uint32)[::128].tobytes() == packed["qweight"].tobytes()
    expected = np.zeros(len(stored) - 256 - 512 * words, np.uint8)
    for place, content in tail.items():
        expected[place : place + len(content)] = list(content)
    assert_same_bits(stored[128 + 512 * words : -128], expected)


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("edge", [64, 128, 100])
def test_blocks_stay_as_large_as_a_cut_or_a_join_allows(block, edge):
    format, weight = FORMATS["fp8_block"], QuantizedWeight.from_packed("fp8_block", **in_blocks((1, 320, 300), block))
    packed, expected = weight.packed_expert(0), weight.dequantize_expert(0)
    runs = [range(edge, 2 * edge), range(edge)]
    width = min(block[0], edge if edge % 64 == 0 else 1)
    for piece in (
        format.cut(packed, range(128, 320), runs),
        format.join_columns([format.cut(packed, range(128, 320), [run]) for run in runs]),
    ):
        assert len(piece["scale"]) == 2 * edge // width
        assert_same_bits(minifloats.decode("fp8_block", **piece), expected[128:, np.concatenate(runs)])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("format", minifloats.FORMATS)
def test_every_code_and_scale_reaches_the_product(device, format, tokens, dtype):
    """The encoders make neither subnormal scales nor minus zero."""
    case, packed = Case.random(tokens, 192, 64, 2, 1, dtype), random_packed(format, (2, 192, 128))
    if format == "mxfp4":
        packed["scale"][:, :, 1] %= 3
    elif format == "nvfp4":
        packed["scale"][0] %= 12
        packed["global_scale"] *= np.float32([[1000], [0.1]])
    else:
        packed["qweight"][0] &= np.int8(-0x71)
        packed["scale"][0] *= 5000
    for expert in range(2):
        case.but(w1=QuantizedWeight.from_packed(format, **packed), topk_ids=case.topk_ids * 0 + expert).check()


@pytest.mark.parametrize(
    ("format", "options", "most"),
    [
        ("mxfp4", {}, 0.113),  # always taking the smaller scale gives 0.115
        ("nvfp4", {}, 0.089),  # always aiming at level 6 gives 0.095
        ("fp8_block", {}, 0.027),
        ("wint4", {"group_size": 32, "zero_point": True}, 0.082),
    ],
)
def test_the_error_on_normal_weights(device, format, options, most):
    w = normal(2, 320, 200)
    assert relative_error(values(quantize(w, format, **options)), w) < most


@pytest.mark.parametrize("format", ["wint4", "wint8"])
def test_zero_points_follow_a_shifted_range(format):
    w = np.abs(normal(2, 128, 40)) * np.float32([1, -1])[:, None, None]
    error = np.abs(values(quantize(w, format, group_size=64, zero_point=True)) - w).reshape(2, 2, 64, 40)
    assert (error.max(2) <= 0.5001 * np.abs(w).reshape(error.shape).max(2) / (2 ** int(format[-1]) - 1)).all()


def test_mxfp4_values_are_quantised_to_themselves():
    w = values(QuantizedWeight.from_packed("mxfp4", **random_packed("mxfp4", (2, 128, 40))))
    np.testing.assert_array_equal(values(quantize(rounded(w, "bfloat16"), "mxfp4")), w)


def test_ties_go_to_the_even_code():
    ratios = np.arange(-32, 33, dtype=np.float32) / 4
    expected = ratios.clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float32)
    np.testing.assert_array_equal(FORMATS["mxfp4"].nearest_levels(ratios), expected)


@each_encoder
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [0, 1e-30, 1e30])
def test_weights_of_any_size(format, options, size):
    w = normal(1, 128, 8).astype(np.float64) * size
    w[0, :32, 0] = 0
    assert np.linalg.norm(values(quantize(np.float32(w), format, **options)) - w) <= 0.13 * np.linalg.norm(w)


@each_encoder
def test_a_hessian_helps_unseen_inputs(format, options):
    w, seen, unseen = normal(2, 320, 37), correlated(2000, 320), correlated(500, 320, seed=1)
    plain, calibrated = (
        relative_error(unseen @ values(quantize(w, format, **options, hessian=hessian)), unseen @ w)
        for hessian in (None, covariance(seen))
    )
    assert calibrated < 0.45 * plain


@each_encoder
def test_pieces_do_not_change_the_result(monkeypatch, format, options):
    w = normal(1, 192, 300)
    whole = as_array(quantize(w, format, **options).data)
    monkeypatch.setattr(encoder, "PIECE_WEIGHTS", 1)
    assert_same_bits(as_array(quantize(w, format, **options).data), whole)


@pytest.mark.parametrize(
    ("format", "change", "error", "message"),
    [
        ("mxfp4", {"scale": np.full((2, 8, 8), 255, np.uint8)}, ValueError, "scale[0, 0, 0] is nan"),
        ("mxfp4", {"scale": np.ones((2, 8, 8), np.float32)}, TypeError, "must be uint8 or float8_e8m0fnu for mxfp4"),
        ("mxfp4", {"scale": np.ones((2, 8, 16), np.uint8)}, ValueError, "[2, 8, 16] but must be [2, 8, 8]"),
        ("mxfp4", {"qweight": np.ones((2, 8, 48), np.uint8)}, ValueError, "must be [E, N, K/2] for mxfp4, with K a"),
        ("mxfp4", {"qweight": np.ones((2, 8, 8, 16), np.uint8)}, ValueError, "must be [E, N, K/2]"),
        ("nvfp4", {"scale": np.full((2, 8, 16), 127, np.uint8)}, ValueError, "scale[0, 0, 0] is nan"),
        ("nvfp4", {"scale": np.full((2, 8, 16), -1, E4M3)}, ValueError, "scale[0, 0, 0] is negative"),
        (
            "nvfp4",
            {"global_scale": np.ones(2, np.float32)},
            ValueError,
            "global_scale has shape [2] but must be [2, 8]",
        ),
        ("nvfp4", {"global_scale": np.full((2, 8), np.inf, np.float32)}, ValueError, "global_scale[0, 0] is inf"),
        ("fp8_block", {"qweight": np.full((2, 8, 256), np.nan, E4M3)}, ValueError, "qweight[0, 0, 0] is nan"),
        ("fp8_block", {"qweight": np.zeros((2, 8, 96), E4M3)}, ValueError, "must be [E, N, K] for fp8_block"),
        ("fp8_block", {"scale": np.ones((2, 2, 1), np.float32)}, ValueError, "must be [2, 1, 2] or [2, 1, 4] or"),
        ("fp8_block", {"scale": np.full((2, 1, 2), np.inf, np.float32)}, ValueError, "scale[0, 0, 0] is inf"),
    ],
)
def test_bad_arrays_are_named(format, change, error, message):
    with pytest.raises(error, match=re.escape(message)):
        QuantizedWeight.from_packed(format, **random_packed(format, (2, 256, 8)) | change)


def test_only_integers_take_zero_points():
    with pytest.raises(ValueError, match="zero_point is True but mxfp4 has none"):
        quantize(normal(1, 64, 8), "mxfp4", zero_point=True)


def test_zero_points_are_never_dropped():
    format = FORMATS["wint4"]
    both = [quantize(normal(1, 64, 8), "wint4", zero_point=wanted).packed_expert(0) for wanted in (False, True)]
    for join in (format.join_rows, format.join_columns):
        with pytest.raises(ValueError, match="some pieces of a wint4 weight have a zero_point and some have none"):
            join(both)
    with pytest.raises(ValueError, match=r"expert 1 is made of .*zero_point int8 \[8\] but expert 0"):
        assemble(format, (2, 64, 8), "natural", "cpu", both.__getitem__)
