"""A trained layer on its own model's hidden states. The first run downloads the model, 2.7 GB.

If PADDLE_MOE_OPS_TEST_DATA names a folder, the hidden states and quantised weights (47 MB) are kept there. The
quantised tests then need no network and no model.
"""

import os
from pathlib import Path

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from tests.support.moe_cases import WINT2_FAMILY, assert_close
from tests.support.tensors import rounded, to_numpy, to_tensor

pytestmark = pytest.mark.slow

MODEL, LAYER, TOP_K = "ibm-granite/granite-3.1-1b-a400m-instruct", 12, 8
TEXT = (
    "The river rises in the hills to the north and reaches the sea after 340 kilometres. Barges once carried grain "
    "and timber along it, but the railway, opened in 1871, took most of that trade. Today the old towpath is a cycle "
    "route.\n\ndef mean(values):\n    return sum(values) / len(values)\n\n"
    "Quelle est la capitale du Japon ? C'est Tokyo."
)


def original_weights():
    """The router's, w1 and w2, in bfloat16."""
    layer = pmo.nn.MoE.from_pretrained(MODEL, LAYER)
    return [to_numpy(weight) for weight in (layer.router.weight, layer.w1, layer.w2)]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """Gives the arrays of a name, making them only if the folder lacks them."""
    folder = Path(os.environ.get("PADDLE_MOE_OPS_TEST_DATA") or tmp_path_factory.mktemp("granite"))
    folder.mkdir(parents=True, exist_ok=True)

    def load(name, make):
        path = folder / f"granite-{name}.npz"
        if not path.exists():
            partial = path.with_suffix(".partial.npz")
            np.savez(partial, **make())
            partial.rename(path)
        with np.load(path) as arrays:
            return dict(arrays)

    return load


@pytest.fixture(scope="module")
def inputs(prepared, tmp_path_factory):
    def make():
        from paddle_moe_ops.checkpoint.reader import Checkpoint
        from paddle_moe_ops.model.calibrating.text_calibration import TextCalibration
        from paddle_moe_ops.model.layerwise import Run

        paddle.set_device("cpu")
        (text := tmp_path_factory.mktemp("text") / "text.txt").write_text(TEXT)
        calibration = TextCalibration.read(Checkpoint(MODEL), text, 512)
        x = np.float32(Run(calibration.model, [*calibration.windows, *calibration.held_out]).reach(LAYER))
        return {"x": x, "logits": x @ np.float32(original_weights()[0])}

    arrays = prepared("inputs", make)
    return arrays["x"], arrays["logits"]


def quantized(prepared, format, name):
    def make():
        weight = original_weights()[1 if name == "w1" else 2]
        packed = pmo.quantize(np.ascontiguousarray(weight), format).to_packed()
        return {key: tensor.numpy() for key, tensor in packed.items() if key != "k_order"}

    tensors = {key: to_tensor(array) for key, array in prepared(f"{format}-{name}", make).items()}
    return pmo.QuantizedWeight.from_packed(format, k_order="natural", **tensors)


@pytest.mark.parametrize("format", WINT2_FAMILY)
def test_quantized(device, prepared, inputs, format):
    x, logits = rounded(inputs[0], "bfloat16"), inputs[1]
    w1, w2 = (quantized(prepared, format, name) for name in ("w1", "w2"))
    values = to_numpy(w1.dequantize()), to_numpy(w2.dequantize())
    expected = reference.fused_moe(x, *values, *reference.route(logits, TOP_K))
    for rows in (slice(0, 1), slice(-1, None), slice(8, 16), slice(None)):
        y = pmo.fused_moe(to_tensor(x[rows]), w1, w2, *pmo.route(to_tensor(logits[rows]), TOP_K))
        assert_close(to_numpy(y), expected[rows], 1e-2)


def test_the_original_weights_on_the_cpu(inputs):
    x, logits = inputs
    router, w1, w2 = (np.ascontiguousarray(weight, np.float32) for weight in original_weights())
    layer = pmo.nn.MoE(1024, 512, 32, TOP_K)
    layer.set_state_dict({"router.weight": router, "w1": w1, "w2": w2})
    assert_close(to_numpy(layer(to_tensor(x))), reference.fused_moe(x, w1, w2, *reference.route(logits, TOP_K)), 1e-4)
