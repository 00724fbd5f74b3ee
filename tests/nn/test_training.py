"""nn.MoE in a training loop: routing, recompute, accumulation, frozen weights and static graphs."""

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute
from paddle.static import InputSpec

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from paddle_moe_ops._paddle.version import HAS_SOT, PADDLE_2
from paddle_moe_ops.ops.signature import DIFFERENTIABLE, FUSED_MOE, MOE_BLOCK
from tests.support.differentiate import fine_tuning
from tests.support.layer_cases import EVERYTHING, HIDDEN, Parent, arrays, assert_all_close, gradients, tokens
from tests.support.moe_cases import TOLERANCE, WEIGHT_ONLY
from tests.support.tensors import assert_same_bits, to_numpy, to_tensor

FULL_GRAPH = [True, False] if HAS_SOT else [True]


@pytest.mark.parametrize("leading", [(), (0,), (3, 11)])
def test_return_routing(device, leading):
    layer, x = Parent(**EVERYTHING).moe, tokens(*leading)
    y, routing = layer(to_tensor(x), return_routing=True)
    assert_same_bits(to_numpy(y), to_numpy(layer(to_tensor(x))))
    state = arrays(layer)
    logits = x.astype(np.float64) @ state["router.weight"] + state["router.bias"]
    weights, ids = reference.route(logits, 2, bias=state["selection_bias"])
    np.testing.assert_allclose(to_numpy(routing.logits), logits, atol=5e-3 if device == "gpu" else 1e-5)  # TF32
    np.testing.assert_allclose(to_numpy(routing.weights), weights, atol=5e-3 if device == "gpu" else 1e-5)
    assert_same_bits(to_numpy(routing.ids), ids)
    assert_same_bits(to_numpy(routing.counts), np.bincount(ids.ravel(), minlength=6).astype(np.int32))


def test_the_balancing_loss_evens_out_the_experts():
    layer, x = Parent(router_bias=True).moe, to_tensor(tokens(600))
    layer.router.bias.set_value(np.float32([4, 3, 0, 0, 0, 0]))
    optimizer, busiest = paddle.optimizer.SGD(1.0, layer.parameters()), []
    for _ in range(40):
        _, routing = layer(x, return_routing=True)
        busiest.append(int(routing.counts.max()))
        pmo.load_balancing_loss(routing.logits, routing.ids).backward()
        optimizer.step()
        optimizer.clear_grad()
    assert busiest[0] > 550
    assert busiest[-1] < 240


@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.parametrize("format", [None, "wint2"])
def test_recompute(device, format, use_reentrant):
    parent, x = Parent(format=format, **EVERYTHING), tokens(3, 11)
    expected = gradients(parent, x)
    parent.clear_gradients()
    actual = gradients(
        parent, x, lambda leaf: recompute(parent, leaf, use_reentrant=use_reentrant, preserve_rng_state=False)
    )
    assert_all_close(actual, expected, 1e-6)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gradients_accumulate(device, dtype):
    batches = [tokens(count, dtype=dtype) for count in (1, 20, 7)]
    apart = [gradients(Parent(dtype=dtype, **EVERYTHING), x) for x in batches]
    parent = Parent(dtype=dtype, **EVERYTHING)
    *_, together = (gradients(parent, x) for x in batches)
    names = [name for name, _ in parent.named_parameters()]
    sums = {name: sum(grads[name].astype(np.float64) for grads in apart) for name in names}
    assert_all_close({name: together[name] for name in names}, sums, TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("format", WEIGHT_ONLY)
def test_gradients_through_quantised_experts_are_those_of_their_values(device, format, dtype):
    parent, x = Parent(format=format, dtype=dtype, **EVERYTHING), tokens(40, dtype=dtype)
    plain = Parent(**EVERYTHING)
    state = {name: array.astype(np.float32) for name, array in arrays(parent).items()}
    state["moe.w1"], state["moe.w2"] = (to_numpy(weight.dequantize()) for weight in parent.moe.expert_weights())
    plain.set_state_dict(state)
    plain.moe.w1.stop_gradient = plain.moe.w2.stop_gradient = True
    assert_all_close(gradients(parent, x), gradients(plain, x.astype(np.float32)), TOLERANCE[dtype])


@pytest.mark.skipif(PADDLE_2, reason="Paddle 2's own operators refuse an empty batch")
@pytest.mark.parametrize("shared_gate", [True, False])
def test_no_tokens_give_every_parameter_a_zero_gradient(device, shared_gate):
    parent = Parent(**EVERYTHING | {"shared_gate": shared_gate})
    grads = gradients(parent, tokens(2, 0))
    for name, weight in parent.named_parameters():
        assert_same_bits(grads[name], np.zeros(weight.shape, np.float32))


@pytest.fixture
def calls(monkeypatch):
    """For each run of the op: the gradients that it will compute, and the elements that it keeps."""
    seen = []

    def spy(*arguments):
        outputs = pmo._paddle.calls.call(*arguments)
        name, *values = arguments
        op, kept = (MOE_BLOCK, outputs[5]) if name == MOE_BLOCK.name else (FUSED_MOE, outputs[1])
        bits = values[len(op.inputs) + op.attributes.index("wanted_gradients")]
        seen.append(([name for at, name in enumerate(DIFFERENTIABLE) if bits >> at & 1], int(np.prod(kept.shape))))
        return outputs

    for name in ("call", "call_directly"):
        monkeypatch.setattr(f"paddle_moe_ops.ops.fused_call.{name}", spy)
    return seen


def test_under_no_grad_nothing_is_kept(device, calls):
    with paddle.no_grad():
        y = Parent(**EVERYTHING)(to_tensor(tokens(9), stop_gradient=False))
    assert y.stop_gradient
    assert calls == [([], 0)]


def test_no_result_has_a_history_under_no_grad(device):
    layer, x = Parent().moe, to_tensor(tokens(9), stop_gradient=False)
    logits = to_tensor(tokens(9)[:, :6], stop_gradient=False)
    with paddle.no_grad():
        weights, ids = pmo.route(logits, 2)
        results = (
            weights,
            pmo.fused_moe(x, layer.w1, layer.w2, weights, ids),
            layer(x),
            pmo.index_fill(x, to_tensor(np.int32([2])), 0, 1),
        )
    assert [result.stop_gradient for result in results] == [True] * 4
    assert not x.stop_gradient and not layer.w1.stop_gradient


def test_frozen_weights_are_asked_for_no_gradient(device, calls):
    parent, x = Parent(), tokens(9)
    expected = gradients(Parent(), x)
    parent.moe.w1.stop_gradient = parent.moe.w2.stop_gradient = True
    del expected["moe.w1"], expected["moe.w2"]
    assert_all_close(gradients(parent, x), expected, 1e-6)
    assert calls == [(["x", "w1", "w2", "router_weight"], 9 * 2 * 128), (["x", "router_weight"], 9 * 2 * 128)]


def test_memory_kept_and_memory_for_frozen_weights(gpu):
    cuda, generator = paddle.device.cuda, np.random.default_rng(0)
    w1, w2 = (to_tensor(np.zeros((64, *shape), np.float16)) for shape in ((512, 1024), (512, 512)))
    x = to_tensor(np.ones((256, 512), np.float16), stop_gradient=False)
    routing = pmo.route(to_tensor(np.float32(generator.normal(size=(256, 64)))), 4)
    y_bytes, preactivation_bytes, slack = 256 * 512 * 2, 256 * 4 * 1024 * 2, 64 << 10
    start = cuda.memory_allocated()
    with paddle.no_grad():
        y = pmo.fused_moe(x, w1, w2, *routing)
    assert cuda.memory_allocated() - start <= y_bytes + slack
    y = pmo.fused_moe(x, w1, w2, *routing)
    assert cuda.memory_allocated() - start <= y_bytes + preactivation_bytes + slack
    y.backward(x.detach())
    assert cuda.memory_allocated() - start <= 2 * y_bytes + slack


class WithLosses(Parent):
    def forward(self, x):
        y, routing = self.moe(x, return_routing=True)
        auxiliary = pmo.load_balancing_loss(routing.logits, routing.ids) + pmo.router_z_loss(routing.logits)
        return y.astype("float32").square().mean() + 0.1 * auxiliary, routing.counts


def train(model, parameters, dtype):
    optimizer, history = paddle.optimizer.SGD(0.2, parameters), []
    for count in (20, 7, 33, 20, 20):
        loss, counts = model(to_tensor(tokens(2, count, dtype=dtype)))
        assert to_numpy(counts).sum() == 4 * count
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        history.append(float(loss))
    return history


@pytest.mark.parametrize("full_graph", FULL_GRAPH)
@pytest.mark.parametrize(("format", "dtype"), [(None, "float32"), ("wint2", "float32"), (None, "bfloat16")])
@pytest.mark.slow
def test_to_static_trains_like_eager(format, dtype, full_graph):
    eager, traced = (WithLosses(format=format, dtype=dtype, **EVERYTHING) for _ in range(2))
    specs = [InputSpec([None, None, HIDDEN], dtype)] if full_graph else None
    expected = train(eager, eager.parameters(), dtype)
    actual = train(paddle.jit.to_static(traced, specs, full_graph=full_graph), traced.parameters(), dtype)
    assert expected[-1] < expected[0]
    np.testing.assert_allclose(actual, expected, rtol=TOLERANCE[dtype])
    assert_all_close(arrays(traced), arrays(eager), TOLERANCE[dtype])


@pytest.mark.parametrize(
    "options", [{}, EVERYTHING, {"format": "wint2", **EVERYTHING}], ids=["plain", "everything", "wint2"]
)
def test_an_export_can_be_fine_tuned(options, tmp_path):
    parent, x = Parent(dtype="float32", **options), tokens(2, 7)
    paddle.jit.save(parent, str(tmp_path / "model"), [InputSpec([None, None, HIDDEN], "float32")])
    loaded = fine_tuning(paddle.jit.load(str(tmp_path / "model")))
    # A loaded layer has other names for its parameters.
    found, expected = (sorted(gradients(layer, x).values(), key=np.linalg.norm) for layer in (loaded, parent))
    assert_all_close(dict(enumerate(found)), dict(enumerate(expected)), TOLERANCE["float32"])
