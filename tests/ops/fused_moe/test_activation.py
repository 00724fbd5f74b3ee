"""An activation's parameters reach every kernel, the layer and exported graphs."""

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from tests.support.differentiate import STATIC_MODES, differentiate
from tests.support.moe_cases import Case
from tests.support.tensors import FLOATS, assert_same_bits, relative_error, to_numpy, to_tensor

CLAMPED = pmo.Activation("swiglu_clamped", limit=2.5, alpha=0.75)


def test_the_reference_clamps_at_the_limit():
    ones, x = np.ones((1, 1)), np.array([[9.0]])
    y = reference.fused_moe(x, np.ones((1, 1, 2)), ones[None], ones, np.zeros((1, 1), int), activation=CLAMPED)
    assert y.item() == pytest.approx(2.5 / (1 + np.exp(-0.75 * 2.5)) * 3.5)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("tokens", [1, 70])
def test_results_and_gradients(device, tokens, dtype):
    case = Case.random(tokens, 64, 64, 3, 2, dtype, activation=CLAMPED, biases=True).safe_from_jumps()
    case.check_gradients()


def test_after_a_decoded_product(device):
    case = Case.random(5, 64, 64, 3, 2, "float16", activation=CLAMPED, kind="wint4", w2_kind="plain", biases=True)
    case.x *= 4
    case.compare(case.solve()["y"])


def test_the_defaults_are_those_of_the_name(device):
    case = Case.random(5, 16, 16, 3, 2, "float32", activation="swiglu_clamped", biases=True).safe_from_jumps()
    assert_same_bits(case.solve()["y"], case.but(activation=pmo.Activation("swiglu_clamped")).solve()["y"])


@pytest.mark.parametrize("mode", STATIC_MODES)
def test_in_a_static_graph(mode):
    layer = pmo.nn.MoE(16, 8, 4, 2, activation=CLAMPED, shared_intermediate_size=8)
    x = 9 * np.random.default_rng(0).standard_normal((5, 16), np.float32)
    plain = pmo.nn.MoE(16, 8, 4, 2, activation="swiglu_clamped", shared_intermediate_size=8)
    plain.set_state_dict(layer.state_dict())
    (eager,), (eager_grad,) = differentiate(layer, [x], [x])
    (y,), (x_grad,) = differentiate(layer, [x], [x], mode=mode)
    assert max(relative_error(y, eager), relative_error(x_grad, eager_grad)) < 1e-6
    assert relative_error(to_numpy(plain(to_tensor(x))), eager) > 0.1


def test_calibration_sees_them():
    x, errors = 9 * paddle.randn([512, 64]), []
    layer = pmo.nn.MoE(64, 64, 2, 1, activation=CLAMPED, renormalize=False)
    state, exact = {name: value.clone() for name, value in layer.state_dict().items()}, to_numpy(layer(x))
    for calibrated_with in (CLAMPED, "swiglu_clamped"):
        layer.set_state_dict(state)
        layer.activation = calibrated_with
        layer.quantize("wint2", calibration=x).activation = CLAMPED
        errors.append(relative_error(to_numpy(layer(x)), exact))
    assert errors[0] < errors[1]


@pytest.mark.parametrize(
    ("name", "parameters", "error", "message"),
    [
        ("tanh", {}, ValueError, "activation is 'tanh' but must be one of silu"),
        ("silu", {"limit": 1}, TypeError, "silu has no parameter limit; it has none"),
        ("swiglu_clamped", {"beta": 1}, TypeError, "it has limit and alpha"),
        *(
            ("swiglu_clamped", {"limit": bad}, ValueError, "must be a positive number")
            for bad in (0, -1, 1e39, float("nan"), "7", True)
        ),
    ],
)
def test_bad_parameters(name, parameters, error, message):
    with pytest.raises(error, match=message):
        pmo.Activation(name, **parameters)
