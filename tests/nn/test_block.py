"""The layer as one op, beside the same layer run in parts."""

import re

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from paddle_moe_ops._paddle.version import PADDLE_2
from paddle_moe_ops.ops import fused_call
from tests.support.amp_on_cpu import allow_amp
from tests.support.layer_cases import (
    EVERYTHING,
    HIDDEN,
    Parent,
    assert_all_close,
    check,
    gradients,
    in_parts,
    reference_arguments,
    tokens,
)
from tests.support.moe_cases import TOLERANCE
from tests.support.tensors import assert_same_bits, relative_error, to_numpy, to_tensor

BLOCKS = {
    "bare": {},
    "everything": EVERYTHING,
    "ungated shared": {"shared_intermediate_size": 64, "renormalize": False, "router_dtype": "float32"},
    "groups": {"scoring": "sigmoid", "num_groups": 3, "top_groups": 2, "scale": 2.5, "selection_bias": True},
    "adapted": {"format": "wint4", "rank": 4, **EVERYTHING},
}


@pytest.fixture
def ops(monkeypatch):
    """The names of the fused ops that run."""
    names = []
    for way in ("call", "call_directly"):
        run = getattr(fused_call, way)
        monkeypatch.setattr(fused_call, way, lambda name, *rest, run=run: names.append(name) or run(name, *rest))
    return names


@pytest.mark.parametrize("count", [1, 70])
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("block", BLOCKS)
def test_one_op_does_what_the_parts_do(device, poisoned, ops, block, dtype, count):
    options, x = BLOCKS[block] | {"dtype": dtype}, tokens(count, dtype=dtype)
    with paddle.no_grad():
        check(Parent(**options), x)
    found = gradients(Parent(**options), x)
    assert ops == ["pmo_moe_block"] * 2
    poisoned(lambda: list(gradients(Parent(**options), x).values()))
    # The parts' results are compared in float32, where they round nothing in between.
    exact = in_parts(Parent(**options)).to(dtype="float32")
    assert_all_close(found, gradients(exact, x.astype(np.float32)), TOLERANCE[dtype] * (1 if count > 1 else 3))


@pytest.mark.parametrize("formats", [(None, "wint8"), ("wint2", "wint4"), ("wint4", "trellis3")])
def test_formats_mix(device, formats):
    parent = Parent(format=formats[0], shared=formats[1], **EVERYTHING | {"shared_intermediate_size": 64})
    check(parent, tokens(9))
    found = gradients(parent, tokens(9))
    parent.clear_gradients()
    assert_all_close(found, gradients(in_parts(parent), tokens(9)), TOLERANCE["float32"])


def flat_results(layer, x):
    y, routing = layer(x, return_routing=True)
    return y, routing.logits, routing.weights


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("used", [("logits",), ("weights",), ("logits", "weights"), ("y", "logits", "weights")])
def test_gradients_of_the_routing(device, used, traced):
    def solve(parent, run):
        x = to_tensor(tokens(3, 11), stop_gradient=False)
        results = dict(zip(("y", "logits", "weights"), run(parent.moe, x), strict=False))
        outputs = [results[name] for name in used]
        incoming = [np.cos(np.arange(np.prod(out.shape), dtype=np.float32)).reshape(out.shape) for out in outputs]
        leaves = [x, parent.moe.router.weight, parent.moe.router.bias]
        return dict(enumerate(map(to_numpy, paddle.grad(outputs, leaves, [*map(to_tensor, incoming)]))))

    found = solve(Parent(**EVERYTHING), paddle.jit.to_static(flat_results, full_graph=True) if traced else flat_results)
    expected = solve(in_parts(Parent(**EVERYTHING)), flat_results)
    assert_all_close(found, expected, TOLERANCE["float32"])


def test_the_returned_routing_leads_to_the_result(device):
    parent, x = Parent(), tokens(9)
    y, routing = parent.moe(to_tensor(x), return_routing=True)
    (found,) = paddle.grad(y, routing.weights, to_tensor(x))
    expected = reference.fused_moe_grad(**reference_arguments(parent.moe, x), y_grad=x)
    assert relative_error(to_numpy(found), expected["topk_weights"]) <= TOLERANCE["float32"]


@pytest.mark.parametrize("casts", [False, True])
@pytest.mark.parametrize("block", BLOCKS)
def test_returning_the_routing_changes_no_bit_of_the_result(device, monkeypatch, block, casts):
    allow_amp(monkeypatch)
    dtype = "float32" if casts else "bfloat16"
    options, x = BLOCKS[block] | {"dtype": dtype}, tokens(40, dtype=dtype)

    def solve(run):
        parent = Parent(**options)
        with paddle.amp.auto_cast(casts, dtype="bfloat16"):
            return gradients(parent, x, lambda leaf: run(parent.moe, leaf))

    found, expected = solve(lambda layer, leaf: flat_results(layer, leaf)[0]), solve(lambda layer, leaf: layer(leaf))
    assert_same_bits(found["y"], expected["y"])
    assert_all_close(found, expected, TOLERANCE["bfloat16"])


def test_a_frozen_routers_results_have_no_gradient(device, ops):
    layer = Parent().moe
    layer.router.weight.stop_gradient = True
    y, routing = layer(to_tensor(tokens(9)), return_routing=True)
    assert ops == ["pmo_moe_block"] and not y.stop_gradient
    assert all(field.stop_gradient for field in routing)


@pytest.mark.parametrize("trained", ["router.weight", "router.bias", "shared.gate", "shared.w2", "b2"])
def test_one_parameter_trains_alone(device, poisoned, trained):
    def solve(parent):
        for name, parameter in parent.moe.named_parameters():
            parameter.stop_gradient = name != trained
        parent(to_tensor(tokens(9))).backward(to_tensor(tokens(9)))
        return [to_numpy(dict(parent.moe.named_parameters())[trained].grad)]

    (found,), (expected,) = poisoned(lambda: solve(Parent(**EVERYTHING))), solve(in_parts(Parent(**EVERYTHING)))
    assert_all_close({trained: found}, {trained: expected}, TOLERANCE["float32"])


def test_masked_tokens_are_not_counted(device):
    mask = np.random.default_rng(0).integers(0, 2, (3, 11))
    _, routing = Parent().moe(to_tensor(tokens(3, 11)), return_routing=True, token_mask=to_tensor(mask))
    counted = to_numpy(routing.ids)[mask == 1]
    assert_same_bits(to_numpy(routing.counts), np.bincount(counted.ravel(), minlength=6).astype(np.int32))


def test_the_selection_bias_and_the_mask_may_change_before_the_backward_pass(device):
    def solve(changes):
        layer, x = Parent(**EVERYTHING).moe, to_tensor(tokens(9), stop_gradient=False)
        mask = to_tensor(np.ones(9, bool))
        y = layer(x, token_mask=mask)
        if changes:
            layer.selection_bias.add_(to_tensor(np.arange(6, dtype=np.float32)))
            mask[0] = False
        y.backward(to_tensor(tokens(9)))
        return to_numpy(x.grad)

    assert_same_bits(solve(changes=True), solve(changes=False))


@pytest.mark.parametrize("part", ["router", "shared"])
def test_a_hook_on_a_part_is_called_until_it_is_removed(ops, part):
    layer, x, seen = Parent(**EVERYTHING).moe, to_tensor(tokens(9)), []
    hook = getattr(layer, part).register_forward_post_hook(lambda _, inputs, result: seen.append(result.shape))
    layer(x)
    hook.remove()
    layer(x)
    assert seen == [[9, 6 if part == "router" else HIDDEN]]
    assert ops == ["pmo_fused_moe", "pmo_fused_moe", "pmo_moe_block"]


def test_a_subclass_still_chooses_its_own_experts():
    class FirstTwo(pmo.nn.MoE):
        def choose_experts(self, logits):
            return super().choose_experts(logits * 0)

    _, routing = FirstTwo(HIDDEN, 16, 6, 2)(to_tensor(tokens(9)), return_routing=True)
    assert to_numpy(routing.counts).tolist() == [9, 9, 0, 0, 0, 0]


@pytest.mark.parametrize("block", ["everything", "adapted"])
def test_an_export_computes_with_one_op(block, tmp_path):
    paddle.jit.save(Parent(**BLOCKS[block]), str(tmp_path / "model"), [InputSpec([None, HIDDEN], "float32")])
    program = paddle.jit.load(str(tmp_path / "model")).program()
    names = [op.type if PADDLE_2 else op.name() for op in program.global_block().ops]
    plumbing = re.compile(r"(\w+\.)?(data|feed|fetch|parameter|empty|full|full_int_array|scale|reshape2|shadow_output)")
    assert [name.removeprefix("custom_op.") for name in names if not plumbing.fullmatch(name)] == ["pmo_moe_block"]
