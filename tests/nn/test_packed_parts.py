"""What published checkpoints add to a layer: a packed shared expert, and a w1 whose rows are in another order."""

import copy

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops._paddle.version import PADDLE_2
from paddle_moe_ops.distributed import set_state_dicts, shard
from paddle_moe_ops.nn.quantizing import expert_matrix
from tests.distributed.test_shares import group
from tests.support.tensors import assert_same_bits, relative_error, rounded, to_numpy, to_tensor

HIDDEN, WIDTH, EXPERTS = 64, 128, 4
SIZES = HIDDEN, WIDTH, EXPERTS, 3
OPTIONS = {"shared_intermediate_size": 64, "shared_gate": True, "expert_bias": True}
ORDERS = ("row_order", "shared.row_order")


def layers(dtype="float32", ordered=True):
    """A packed layer, and a plain one with the same weights in the order of the tokens' channels."""
    generator, packed, plain = np.random.default_rng(0), {}, {}
    for key, tensor in pmo.nn.MoE(*SIZES, **OPTIONS).state_dict().items():
        values = rounded(generator.normal(0, 1 / 8, tensor.shape), dtype)
        packed[key] = to_tensor(values)
        if key.endswith(("w1", "w2")):
            packed[key] = pmo.quantize(values.reshape(-1, *values.shape[-2:]), "wint8", group_size=64)
            stack = to_numpy(packed[key].dequantize(dtype))
            if ordered and key.endswith("w1"):
                order = np.array([generator.permutation(HIDDEN) for _ in stack], np.int32)
                packed[key.replace("w1", "row_order")] = to_tensor(order)
                stack = np.take_along_axis(stack, order.argsort()[..., None], axis=1)
            values = stack.reshape(values.shape)
        plain[key] = to_tensor(values)
    return [pmo.nn.MoE.from_weights(weights, *SIZES, **OPTIONS, dtype=dtype) for weights in (packed, plain)]


def tokens(*shape, dtype="float32"):
    return to_tensor(rounded(np.random.default_rng(1).normal(size=(*shape, HIDDEN)), dtype), stop_gradient=False)


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-4), ("float16", 2e-3), ("bfloat16", 2e-2)])
def test_results_and_gradients_are_those_of_the_plain_layer(device, dtype, tolerance, ordered):
    results = []
    for layer in layers(dtype, ordered):
        y = layer(x := tokens(2, 9, dtype=dtype))
        y.backward(tokens(2, 9, dtype=dtype).detach())
        results.append(
            [y, *(tensor.grad for tensor in (x, layer.router.weight, layer.b1, layer.b2, layer.shared.gate))]
        )
    for found, expected in zip(*results, strict=True):
        assert found.dtype == expected.dtype
        assert relative_error(to_numpy(found), to_numpy(expected)) < tolerance


@pytest.mark.parametrize("shape", [(), (0,), (2, 0)])
def test_one_token_and_none(device, shape):
    found, expected = (to_numpy(layer(tokens(*shape))) for layer in layers())
    assert relative_error(found, expected) < 1e-4


@pytest.mark.parametrize("mode", ["expert", "tensor"])
def test_the_ranks_results_add_up_and_their_states_join(device, mode):
    (whole, plain), x = layers(), tokens(9)
    weights, ids = whole.choose_experts(whole.router(x))
    ranks = [shard(copy.deepcopy(whole), group(rank, 2), mode) for rank in range(2)]
    total = sum(to_numpy(rank.run_experts(x, weights, ids, adds_b2=False)) for rank in ranks)
    assert relative_error(total, to_numpy(plain.run_experts(x, weights, ids, adds_b2=False))) < 1e-4
    states = [{key: to_numpy(tensor) for key, tensor in rank.state_dict().items()} for rank in ranks]
    joined = pmo.nn.MoE(*SIZES, **OPTIONS)
    assert set_state_dicts(joined, states) == ([], [])
    assert_same_bits(to_numpy(joined(x)), to_numpy(whole(x)))


def test_a_layer_takes_the_form_of_the_state_that_it_loads(device, tmp_path):
    model, x = paddle.nn.Sequential(pmo.nn.MoE(*SIZES, **OPTIONS)), tokens(5)
    for layer in (*layers(), layers()[0], layers(ordered=False)[0]):
        paddle.save(paddle.nn.Sequential(layer).state_dict(), str(tmp_path / "state"))
        assert model.set_state_dict(paddle.load(str(tmp_path / "state"))) == ([], [])
        assert model[0].state_dict().keys() == layer.state_dict().keys()
        assert_same_bits(to_numpy(model(x)), to_numpy(layer(x)))


def test_calibration_sees_the_rows_in_the_tokens_order():
    np.testing.assert_array_equal(*(expert_matrix(layer, "w1", 2) for layer in layers()))


def test_casts_leave_the_packed_parts_alone():
    layer, before = layers()[0], layers()[0].state_dict()
    layer.to(dtype="bfloat16")
    assert layer.shared.dtype == "bfloat16"
    for key in ("shared.w1", "shared.w2", *ORDERS):
        assert_same_bits(to_numpy(layer.state_dict()[key]), to_numpy(before[key]))


@pytest.mark.parametrize("key", ORDERS)
def test_a_faulty_order_is_refused_and_changes_nothing(key):
    (packed, plain), x = layers(), tokens(5)
    state, before, order = packed.state_dict(), to_numpy(plain(x)), to_numpy(packed.state_dict()[key])
    for faulty, error, message in (
        (state | {key: order.clip(1, None)}, ValueError, "must list each of the 64 channels once"),
        (state | {key: order[:, 1:]}, ValueError, "has shape"),
        (state | {key: order.astype(np.float32)}, TypeError, "is float32 but must be int32"),
        ({key: order}, ValueError, "is given, so w1 must be quantised"),
    ):
        with pytest.raises(error, match=f"^{key} in the state_dict {message}"):
            plain.set_state_dict(faulty)
    assert_same_bits(to_numpy(plain(x)), before)


def test_an_order_is_never_lost_without_a_word(tmp_path):
    layer = layers()[0]
    with pytest.raises(ValueError, match="the layer's w1 has a row_order"):
        layer.set_expert_weights(*layer.expert_weights())
    paddle.distributed.save_state_dict(layer.state_dict(), str(tmp_path))
    with pytest.raises(ValueError, match="row_order, which its w1 needs"):
        paddle.distributed.load_state_dict(layers(ordered=False)[0].state_dict(), str(tmp_path))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_exports_for_any_number_of_tokens(device, tmp_path, dtype):
    layer = layers(dtype)[0]
    layer.eval()
    paddle.jit.save(layer, str(tmp_path / "moe"), [paddle.static.InputSpec([None, None, HIDDEN], dtype, "x")])
    loaded = paddle.jit.load(str(tmp_path / "moe"))
    with paddle.no_grad():
        for x in (tokens(1, 1, dtype=dtype), tokens(3, 7, dtype=dtype)):
            assert_same_bits(to_numpy(loaded(x)), to_numpy(layer(x)))


@pytest.mark.parametrize("full_graph", [True] if PADDLE_2 else [True, False])
def test_gradients_under_to_static(full_graph):
    eager, traced = tokens(5), tokens(5)
    layers()[0](eager).square().sum().backward()
    paddle.jit.to_static(layers()[0], full_graph=full_graph)(traced).square().sum().backward()
    assert relative_error(to_numpy(traced.grad), to_numpy(eager.grad)) < 1e-6
