"""auto_cast, amp.decorate and GradScaler."""

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import paddle_moe_ops as pmo
from paddle_moe_ops._paddle.dtypes import dtype_name
from paddle_moe_ops._paddle.version import PADDLE_2
from tests.support.amp_on_cpu import HALVES, allow_amp
from tests.support.layer_cases import EVERYTHING, Parent, arrays, assert_all_close, gradients, in_parts, tokens
from tests.support.moe_cases import TOLERANCE, Case
from tests.support.tensors import assert_same_bits, relative_error, to_numpy, to_tensor


@pytest.fixture(autouse=True)
def _allow_amp_on_the_cpu(monkeypatch):
    allow_amp(monkeypatch)


def under(function, **settings):
    def run(*arguments, **keywords):
        with paddle.amp.auto_cast(**settings):
            return function(*arguments, **keywords)

    return run


def widened_copy(dtype, format=None, prepare=lambda parent: parent):
    """A float32 layer and tokens that `dtype` holds exactly, and the gradients of the same layer built in `dtype`."""
    narrow, x = Parent(format=format, dtype=dtype, **EVERYTHING), tokens(3, 11, dtype=dtype)
    parent = Parent(**EVERYTHING)
    parent.set_state_dict({name: a if a.dtype == np.uint8 else np.float32(a) for name, a in arrays(narrow).items()})
    return prepare(parent), x.astype(np.float32), gradients(prepare(narrow), x)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("dtype", HALVES)
def test_the_operator_computes_in_16_bits_and_gives_float32_gradients(device, dtype, level):
    case = Case.random(40, 64, 32, 4, 2, dtype, biases=True)
    expected, names = case.solve(), case.differentiable()
    case = case.but(**{name: case.inputs[name].astype(np.float32) for name in names})
    tensors = case.tensors(names)
    y = under(pmo.fused_moe, level=level, dtype=dtype)(**tensors)
    y.backward(to_tensor(case.y_grad))
    assert_same_bits(to_numpy(y), expected["y"])
    for name in names:
        assert_same_bits(to_numpy(tensors[name].grad), expected[name].astype(np.float32))


def test_the_black_list_and_a_disabled_auto_cast(device):
    case = Case.random(9, 64, 32, 4, 2, "float32", biases=True)
    expected, tensors = case.solve()["y"], case.tensors()
    for settings in ({"custom_black_list": {"fused_moe"}}, {"enable": False}, {"level": "O0"}):
        assert_same_bits(to_numpy(under(pmo.fused_moe, **settings)(**tensors)), expected)


@pytest.mark.parametrize("format", [None, "wint2"])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("whole", [True, False])
def test_a_layer_at_o1(device, dtype, format, whole):
    parent, x, expected = widened_copy(dtype, format) if whole else widened_copy(dtype, format, in_parts)
    actual = gradients(parent, x, under(parent, dtype=dtype))
    assert {name for name, array in actual.items() if array.dtype != np.float32} == {"y"}
    if device == "cpu" or not whole:  # on a GPU, the op sums a 16-bit router's logits in another order
        assert_same_bits(actual["y"], expected["y"])
    assert_all_close(actual, expected, TOLERANCE[dtype])


@pytest.mark.parametrize("format", [None, "wint2"])
@pytest.mark.parametrize("dtype", HALVES)
def test_a_layer_at_o2(device, dtype, format):
    parent, x, expected = widened_copy(dtype, format)
    optimizer = paddle.optimizer.AdamW(parameters=parent.parameters())
    parent, optimizer = paddle.amp.decorate(parent, optimizer, level="O2", dtype=dtype, master_weight=True)
    assert {dtype_name(weight) for weight in parent.parameters()} == {dtype}
    assert_all_close(gradients(parent, x, under(parent, level="O2", dtype=dtype)), expected, TOLERANCE[dtype])
    for weight in parent.parameters():
        assert_same_bits(to_numpy(optimizer._create_master_weight(weight)), to_numpy(weight).astype(np.float32))


def routing_and_losses(layer, x):
    y, routing = layer(x, return_routing=True)
    losses = pmo.load_balancing_loss(routing.logits, routing.ids), pmo.router_z_loss(routing.logits)
    return y, routing.logits, routing.weights, routing.ids, *losses


@pytest.mark.parametrize("settings", [{"level": "O1"}, {"level": "O2"}, {"level": "O2", "use_promote": False}], ids=str)
def test_routing_and_its_losses_stay_float32(device, settings):
    layer, x = Parent(**EVERYTHING).moe, to_tensor(tokens(50))
    _, *expected = routing_and_losses(layer, x)
    _, *actual = under(routing_and_losses, dtype="bfloat16", **settings)(layer, x)
    for ours, plain in zip(actual, expected, strict=True):
        assert_same_bits(to_numpy(ours), to_numpy(plain))


@pytest.mark.skipif(PADDLE_2, reason="Paddle 2 casts a traced graph by its own rules")
@pytest.mark.parametrize("full_graph", [True, False])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_to_static(level, full_graph):
    # Here Paddle casts its own operators on the CPU too, so a router left to auto_cast would show.
    parent, x = Parent(**EVERYTHING), tokens(30)
    expected = gradients(parent, x, under(parent, level=level, dtype="bfloat16"))
    parent.clear_gradients()
    static = paddle.jit.to_static(parent, full_graph=full_graph)
    actual = gradients(parent, x, under(static, level=level, dtype="bfloat16"))
    assert_same_bits(actual["y"], expected["y"])
    assert_all_close(actual, expected, 1e-5)


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_recompute(device, use_reentrant):
    parent, x = Parent(**EVERYTHING), tokens(30)
    expected = gradients(parent, x, under(parent, dtype="bfloat16"))
    parent.clear_gradients()
    run = under(
        lambda leaf: recompute(parent, leaf, use_reentrant=use_reentrant, preserve_rng_state=False), dtype="bfloat16"
    )
    assert_all_close(gradients(parent, x, run), expected, 1e-6)


def step(parent, x, scaler=None):
    """Returns each parameter's change."""
    before, optimizer = arrays(parent), paddle.optimizer.SGD(1000.0, parent.parameters())
    with paddle.amp.auto_cast(enable=scaler is not None):
        y = parent(to_tensor(x))
    loss = y.astype("float32").square().mean() / 1000  # its gradient underflows float16 unless it is scaled
    if scaler:
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    else:
        loss.backward()
        optimizer.step()
    optimizer.clear_grad()
    return {name: to_numpy(weight) - before[name] for name, weight in parent.named_parameters()}


def test_grad_scaler_skips_an_overflow_and_then_steps(device):
    parent, x, _ = widened_copy("float16")
    too_large, fitting = (paddle.amp.GradScaler(True, 2.0**power, use_dynamic_loss_scaling=False) for power in (44, 20))
    assert not any(change.any() for change in step(parent, x, too_large).values())
    expected = step(widened_copy("float16")[0], x)
    for name, change in step(parent, x, fitting).items():
        assert relative_error(change, expected[name]) <= 2 * TOLERANCE["float16"], name
