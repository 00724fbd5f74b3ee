"""A format is its rows and one module: what follows from a row, and which rows are refused."""

import importlib.machinery
import sys
import types
from dataclasses import replace

import numpy as np
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops.formats import FORMATS
from paddle_moe_ops.formats.layout import Layout
from paddle_moe_ops.formats.registry import formats_of
from paddle_moe_ops.formats.table import STORED_FORMATS, StoredFormat
from paddle_moe_ops.formats.windows import WindowsFormat
from tests.support.tensors import to_numpy

MADE_UP = StoredFormat(99, "MadeUp", "made-up", "made_up", words=8)


@pytest.mark.parametrize(
    ("fields", "tail_bytes"),
    [
        ({"scale_bits": 16}, 64),
        ({"scale_bits": 16, "zero_point_bits": 4}, 80),
        ({"scale_bits": 32, "zero_point_bits": 8}, 160),
        ({"record_scale_bits": 32}, 4),
        ({"scale_bits": 4, "zero_point_bits": 1, "spare_bits": 8}, 52),
    ],
)
def test_a_row_gives_the_sizes(fields, tail_bytes):
    layout = Layout(replace(MADE_UP, column_floats=2, **fields), 192, 40)  # 2 strips of 3 groups, in 8 records
    tails_end = 8320 + {64: 512, 4: 128, 80: 640, 160: 1280, 52: 512}[tail_bytes]
    assert (layout.tails_offset, layout.columns_offset, layout.expert_bytes) == (8320, tails_end, tails_end + 512)
    stored = np.zeros(layout.expert_bytes, np.uint8)
    assert layout.read_words(stored).shape == (2, 3, 8, 32)
    assert layout.tails(stored, np.uint8).shape == (2, 3, 1, tail_bytes)
    assert layout.column_floats(stored).shape == (2, 40)


def test_released_ids_keep_their_formats():
    names = ["wint2", "wint2.5", "wint2.75", *["wint4"] * 3, *["wint8"] * 3, "w8a8", "fp8"]
    assert [(row.id, row.name) for row in STORED_FORMATS[:11]] == list(enumerate(names, 1))
    assert len({row.id for row in STORED_FORMATS}) == len({row.key for row in STORED_FORMATS}) == len(STORED_FORMATS)


def test_a_row_without_a_module_is_an_error():
    with pytest.raises(ModuleNotFoundError, match=r"made-up has a row .* no module paddle_moe_ops.formats.made_up"):
        formats_of([*STORED_FORMATS, MADE_UP])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"record_scale_bits": 32}, "sets record_scale_bits, which the module integers would ignore"),
        ({"zero_point_bits": 4, "decoder": "trellis"}, "sets zero_point_bits"),
        ({"rotation": 64}, "sets rotation"),
        ({"window_bits": 12}, "sets window_bits"),
        ({"multiplier": 3}, "sets multiplier"),
        ({"name": "wint4", "scale_bits": 16}, "the rows of wint4 must differ in size"),
        ({"name": "wint2"}, "the rows of wint2 name different decoders"),
    ],
)
def test_a_row_that_would_be_misread_is_an_error(fields, message):
    with pytest.raises(ValueError, match=message):
        formats_of([replace(MADE_UP, **{"decoder": "integers"} | fields), *STORED_FORMATS][::-1])


def test_a_row_and_a_module_make_a_format(monkeypatch):
    class Nibbles(WindowsFormat):
        qweight_type, shifts, window_bits = "uint8", (4, 0), 4

    module = types.ModuleType("paddle_moe_ops.formats.made_up")
    module.FORMAT, module.__spec__ = Nibbles, importlib.machinery.ModuleSpec(module.__name__, None)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(FORMATS, "made-up", formats_of([replace(MADE_UP, spare_bits=8)])["made-up"])

    qweight = np.random.default_rng(0).integers(0, 256, (2, 3 * 33, 40), np.uint8)
    weight = pmo.QuantizedWeight.from_packed("made-up", qweight=qweight, super_scale=np.ones((2, 40), np.float32))
    assert weight.op_attribute == [99, 1, 192, 40]
    np.testing.assert_array_equal(to_numpy(weight.to_packed()["qweight"]), qweight)
    codes = qweight.reshape(2, 3, 33, 40).astype(int)
    levels = np.stack([codes[:, :, :32] >> 4, codes[:, :, :32] & 15], 3).reshape(2, 3, 64, 40) - 8
    np.testing.assert_array_equal(to_numpy(weight.dequantize()), (levels * (codes[:, :, 32:] & 15)).reshape(2, 192, 40))
