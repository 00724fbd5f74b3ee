"""A parent layer around MoE with seeded weights, and its float64 reference."""

import numpy as np
import paddle

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from paddle_moe_ops._paddle.dtypes import dtype_name
from paddle_moe_ops.reference.route import sigmoid
from tests.support.moe_cases import FACTORS, TOLERANCE, assert_close, rounding_slack
from tests.support.tensors import relative_error, rounded, to_numpy, to_tensor

HIDDEN = 64
EVERYTHING = {
    "selection_bias": True,
    "router_bias": True,
    "expert_bias": True,
    "shared_intermediate_size": 24,
    "shared_gate": True,
}


class Parent(paddle.nn.Layer):
    def __init__(
        self, seed=0, format=None, calibrated=False, rank=0, shared=False, sizes=(HIDDEN, 64, 6, 2), **options
    ):
        super().__init__()
        self.moe = pmo.nn.MoE(*sizes, **options)
        if rank:
            self.moe.add_lora(rank, rank / 2)
        generator = np.random.default_rng(seed)
        for tensor in self.state_dict().values():
            values = rounded(generator.normal(0, 1 / 8, tensor.shape), dtype_name(tensor))
            tensor.set_value(to_tensor(values))
        if format or shared:
            self.moe.quantize(format, tokens(300) if calibrated else None, shared=shared)

    def forward(self, x):
        return self.moe(x)


def in_parts(parent):
    """A hook on the router makes the layer run it, the experts and the shared expert one by one."""
    parent.moe.router.register_forward_pre_hook(lambda *_: None)
    return parent


def tokens(*leading, dtype="float32", hidden=HIDDEN):
    return rounded(np.random.default_rng(leading).standard_normal((*leading, hidden)), dtype)


def arrays(layer):
    return {name: to_numpy(tensor).copy() for name, tensor in layer.state_dict().items()}


def reference_arguments(moe, x):
    """The keywords of reference.fused_moe for the routed experts."""
    state = {name: array.astype(np.float64) for name, array in arrays(moe).items()}
    weights = moe.expert_weights()
    w1, w2 = (to_numpy(w.dequantize() if isinstance(w, pmo.QuantizedWeight) else w) for w in weights)
    names = ("scoring", "renormalize", "num_groups", "top_groups", "group_score", "scale")
    rule = {name: getattr(moe, name) for name in names}
    logits = x.astype(np.float64) @ state["router.weight"] + state.get("router.bias", 0)
    topk_weights, topk_ids = reference.route(logits, moe.top_k, bias=state.get("selection_bias"), **rule)
    inputs = {"x": x, "w1": w1, "w2": w2, "topk_weights": topk_weights, "topk_ids": topk_ids}
    options = {"activation": moe.activation, "formats": tuple(getattr(w, "format", None) for w in weights)}
    if moe.lora is not None:
        options["lora"] = (*(state[name] for name in FACTORS), moe.lora.scale)
    return inputs | options | {name: state.get(name) for name in ("b1", "b2", "smooth_scale")}


def slack(moe, x):
    return rounding_slack(reference_arguments(moe, x))


def expected(moe, x):
    y = reference.fused_moe(**reference_arguments(moe, x))
    state, x = {name: array.astype(np.float64) for name, array in arrays(moe).items()}, x.astype(np.float64)
    if "shared.w1" in state:
        weights = sigmoid(x @ state["shared.gate"]) if "shared.gate" in state else np.ones((*x.shape[:-1], 1))
        shared = [
            to_numpy(w.dequantize()) if hasattr(w, "format") else to_numpy(w)[None] for w in moe.shared.expert_weights()
        ]
        y += reference.fused_moe(x, *shared, weights, np.zeros(weights.shape, int), activation=moe.activation)
    return y


def gradients(parent, x, run=None):
    """Of a fixed weighting of the result, as arrays by name, with the result as "y". They accumulate."""
    leaf = to_tensor(x, stop_gradient=False)
    y = (run or parent)(leaf)
    y.backward(to_tensor(rounded(np.cos(np.arange(x.size)).reshape(x.shape), dtype_name(y))))
    trained = {name: weight.grad for name, weight in parent.named_parameters() if weight.grad is not None}
    return {name: to_numpy(tensor).copy() for name, tensor in ({"y": y, "x": leaf.grad} | trained).items()}


def assert_all_close(actual, expected, tolerance):
    assert set(actual) == set(expected)
    for name in expected:
        assert relative_error(actual[name], expected[name]) <= tolerance, name


def check(parent, x, run=None):
    """Compare the parent, or another function that should equal it, with the reference."""
    y = to_numpy((run or parent)(to_tensor(x)))
    assert (y.shape, y.dtype) == (x.shape, x.dtype)
    assert_close(y, expected(parent.moe, x), TOLERANCE[x.dtype.name], slack(parent.moe, x))
    return y
