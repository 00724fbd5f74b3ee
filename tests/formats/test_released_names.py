"""The import paths of 0.1.0, and the pickles that name them."""

import importlib
import pickle
from pathlib import Path

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops import formats
from paddle_moe_ops._paddle.version import PADDLE_2
from tests.support.tensors import assert_same_bits, to_numpy

RELEASE = Path(__file__).parents[1] / "data/released/0.1.0"
NAMES = {
    "quant": "QuantizedWeight quantize",
    "quant.weight": "QuantizedWeight assemble",
    "quant.host": "numpy_type require_array as_array expert_array as_tensor zeros place_of is_gpu moved contiguous",
    "quant.formats": "FORMATS FLOAT_TYPES GROUP_ROWS K_ORDERS Format ScaledFormat WeightOnlyFormat EightBitFormat "
    "find_format as_floats pack_local_scale unpack_local_scale",
    "quant.layout": "LAYOUT_VERSION STRIP_COLUMNS BUNDLE_RECORDS HEADER_BYTES CodeKind Header Layout code_kind "
    "require_finite",
    "quant.scaled_layouts": "WeightOnlyLayout EightBitLayout",
    "quant.joining": "join_rows join_columns",
    "quant.paddle_order": "column_rows paddle_qweight pack_levels",
}


@pytest.mark.parametrize("path", NAMES)
def test_import_paths(path):
    module = importlib.import_module(f"paddle_moe_ops.{path}")
    assert [name for name in NAMES[path].split() if not hasattr(module, name)] == []


def test_old_paths_lead_to_the_same_objects():
    assert pmo.quant.weight.QuantizedWeight is pmo.quant.QuantizedWeight is formats.QuantizedWeight
    assert pmo.quant.formats.FORMATS is formats.FORMATS
    wint2 = pmo.quant.formats.FORMATS["wint2"]
    assert (wint2.id, wint2.qweight_type, wint2.qweight_rows, wint2.has_code_map) == (1, "uint8", 16, True)


@pytest.mark.parametrize("format", formats.FORMATS)
def test_the_joining_functions_follow_the_format(format):
    packed, found = (
        pmo.quantize(np.eye(256, 256, dtype=np.float32)[None], format).packed_expert(0),
        formats.FORMATS[format],
    )
    halves = [found.cut(packed, range(first, first + 128), [range(256)]) for first in (0, 128)]
    sides = [found.cut(packed, range(256), [range(first, first + 128)]) for first in (0, 128)]
    for joined in (pmo.quant.joining.join_rows(found, halves), pmo.quant.joining.join_columns(found, sides)):
        for name, array in packed.items():
            assert_same_bits(joined[name], array)


def check(weights):
    assert [weight.format for weight, _ in weights] == ["wint2", "wint4", "fp8"]
    for weight, values in weights:
        assert_same_bits(to_numpy(weight.dequantize()), values)


@pytest.mark.skipif(PADDLE_2, reason="the file holds Paddle 3's tensors")
def test_weights_from_pickle():
    check(pickle.loads((RELEASE / "weights.pickle").read_bytes()))


@pytest.mark.skipif(PADDLE_2, reason="the file holds NumPy 2's arrays")
def test_weights_from_paddle_save():
    check(paddle.load(str(RELEASE / "weights.pdparams"), return_numpy=True))
