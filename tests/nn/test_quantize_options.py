"""layer.quantize with a shared expert, and with zero points."""

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from tests.support.checkpoints import weight_bytes
from tests.support.layer_cases import HIDDEN, Parent, arrays, check, tokens
from tests.support.tensors import assert_same_bits, relative_error, to_numpy, to_tensor

SHARED = {"shared_intermediate_size": 128, "shared_gate": True}


def weights(layer):
    return [*layer.expert_weights(), *layer.shared.expert_weights()]


@pytest.mark.parametrize(
    ("format", "shared", "expected"),
    [("mxfp4", True, "mxfp4"), ("wint2", "wint8", "wint8"), (None, "wint4", "wint4"), ("wint4", False, None)],
)
def test_the_formats_that_result(device, format, shared, expected):
    parent = Parent(format=format, shared=shared, **SHARED)
    assert [getattr(w, "format", None) for w in weights(parent.moe)] == [format] * 2 + [expected] * 2
    y, loaded = check(parent, tokens(9)), Parent(1, **SHARED)
    loaded.set_state_dict(parent.state_dict())
    assert_same_bits(to_numpy(loaded(to_tensor(tokens(9)))), y)


def test_an_option_goes_to_the_formats_that_take_it(device):
    parent = Parent(**SHARED)
    expected = pmo.quantize(to_numpy(parent.moe.shared.w2)[None], "wint4", group_size=32, zero_point=True)
    parent.moe.quantize("trellis2", group_size=32, zero_point=True, shared="wint4")
    assert weight_bytes(weights(parent.moe)[3]) == weight_bytes(expected)
    check(parent, tokens(9))


@pytest.mark.parametrize("calibration", [None, tokens(100)])
def test_routed_experts_get_zero_points(calibration):
    parent = Parent()
    parent.moe.quantize("wint4", calibration, zero_point=True)
    assert all("zero_point" in weight.to_packed() for weight in parent.moe.expert_weights())
    check(parent, tokens(9))


@pytest.mark.parametrize(("format", "options"), [("wint2", {}), ("wint4", {"shared_gate": False, "gated": False})])
def test_calibration_lowers_the_shared_experts_error(device, format, options):
    spread = np.random.default_rng(0).standard_normal((HIDDEN, HIDDEN)) / np.arange(1, HIDDEN + 1)[:, None]
    seen, unseen = (np.float32(tokens(count) @ spread) for count in (1000, 200))
    exact, plain, calibrated = (Parent(**SHARED | options).moe for _ in range(3))
    plain.quantize(None, shared=format)
    calibrated.quantize(None, seen, shared=format)
    exact, plain, calibrated = (to_numpy(layer(to_tensor(unseen))) for layer in (exact, plain, calibrated))
    assert relative_error(calibrated, exact) < 0.7 * relative_error(plain, exact)


def test_a_calibrated_eight_bit_shared_expert_needs_no_smooth_scale():
    parent, x = Parent(format="w8a8", shared=True, calibrated=True, **SHARED), to_tensor(tokens(50))
    assert [key for key in parent.state_dict() if "smooth" in key] == ["moe.smooth_scale"]
    assert relative_error(to_numpy(parent(x)), to_numpy(Parent(**SHARED)(x))) < 0.03


def test_a_traced_layer_follows():
    parent = paddle.jit.to_static(Parent(**SHARED), full_graph=True)
    check(parent, tokens(9))
    parent.moe.quantize(None, shared="wint4")
    check(parent, tokens(9))


def with_nan():
    parent = Parent(**SHARED)
    parent.moe.shared.w2.set_value(np.where(np.eye(128, HIDDEN, 3), np.nan, 0).astype(np.float32))
    return parent


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (Parent, {"shared": True}, "shared is True but the layer has no shared expert"),
        (lambda: Parent(shared_intermediate_size=24), {"shared": True}, r"shared.w2 has shape \[1, 24, 64\]"),
        (lambda: Parent(shared="wint8", **SHARED), {"shared": True}, "shared.w1 is already wint8"),
        (with_nan, {"shared": True}, r"shared.w2\[0, 0, 3\] is nan"),
        (lambda: Parent(**SHARED), {"shared": "int3"}, "'int3' but must be one of"),
        (lambda: Parent(**SHARED), {"shared": 2}, "shared is 2 but must be True, False or a format"),
        (lambda: Parent(**SHARED), {"shared": "fp8", "zero_point": True}, "zero_point is True but wint2 has none"),
        (lambda: Parent(**SHARED), {"shared": "fp8", "group_size": 32}, "group_size is 32 but must be"),
    ],
)
def test_a_failure_leaves_the_layer_unchanged(make, options, message):
    parent = make()
    before = arrays(parent)
    with pytest.raises((TypeError, ValueError), match=message):
        parent.moe.quantize("wint2", **options)
    assert arrays(parent).keys() == before.keys()
    for name, array in arrays(parent).items():
        assert array.tobytes() == before[name].tobytes()
