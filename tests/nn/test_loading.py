"""Loading into nn.MoE is all or nothing, and reaches graphs that were traced before it."""

import copy
import pickle
import re
from functools import partial

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

import paddle_moe_ops as pmo
from tests.nn.test_layer import assert_same_state
from tests.nn.test_training import FULL_GRAPH
from tests.support.layer_cases import EVERYTHING, HIDDEN, Parent, arrays, check, tokens
from tests.support.tensors import assert_same_bits, to_numpy, to_tensor


def model(seed, format=None, **options):
    paddle.seed(seed)
    first, second = (Parent(seed + number, format, **options) for number in range(2))
    return paddle.nn.Sequential(paddle.nn.Linear(2, 2), first, second, paddle.nn.Linear(2, 2))


def tensors(state):
    return {key: to_tensor(value) for key, value in state.items()}


def assert_refused(layer, load, error, message):
    before, description, parameters = arrays(layer), repr(layer), [*map(id, layer.parameters())]
    with pytest.raises(error, match=re.escape(message)):
        load()
    assert_same_state(layer, before)
    assert (repr(layer), [*map(id, layer.parameters())]) == (description, parameters)


def test_a_quantized_state_of_another_dtype(device):
    layer, state = Parent().moe, Parent(1, "wint2", dtype="bfloat16").moe.state_dict()
    message = "router.weight in the state_dict is bfloat16 but must be float32"
    assert_refused(layer, lambda: layer.set_state_dict(state), TypeError, message)


@pytest.mark.parametrize(("saved", "loading"), [(None, None), ("wint2", None), (None, "wint2")])
@pytest.mark.parametrize("damage", ["shape", "dtype", "type"])
@pytest.mark.parametrize("name", ["w2", "b1", "router.weight", "router.bias", "selection_bias", "shared.gate"])
def test_one_bad_tensor_of_the_last_layer_changes_nothing(name, damage, saved, loading):
    target, state, key = model(0, loading, **EVERYTHING), arrays(model(5, saved, **EVERYTHING)), f"2.moe.{name}"
    state[key] = {"shape": state[key][1:], "dtype": state[key].astype(np.float64), "type": [0.0]}[damage]
    assert_refused(target, lambda: target.set_state_dict(state), (ValueError, TypeError), f"{key} in the state_dict")


@pytest.mark.parametrize("key", ["0.bias", "3.weight"])
def test_a_wrong_dtype_elsewhere_in_the_model_changes_nothing(key):
    target, state = model(0), arrays(model(5, "wint2"))
    state[key] = state[key].astype(np.float16)
    assert_refused(target, lambda: target.set_state_dict(state), TypeError, f"{key} in the state_dict is float16")


@pytest.mark.parametrize("option", EVERYTHING)
def test_a_tensor_that_the_layer_has_no_place_for(option):
    without = {option: 0} | ({"shared_gate": False} if option.startswith("shared") else {})
    target, state = Parent(**EVERYTHING | without), Parent(1, **EVERYTHING).state_dict()
    assert_refused(target, lambda: target.set_state_dict(state), ValueError, f"has none; build it with {option}")


def test_a_part_of_a_state_loads(device):
    target, source = Parent(format="w8a8", calibrated=True), Parent(1)
    expected = arrays(target) | {"moe.router.weight": arrays(source)["moe.router.weight"]}
    with pytest.warns(UserWarning, match="Skip loading"):
        missing, unexpected = target.set_state_dict({"moe.router.weight": source.moe.router.weight, "other": 1})
    assert (set(missing), unexpected) == ({"moe.w1", "moe.w2", "moe.smooth_scale"}, ["other"])
    assert_same_state(target, expected)


def test_loading_by_the_parameters_own_names():
    target, source = Parent(**EVERYTHING), Parent(1, **EVERYTHING)
    state = {tensor.name: source.state_dict()[key] for key, tensor in target.state_dict().items()}
    assert target.set_state_dict(state, use_structured_name=False) == ([], [])
    assert_same_state(target, arrays(source))


def test_loading_keeps_no_tie_to_the_source_and_leaves_frozen_weights_frozen(device):
    target, source = Parent(**EVERYTHING), Parent(1, **EVERYTHING)
    target.moe.w1.stop_gradient, expected = True, arrays(source)
    target.set_state_dict(source.state_dict())
    source.set_state_dict(Parent(2, **EVERYTHING).state_dict())
    target.set_state_dict(target.state_dict())
    assert_same_state(target, expected)
    assert [name for name, weight in target.named_parameters() if weight.stop_gradient] == ["moe.w1"]


def test_a_layer_that_was_built_lazily():
    source = Parent(1, router_bias=True).moe
    with paddle.LazyGuard():
        layer = pmo.nn.MoE(HIDDEN, 64, 6, 2, router_bias=True)
    layer.set_state_dict(arrays(source))
    assert_same_state(layer, arrays(source))
    assert not any(weight.stop_gradient for weight in layer.parameters())


@pytest.mark.parametrize("format", [None, "wint2"])
def test_a_float32_router_takes_a_16_bit_one_but_not_the_reverse(device, format):
    options = {"dtype": "bfloat16", "router_bias": True}
    narrow, wide = Parent(1, format, **options), Parent(2, format, router_dtype="float32", **options)
    state = tensors(arrays(wide))
    assert_refused(narrow, lambda: narrow.set_state_dict(state), TypeError, "router_dtype='float32'")
    wide.set_state_dict(narrow.state_dict())
    assert_same_state(wide, {k: v.astype(np.float32) if "router" in k else v for k, v in arrays(narrow).items()})
    wide.set_state_dict(state)
    assert_same_state(wide, {key: to_numpy(tensor) for key, tensor in state.items()})


@pytest.mark.parametrize("format", ["wint2", "wint4", "fp8"])
@pytest.mark.parametrize("field", range(8))
def test_every_experts_header_is_checked(field, format):
    target, state = Parent(format=format), arrays(Parent(1, format))
    state["moe.w2"][4, 4 * field] += 7
    assert_refused(target, lambda: target.set_state_dict(state), ValueError, "expert 4 of moe.w2 in the state_dict")
    w1 = pmo.QuantizedWeight(format, [6, HIDDEN, 128], to_tensor(state["moe.w1"]))
    w2 = pmo.QuantizedWeight(format, [6, 64, HIDDEN], to_tensor(state["moe.w2"]))
    assert_refused(target, lambda: target.moe.set_expert_weights(w1, w2), ValueError, "expert 4 of w2 is damaged")


def test_experts_in_different_row_orders():
    target, source = Parent(), Parent(1)
    natural, permuted = (
        to_numpy(pmo.quantize(source.moe.w2, "wint2", k_order=o).data) for o in ("natural", "permuted")
    )
    state = arrays(source) | {"moe.w2": np.concatenate([natural[:5], permuted[5:]])}
    assert_refused(target, lambda: target.set_state_dict(state), ValueError, "must have the k_order and group_size")


def test_the_two_weights_can_change_places():
    layer = Parent(gated=False).moe
    before = arrays(layer)
    layer.set_expert_weights(layer.w2, layer.w1)
    assert_same_state(layer, before | {"w1": before["w2"], "w2": before["w1"]})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("saved", "loading"), [("wint2", None), ("wint2", "wint2"), ("wint4", "trellis4"), ("w8a8", "fp8"), (None, "w8a8")]
)
def test_paddle_model_saves_and_loads(device, tmp_path, saved, loading, dtype):
    source = Parent(1, saved, calibrated=saved == "w8a8", dtype=dtype, **EVERYTHING)
    target = Parent(2, loading, calibrated=loading == "w8a8", dtype=dtype, **EVERYTHING)
    paddle.Model(source).save(str(tmp_path / "model"))
    paddle.Model(target).load(str(tmp_path / "model"))
    assert_same_state(target, arrays(source))
    x = tokens(9, dtype=dtype)
    assert_same_bits(check(target, x), check(source, x))


def test_paddle_model_skips_other_shapes_only_if_asked(tmp_path):
    path, source, target = str(tmp_path / "model"), Parent(1, "wint2"), Parent(2, gated=False)
    paddle.Model(source).save(path)
    assert_refused(target, lambda: paddle.Model(target).load(path), ValueError, "moe.w1 in the state_dict")
    source, target = (paddle.nn.Sequential(paddle.nn.Linear(2, 2), layer) for layer in (source, target))
    paddle.Model(source).save(path)
    expected = arrays(source) | {"1.moe.w1": arrays(target)["1.moe.w1"]}
    with pytest.warns(UserWarning, match=r"Skip loading for 1\.moe\.w1"):
        paddle.Model(target).load(path, skip_mismatch=True)
    assert_same_state(target, expected)


@pytest.mark.parametrize(("format", "options"), [("wint2", {"k_order": "permuted"}), ("wint4", {"group_size": 64})])
def test_a_quantized_weight_is_saved_pickled_and_copied(device, tmp_path, format, options):
    weight, path = pmo.quantize(Parent().moe.w1, format, **options), str(tmp_path / "weight")
    copies = [pickle.loads(pickle.dumps(weight)), copy.copy(weight), copy.deepcopy(weight)]
    paddle.save(weight, path)
    copies.append(paddle.load(path))
    paddle.save({"w1": weight, "b1": paddle.ones([2])}, path)
    copies.append(paddle.load(path)["w1"])
    for found in copies:
        assert (found.format, found.shape, str(found.data.place)) == (format, weight.shape, str(weight.data.place))
        assert_same_bits(to_numpy(found.data), to_numpy(weight.data))
        assert_same_bits(to_numpy(found.dequantize()), to_numpy(weight.dequantize()))


def with_experts_of(source):
    return lambda parent: parent.moe.set_expert_weights(*source().moe.expert_weights(), source().moe.smooth_scale)


def with_state_of(source):
    return lambda parent: parent.set_state_dict(source().state_dict())


CHANGES = {
    "quantize": (None, lambda parent: parent.moe.quantize("wint4")),
    "same-format": ("wint4", with_experts_of(lambda: Parent(1, "wint4"))),
    "to-plain": ("wint4", with_experts_of(lambda: Parent(1))),
    "load-plain": (None, with_state_of(lambda: Parent(1))),
    "load-same-format": ("wint4", with_state_of(lambda: Parent(1, "wint4"))),
    "load-same-size": ("fp8", with_state_of(lambda: Parent(1, "w8a8"))),
    "load-smooth-scale": ("w8a8", with_state_of(lambda: Parent(1, "w8a8", calibrated=True))),
}


@pytest.mark.parametrize("full_graph", FULL_GRAPH)
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.slow
def test_a_traced_model_runs_and_exports_its_new_weights(tmp_path, change, full_graph):
    parent, x = Parent(format=CHANGES[change][0], dtype="float32"), tokens(9)
    paddle.jit.to_static(parent, full_graph=full_graph)
    check(parent, x)
    CHANGES[change][1](parent)
    check(parent, x)
    paddle.jit.save(parent, str(tmp_path / "model"), [InputSpec([None, HIDDEN], "float32")])
    check(parent, x, paddle.jit.load(str(tmp_path / "model")))


def run_layer(layer, x):
    return layer(x)


def test_a_traced_function_follows_its_layer_and_others_keep_their_graphs():
    parent, other, x = Parent(), paddle.jit.to_static(Parent(1), full_graph=True), tokens(9)
    run = partial(paddle.jit.to_static(run_layer, full_graph=True), parent)
    check(parent, x, run)
    check(other, x)
    parent.moe.quantize("wint4")
    check(parent, x, run)
    assert other.forward.get_traced_count() == 1
