"""Gradients through traced and exported graphs, in which every tensor is used once."""

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from paddle_moe_ops._paddle.version import PADDLE_2
from tests.support.differentiate import fine_tuning
from tests.support.moe_cases import TOLERANCE, Case
from tests.support.tensors import relative_error, to_numpy, to_tensor

HIDDEN, EXPERTS, TOP_K = 128, 5, 2
WEIGHTS = ("w1", "w2", "b1", "b2")


class Experts(paddle.nn.Layer):
    def __init__(self, case, frozen=()):
        super().__init__()
        self.quantized = None
        for name in WEIGHTS:
            value = case.inputs.get(name)
            if isinstance(value, pmo.QuantizedWeight):
                self.quantized = value.format, value.shape
                self.register_buffer(name, value.to(paddle.get_device()).data)
            elif value is None:
                setattr(self, name, None)
            else:
                setattr(self, name, paddle.base.framework.EagerParamBase.from_tensor(to_tensor(value)))
                getattr(self, name).stop_gradient = name in frozen

    def forward(self, x, logits):
        weights, ids = pmo.route(logits, TOP_K)
        w1 = pmo.QuantizedWeight(self.quantized[0], self.quantized[1], self.w1) if self.quantized else self.w1
        return pmo.fused_moe(x, w1, self.w2, weights, ids, b1=self.b1, b2=self.b2)


def specs(dtype):
    return [InputSpec([None, HIDDEN], dtype), InputSpec([None, EXPERTS], "float32")]


# Paddle 2 fails this with its own Linear layer as well.
RETRACES = pytest.mark.skipif(PADDLE_2, reason="Paddle 2 cannot train a graph that it first ran under no_grad")


@pytest.fixture(params=["full graph", "sot", "exported"])
def make_static(request, tmp_path):
    def convert(layer, dtype):
        if request.param == "exported":
            paddle.jit.save(layer, str(tmp_path / "layer"), input_spec=specs(dtype))
            return fine_tuning(paddle.jit.load(str(tmp_path / "layer")))
        if request.param == "sot":
            return paddle.jit.to_static(layer, full_graph=False)
        return paddle.jit.to_static(layer, input_spec=specs(dtype), full_graph=True)

    return convert


def check_backward(static, case, trained):
    """`trained` names the parameters that must get a gradient."""
    logits = np.random.default_rng(0).standard_normal((len(case.y_grad), EXPERTS)).astype(np.float32)
    weights, ids = reference.route(logits, TOP_K)
    case = case.but(topk_weights=weights, topk_ids=ids)
    x_leaf, logits_leaf = to_tensor(case.x, stop_gradient=False), to_tensor(logits, stop_gradient=False)
    y = static(x_leaf, logits_leaf)
    y.backward(to_tensor(case.y_grad))

    # A loaded layer has other names for its parameters, but their shapes all differ.
    grads = {tuple(weight.shape): weight.grad for weight in static.parameters() if weight.grad is not None}
    assert len(grads) == len(trained)
    results = {"y": y, "x": x_leaf.grad} | {name: grads[case.inputs[name].shape] for name in trained}
    case.compare_gradients({name: to_numpy(tensor) for name, tensor in results.items()})
    expected = reference.route_grad(logits, ids, case.expected_gradients()["topk_weights"])
    assert relative_error(to_numpy(logits_leaf.grad), expected) <= TOLERANCE[case.dtype]


def make_case(dtype, tokens=33, bias=True, **kinds):
    return Case.random(tokens, HIDDEN, 48, EXPERTS, TOP_K, dtype, biases=bias, **kinds)


@pytest.mark.parametrize(("dtype", "bias"), [("float32", True), ("float32", False), ("bfloat16", True)])
def test_every_input(device, make_static, dtype, bias):
    case = make_case(dtype, bias=bias)
    check_backward(make_static(Experts(case), dtype), case, WEIGHTS if bias else WEIGHTS[:2])


def test_frozen_weights(device, make_static):
    case = make_case("float32")
    check_backward(make_static(Experts(case, frozen=("w1", "b2")), "float32"), case, ("w2", "b1"))


def test_quantised_weights(device, make_static):
    case = make_case("float32", kind="wint2-bytes", w2_kind="plain")
    check_backward(make_static(Experts(case), "float32"), case, WEIGHTS[1:])


def test_no_tokens(device, make_static):
    case = make_case("float32", tokens=0)
    check_backward(make_static(Experts(case), "float32"), case, WEIGHTS)


@RETRACES
def test_a_graph_first_traced_under_no_grad_still_trains(device, make_static):
    case = make_case("float32")
    static = make_static(Experts(case), "float32")
    with paddle.no_grad():
        static(
            to_tensor(case.x, stop_gradient=False),
            to_tensor(np.zeros((33, EXPERTS), np.float32), stop_gradient=False),
        )
    check_backward(static, case, WEIGHTS)


def test_an_export_keeps_no_preactivation(monkeypatch, tmp_path):
    rows = []

    def spy(*arguments):
        outputs = pmo._paddle.calls.call(*arguments)
        rows.append(outputs[1].shape[0])
        return outputs

    monkeypatch.setattr("paddle_moe_ops.ops.fused_call.call", spy)
    paddle.jit.save(Experts(make_case("float32")), str(tmp_path / "layer"), input_spec=specs("float32"))
    assert rows == [0]
