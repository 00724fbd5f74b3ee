"""The trellis formats as stored weights: their values, their bytes, and the test vectors of docs/trellis.md."""

import pickle
import re

import numpy as np
import pytest

from paddle_moe_ops import QuantizedWeight
from paddle_moe_ops.formats import FORMATS
from paddle_moe_ops.formats.table import TRELLIS_GAINS
from paddle_moe_ops.formats.trellis import ROTATION, gains_of, levels_of, windows_of
from paddle_moe_ops.reference import trellis
from tests.support import documents
from tests.support.moe_cases import Case
from tests.support.tensors import FLOATS, assert_same_bits, rounded, to_numpy
from tests.support.weights import TRELLISES, random_packed

formats = pytest.mark.parametrize("format", TRELLISES)


def with_every_gain(format, shape):
    """Column n has a first group that starts with n % 33 zero bits."""
    packed = random_packed(format, shape)
    first_words = packed["qweight"].view(np.uint32)[:, 0]
    first_words[:] = (first_words | 1 << 31).astype(np.int64) >> np.arange(shape[2]) % 33
    return packed


@formats
def test_the_documented_vectors(format):
    pattern = rf"^{re.escape(format)}\n((?: .*\n)+)"
    block = re.search(pattern, documents.code("docs/trellis.md", "text"), re.MULTILINE)[1]
    stated = {name: numbers.split() for name, numbers in re.findall(r"^  (\w+)(.*\n(?:   .*\n)*)", block, re.MULTILINE)}
    words = np.uint32([[int(word, 16)] for word in stated["words"]])
    (form,), ones = FORMATS[format].forms, np.ones((1, 1), np.float32)
    windows = windows_of(words, form)
    assert windows[[0, 1, 31], 0].tolist() == [int(window, 16) for window in stated["windows"]]
    assert levels_of(windows[[0, 1, 31]], form).ravel().tolist() == [*map(int, stated["levels"])]
    assert gains_of(words[0]).tolist() == [*map(int, stated["gain"])]
    weight = QuantizedWeight.from_packed(format, qweight=words[None], scale=8 * ones)
    assert weight.dequantize_expert(0).ravel().tolist() == [*map(int, stated["weights"])]


@formats
def test_the_documented_constants(format):
    (form,), page = FORMATS[format].forms, documents.prose("docs/trellis.md")
    assert f"| {format} | {form.id} | {form.words} | {form.window_bits} | 0x{form.multiplier:08X} |" in page
    assert f"| gain | {' | '.join(map(str, TRELLIS_GAINS))} |" in page


@formats
@pytest.mark.parametrize("shape", [(1, 64, 1), (3, 192, 33), (2, 128, 64)])
@pytest.mark.parametrize("dtype", FLOATS)
def test_any_words_are_kept_and_have_the_references_values(device, format, shape, dtype):
    packed = with_every_gain(format, shape)
    packed["scale"] = rounded(packed["scale"], dtype)
    weight = pickle.loads(pickle.dumps(QuantizedWeight.from_packed(format, **packed)))
    assert (weight.format, weight.shape, weight.group_size) == (format, list(shape), None)
    keywords = weight.to_packed()
    assert keywords.keys() == packed.keys()
    for name, expected in packed.items():
        assert_same_bits(to_numpy(keywords[name]), expected)
    assert_same_bits(to_numpy(weight.dequantize()), trellis.decode(format, **packed))


@formats
def test_stored_bytes_are_where_the_layout_says(format):
    packed, (form,) = random_packed(format, (2, 192, 40)), FORMATS[format].forms
    header, body = np.zeros(32, np.int32), np.zeros((2, form.words, 8, 4, 4), np.int32)
    header[:4] = 1, form.id, 192, 40
    for group, column in np.ndindex(3, 40):
        record, words = column // 32 * 3 + group, packed["qweight"][1, :, column].reshape(3, -1)[group]
        body[record // 4, :, column % 32 // 4, record % 4, column % 4] = words
    stored = to_numpy(QuantizedWeight.from_packed(format, **packed).data)[1]
    assert stored.tobytes() == header.tobytes() + body.tobytes() + np.pad(packed["scale"][1], (0, 24)).tobytes()


@formats
def test_many_rows_multiply_exactly_the_dequantised_values(format):
    """Token t picks out row t of the weights or of their negative, and nothing after that rounds."""
    weight, eye = QuantizedWeight.from_packed(format, **with_every_gain(format, (1, 128, 128))), np.eye(128, dtype="f")
    case = Case.random(256, 128, 128, 1, 1, "float32", activation="relu", gated=False)
    case.x, case.w1, case.w2, case.topk_weights[:] = np.concatenate([eye, -eye]), weight, eye[None], 1
    positive, negative = np.split(case.run("cpu"), 2)
    np.testing.assert_array_equal(positive - negative, weight.dequantize_expert(0))


def test_the_rotation_is_orthogonal():
    np.testing.assert_array_equal(ROTATION.T @ ROTATION, np.eye(64))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"scale": np.full((2, 8), np.inf, np.float32)}, ValueError, r"scale\[0, 0\] is inf"),
        ({"scale": np.ones((2, 2, 8), np.float32)}, ValueError, r"scale has shape \[2, 2, 8\] but must be \[2, 8\]"),
        ({"qweight": np.zeros((2, 8, 8), np.int32)}, ValueError, r"must be \[E, 6 \* K/64, N\] for trellis3"),
        ({"qweight": np.zeros((2, 12, 8), np.uint8)}, TypeError, "qweight is uint8 but must be int32 or uint32"),
        ({"super_scale": np.ones((2, 8), np.float32)}, TypeError, "trellis3 is made of qweight, scale, but got"),
        ({"k_order": "permuted"}, ValueError, "k_order is 'permuted' but must be 'natural' for trellis3"),
    ],
)
def test_bad_arrays_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        QuantizedWeight.from_packed("trellis3", **random_packed("trellis3", (2, 128, 8)) | changes)
