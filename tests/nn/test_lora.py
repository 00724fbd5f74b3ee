"""A layer's low-rank adapters."""

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute
from paddle.static import InputSpec

import paddle_moe_ops as pmo
from paddle_moe_ops._paddle.dtypes import dtype_name
from paddle_moe_ops._paddle.version import HAS_SOT
from tests.support.amp_on_cpu import allow_amp
from tests.support.differentiate import fine_tuning
from tests.support.layer_cases import EVERYTHING, HIDDEN, Parent, arrays, assert_all_close, check, gradients, tokens
from tests.support.moe_cases import FACTORS, TOLERANCE
from tests.support.tensors import assert_same_bits, relative_error, to_numpy, to_tensor


def trained_names(layer):
    return {name for name, parameter in layer.named_parameters() if not parameter.stop_gradient}


@pytest.mark.parametrize("format", [None, "wint2"])
def test_new_adapters_change_nothing_and_then_learn(device, format):
    layer, x = Parent(format=format, expert_bias=True).moe, to_tensor(tokens(40))
    before, target = to_numpy(layer(x)), to_tensor(tokens(40)[::-1].copy())
    assert layer.add_lora(8) is layer
    assert relative_error(to_numpy(layer(x)), before) <= 1e-6
    assert trained_names(layer) == {*FACTORS, "router.weight"}
    assert [factor.shape for factor in layer.lora.parameters()] == [[6, 64, 8], [6, 8, 128], [6, 64, 8], [6, 8, 64]]
    optimizer, losses = paddle.optimizer.Adam(0.02, parameters=layer.lora.parameters()), []
    for _ in range(30):
        loss = (layer(x) - target).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    assert losses[-1] < losses[0] / 5


@pytest.mark.parametrize(
    ("arguments", "scale"), [({}, 1), ({"alpha": 32}, 2), ({"alpha": 32, "rslora": True}, 8), ({"rslora": True}, 4)]
)
def test_the_scale(arguments, scale):
    assert Parent().moe.add_lora(16, **arguments).lora.scale == scale


def test_first_values_follow_the_seed():
    drawn = []
    for seed in (1, 1, 2):
        paddle.seed(seed)
        drawn.append(to_numpy(Parent().moe.add_lora(4).lora.a1))
    assert_same_bits(drawn[0], drawn[1])
    assert not np.array_equal(drawn[0], drawn[2]) and 0.9 < np.abs(drawn[0]).max() * HIDDEN**0.5 <= 1


@pytest.mark.parametrize(
    "cast",
    [
        lambda parent: parent.to(dtype="bfloat16"),
        lambda parent: paddle.amp.decorate(parent, level="O2", dtype="bfloat16"),
    ],
    ids=["to", "decorate"],
)
def test_casts_leave_the_factors_in_float32(monkeypatch, cast):
    allow_amp(monkeypatch)
    parent = Parent(rank=4)
    cast(parent)
    assert dtype_name(parent.moe.w1) == "bfloat16"
    assert {dtype_name(factor) for factor in parent.moe.lora.parameters()} == {"float32"}
    check(parent, tokens(9, dtype="bfloat16"))


def test_under_auto_cast(device, monkeypatch):
    allow_amp(monkeypatch)
    # bfloat16 holds these exactly, since Paddle 2.6's cast on the CPU truncates.
    parent, exact = (Parent(rank=4, dtype="bfloat16", **EVERYTHING).to(dtype="float32") for _ in range(2))
    x = tokens(40, dtype="bfloat16").astype(np.float32)

    def run(leaf):
        with paddle.amp.auto_cast(dtype="bfloat16"):
            return parent(leaf)

    found = gradients(parent, x, run)
    assert (found["y"].dtype.name, found["moe.lora.a1"].dtype.name) == ("bfloat16", "float32")
    assert_all_close(found, gradients(exact, x), TOLERANCE["bfloat16"])


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_recompute(device, use_reentrant):
    parent, x = Parent(format="wint4", rank=4, **EVERYTHING), tokens(3, 11)
    expected = gradients(parent, x)
    parent.clear_gradients()
    options = {"use_reentrant": use_reentrant, "preserve_rng_state": False}
    assert_all_close(gradients(parent, x, lambda leaf: recompute(parent, leaf, **options)), expected, 0)


@pytest.mark.parametrize("full_graph", [True, False] if HAS_SOT else [True])
def test_a_traced_layer_sees_adapters_come_and_go(full_graph):
    parent, twin, x = Parent(), Parent(rank=4), tokens(9)
    static = paddle.jit.to_static(parent, full_graph=full_graph)
    check(parent, x, static)
    parent.moe.add_lora(4, 2)
    parent.set_state_dict(twin.state_dict())
    assert_all_close(gradients(parent, x, static), gradients(twin, x), 1e-6)
    parent.moe.merge_lora()
    assert relative_error(check(parent, x, static), to_numpy(twin(to_tensor(x)))) <= TOLERANCE["float32"]


def test_an_export_runs_and_trains(tmp_path):
    parent, x = Parent(format="wint2", rank=4), tokens(9)
    paddle.jit.save(parent, str(tmp_path / "model"), [InputSpec([None, HIDDEN], "float32")])
    check(parent, x, paddle.jit.load(str(tmp_path / "model")))
    loaded = fine_tuning(paddle.jit.load(str(tmp_path / "model")))
    found, expected = (sorted(gradients(layer, x).values(), key=np.linalg.norm) for layer in (loaded, parent))
    assert_all_close(dict(enumerate(found)), dict(enumerate(expected)), TOLERANCE["float32"])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_merging_keeps_the_result_and_thaws_what_was_frozen(device, dtype):
    layer, x = Parent(dtype=dtype, expert_bias=True).moe, to_tensor(tokens(9, dtype=dtype))
    layer.b2.stop_gradient, keys = True, set(layer.state_dict())
    layer.set_lora(Parent(rank=4).moe.lora.factors())
    before = to_numpy(layer(x))
    assert layer.merge_lora() is layer and layer.lora is None
    assert relative_error(to_numpy(layer(x)), before) <= TOLERANCE[dtype]
    assert (set(layer.state_dict()), trained_names(layer)) == (keys, keys - {"b2"})


def test_quantising_keeps_the_adapters():
    parent = Parent(rank=4, format="wint4", calibrated=True)
    assert_same_bits(arrays(parent)["moe.lora.b1"], arrays(Parent(rank=4))["moe.lora.b1"])
    check(parent, tokens(9))


def test_mistakes_are_named_and_change_nothing():
    layer, adapted = Parent().moe, Parent(format="wint4", rank=4).moe
    wrong = adapted.lora.factors()._replace(b2=to_tensor(np.zeros((6, 3, HIDDEN), np.float32)))
    for mistake, message in (
        (lambda: layer.add_lora(0), "rank is 0 but must be from 1 to 256"),
        (lambda: layer.add_lora(4, float("inf")), "alpha is inf"),
        (lambda: layer.set_lora(wrong), r"lora.b2 has shape \[6, 3, 64\]"),
        (layer.merge_lora, "no adapters to merge"),
        (lambda: layer.set_state_dict(adapted.state_dict()), "holds lora.a1 but the layer has none; .* add_lora"),
        (lambda: adapted.add_lora(4), "already has adapters"),
        (adapted.merge_lora, "the experts are wint4, and rounding to its levels would lose"),
    ):
        with pytest.raises(ValueError, match=message):
            mistake()
    assert_all_close(arrays(layer), arrays(Parent().moe), 0)
    assert trained_names(layer) == {"w1", "w2", "router.weight"} and isinstance(adapted.lora.factors(), pmo.LoRA)
