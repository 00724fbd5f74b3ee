"""nn.MoE in eager mode, mostly through a parent layer, which ignores most of what a child overrides."""

import copy
import re

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from tests.support.layer_cases import EVERYTHING, HIDDEN, Parent, arrays, check, expected, tokens
from tests.support.moe_cases import FORMATS
from tests.support.tensors import FLOATS, assert_same_bits, relative_error, to_numpy, to_tensor

OPTIONS = {
    "default": {},
    "everything": EVERYTHING,
    "deepseek": {"scoring": "sigmoid", "num_groups": 3, "top_groups": 2, "scale": 2.5, "shared_intermediate_size": 64},
    "deepseek-v2": {"num_groups": 3, "group_score": "max", "router_dtype": "float32", "router_bias": True},
    "gpt-oss": {"activation": "swiglu_clamped", "router_bias": True, "expert_bias": True},
    "ungated": {"activation": "gelu", "gated": False, "renormalize": False, "shared_intermediate_size": 10},
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("options", OPTIONS)
def test_forward(device, options, dtype):
    parent = Parent(dtype=dtype, **OPTIONS[options])
    for leading in [(), (0,), (1,), (2, 0), (3, 11)]:
        check(parent, tokens(*leading, dtype=dtype))


def test_state_dict_keys_and_shapes():
    assert list(arrays(pmo.nn.MoE(8, 5, 3, 2))) == ["w1", "w2", "router.weight"]
    layer = pmo.nn.MoE(8, 5, 3, 2, **EVERYTHING)
    assert {name: array.shape for name, array in arrays(layer).items()} == {
        "router.weight": (8, 3),
        "router.bias": (3,),
        "selection_bias": (3,),
        "w1": (3, 8, 10),
        "w2": (3, 5, 8),
        "b1": (3, 10),
        "b2": (3, 8),
        "shared.w1": (8, 48),
        "shared.w2": (24, 8),
        "shared.gate": (8, 1),
    }
    assert [name for name, _ in layer.named_buffers()] == ["selection_bias"]


@pytest.mark.parametrize("dtype", ["float32", paddle.float16, "bfloat16"])
def test_initial_weights_are_scaled_for_one_expert(dtype):
    state = arrays(pmo.nn.MoE(128, 32, 20, 2, expert_bias=True, dtype=dtype))
    assert state["w1"].astype(float).std() == pytest.approx((2 / (128 + 64)) ** 0.5, rel=0.02)
    assert not state["b1"].any()


def test_weight_attr():
    attr = paddle.ParamAttr("block", paddle.nn.initializer.Constant(0.5), trainable=False)
    layer = pmo.nn.MoE(8, 5, 3, 2, shared_intermediate_size=4, weight_attr=attr)
    for name, parameter in layer.named_parameters():
        assert (parameter.name, parameter.stop_gradient) == (f"block.{name}", True)
        assert (to_numpy(parameter) == 0.5).all()
    assert (to_numpy(pmo.nn.MoE(8, 5, 3, 2, weight_attr=paddle.nn.initializer.Constant(2)).w2) == 2).all()


@pytest.mark.parametrize("format", [None, "wint2"])
def test_every_parameter_gets_its_gradient(format):
    parent, x = Parent(format=format, **EVERYTHING), tokens(9)
    parent(to_tensor(x)).sum().backward()
    for parameter in parent.parameters():
        start, gradient = to_numpy(parameter).copy(), to_numpy(parameter.grad)
        step, sums = 1e-4 * gradient / np.linalg.norm(gradient), []
        for value in (start + step, start - step, start):
            parameter.set_value(value)
            sums.append(expected(parent.moe, x).sum())
        assert (sums[0] - sums[1]) / 2e-4 == pytest.approx(np.linalg.norm(gradient), rel=1e-2)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("format", FORMATS)
def test_quantize(device, format, dtype):
    parent, x = Parent(dtype=dtype, **EVERYTHING), tokens(20, dtype=dtype)
    before, keys = check(parent, x), set(parent.state_dict())
    assert parent.moe.quantize(format) is parent.moe
    least, most = (0.004, 0.07) if format.endswith("8") else (0.01, 0.6)
    assert least < relative_error(check(parent, x), before) < most
    assert set(parent.state_dict()) == keys
    assert {name for name, _ in parent.named_buffers()} == {"moe.w1", "moe.w2", "moe.selection_bias"}
    assert f"w1={format}" in repr(parent)


def test_a_refused_quantize_changes_nothing():
    parent = Parent()
    parent.moe.w2.set_value(np.full([6, 64, HIDDEN], np.nan, np.float32))
    before = arrays(parent)
    with pytest.raises(ValueError, match="finite"):
        parent.moe.quantize("wint2")
    with pytest.raises(ValueError, match="format is 'int3'"):
        parent.moe.quantize("int3")
    assert_same_state(parent, before)
    with pytest.raises(ValueError, match=r"w2 has shape \[2, 40, 64\] but wint2 needs K to be a multiple of 64"):
        pmo.nn.MoE(64, 40, 2, 1).quantize("wint2")
    with pytest.raises(ValueError, match="w1 is already wint2"):
        Parent(format="wint2").moe.quantize("wint2.5")


def test_set_expert_weights(device):
    parent, source = Parent(), Parent(seed=1)
    w1 = pmo.quantize(source.moe.w1, "wint2", k_order="permuted")
    parent.moe.set_expert_weights(w1, source.moe.w2)
    check(parent, tokens(5))
    assert parent.moe.expert_weights()[0].k_order == "permuted"
    assert_same_bits(to_numpy(parent.moe.w2), to_numpy(source.moe.w2))
    with pytest.raises(ValueError, match=r"w2 has shape \[6, 64, 128\] but must have shape \[6, 64, 64\]"):
        parent.moe.set_expert_weights(w1, w1)


def assert_same_state(layer, state):
    assert set(layer.state_dict()) == set(state)
    for name, array in arrays(layer).items():
        assert_same_bits(array, state[name])


CASTS = {
    "to": lambda layer: layer.to(dtype="bfloat16"),
    "to-float16": lambda layer: layer.to("cpu", "float16"),
    "astype": lambda layer: layer.astype("bfloat16"),
    "bfloat16": lambda layer: layer.bfloat16(),
    "float16": lambda layer: layer.float16(),
    "decorate": lambda layer: paddle.amp.decorate(layer, level="O2", dtype="bfloat16"),
}


@pytest.mark.filterwarnings("ignore:.*does not support")
@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("format", [None, "wint2"])
@pytest.mark.parametrize("router_dtype", [None, "float32"])
@pytest.mark.parametrize("cast", CASTS)
def test_casts_spare_what_must_stay_exact(monkeypatch, cast, router_dtype, format, copied):
    for dtype in ("bfloat16", "float16"):  # else Paddle ignores these two methods on the CPU
        monkeypatch.setattr(paddle.amp, f"is_{dtype}_supported", lambda: True)
    parent = Parent(format=format, router_dtype=router_dtype, **EVERYTHING)
    parent = copy.deepcopy(parent) if copied else parent
    parent.control = paddle.nn.Linear(2, 2)
    before = arrays(parent)
    CASTS[cast](parent)
    after = arrays(parent)
    dtype = after["control.weight"].dtype
    assert dtype.itemsize == 2 or cast in ("astype", "decorate")  # which some versions of Paddle ignore here
    for name, array in before.items():
        exact = name == "moe.selection_bias" or array.dtype == np.uint8
        if exact or (router_dtype and name.startswith("moe.router")):
            assert_same_bits(after[name], array)
        else:
            assert after[name].dtype == dtype
    check(parent, tokens(9, dtype=dtype.name))


@pytest.mark.parametrize("cast", ["to", "astype"])
def test_a_quantized_layer_with_a_float32_router_remembers_its_dtype(device, cast):
    parent, plain = Parent(format="wint2", dtype="float16", router_dtype="float32"), Parent(dtype="bfloat16")
    assert parent.moe.dtype == "float16"
    CASTS[cast](parent)
    parent.to(paddle.get_device())
    assert parent.moe.dtype == "bfloat16"
    parent.moe.set_expert_weights(*plain.moe.expert_weights())
    assert arrays(parent)["moe.router.weight"].dtype == np.float32
    check(parent, tokens(9, dtype="bfloat16"))


def test_moving_between_devices(gpu):
    parent, x = Parent(format="wint2", **EVERYTHING), tokens(9)
    for device in ("cpu", "gpu"):
        parent.to(device)
        assert {tensor.place.is_gpu_place() for tensor in parent.state_dict().values()} == {device == "gpu"}
        paddle.set_device(device)
        check(parent, x)


@pytest.mark.filterwarnings("error:Skip loading")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("saved", [None, "wint2", "wint2.75", "trellis2.5"])
@pytest.mark.parametrize("loading", [None, "wint2"])
def test_a_state_dict_loads_whatever_the_formats(device, tmp_path, saved, loading, dtype):
    source, x = Parent(1, saved, dtype=dtype, **EVERYTHING), tokens(9, dtype=dtype)
    path = str(tmp_path / "model.pdparams")
    paddle.save(source.state_dict(), path)
    for state in (paddle.load(path), paddle.load(path, return_numpy=True), source.state_dict()):
        parent = Parent(2, loading, dtype=dtype, **EVERYTHING)
        assert parent.set_state_dict(state) == ([], [])
        assert_same_state(parent, arrays(source))
        assert_same_bits(check(parent, x), check(source, x))
        assert len(parent.parameters()) == len(source.parameters())


def test_loading_directly_and_through_two_parents():
    source, direct, outer = Parent(1, "wint2.5"), Parent().moe, paddle.nn.LayerList([Parent(), Parent()])
    direct.set_state_dict(source.moe.state_dict())
    assert_same_state(direct, arrays(source.moe))
    outer.set_state_dict(paddle.nn.LayerList([Parent(3), source]).state_dict())
    assert_same_state(outer[0], arrays(Parent(3)))
    assert_same_state(outer[1], arrays(source))


@pytest.mark.parametrize("loading", [None, "wint2"])
@pytest.mark.parametrize("damage", ["layout", "experts", "bytes"])
def test_a_state_dict_that_does_not_fit(loading, damage):
    state, parent = arrays(Parent(1, "wint2")), Parent(2, loading)
    before, w2 = arrays(parent), state["moe.w2"]
    if damage == "layout":
        w2[:, 0] += 1
    else:
        state["moe.w2"] = w2[1:] if damage == "experts" else w2[:, :-128]
    with pytest.raises(ValueError, match=r"w2 in the state_dict is uint8 .* must be a quantised weight of shape"):
        parent.set_state_dict(state)
    assert_same_state(parent, before)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"hidden_size": 0}, ValueError, "hidden_size is 0 but must be from 1"),
        ({"intermediate_size": 1.5}, TypeError, "intermediate_size is 1.5 but must be an integer"),
        ({"num_experts": 2000}, ValueError, "num_experts is 2000 but must be from 1 to 1024"),
        ({"top_k": 7}, ValueError, "top_k is 7 but must be from 1 to 6"),
        ({"num_groups": 4}, ValueError, "num_groups is 4 but must divide num_experts, which is 6"),
        ({"num_groups": 2, "top_groups": 3}, ValueError, "top_groups is 3 but must be from 1 to 2"),
        ({"activation": "tanh"}, ValueError, "activation is 'tanh' but must be one of"),
        ({"activation": "swiglu_clamped", "gated": False}, ValueError, "gated is False but must be True"),
        ({"scoring": None}, ValueError, "scoring is None but must be one of"),
        ({"group_score": "sum"}, ValueError, "group_score is 'sum' but must be one of top2, max"),
        ({"router_dtype": "int8"}, TypeError, "router_dtype is 'int8' but must be float32, float16 or bfloat16"),
        ({"selection_bias": np.zeros(6)}, TypeError, "but must be True or False"),
        ({"shared_gate": True}, ValueError, "shared_gate is True but there is no shared expert"),
        ({"weight_attr": False}, TypeError, "weight_attr is False but must be a ParamAttr"),
        ({"dtype": "float64"}, TypeError, "dtype is 'float64' but must be float32, float16 or bfloat16"),
        ({"dtype": "half-ish"}, TypeError, "dtype is 'half-ish' but must be"),
    ],
)
def test_bad_options(change, error, message):
    with pytest.raises(error, match=re.escape(message)):
        pmo.nn.MoE(**{"hidden_size": 8, "intermediate_size": 4, "num_experts": 6, "top_k": 2} | change)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.zeros((2, 9), np.float32), "x has shape [2, 9] but must have shape [..., 64]"),
        (np.zeros((2, 64), np.int32), "x is int32 but must be float32, float16 or bfloat16"),
        (np.zeros((2, 64), np.float16), "w1 is float32 but must be float16, like x"),
    ],
)
def test_bad_tokens(x, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Parent()(to_tensor(x))
