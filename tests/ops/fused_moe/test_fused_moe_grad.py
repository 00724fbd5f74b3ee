import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from tests.support.moe_cases import ACTIVATIONS, DIFFERENTIABLE, QUANTIZED, UNGATED, Case
from tests.support.tensors import FLOATS, assert_same_bits, relative_error, to_numpy, to_tensor

EXPERT_KINDS = [(name, True) for name in ACTIVATIONS] + [(name, False) for name in UNGATED]
ALIGNED, ODD = (256, 128), (75, 37)


@pytest.mark.parametrize(("activation", "gated"), EXPERT_KINDS)
def test_the_reference_is_the_derivative_of_the_forward_reference(activation, gated):
    case = Case.random(9, 6, 5, 3, 2, "float64", activation=activation, gated=gated, biases=True).safe_from_jumps()
    rng = np.random.default_rng(0)
    case.b1 += rng.uniform(0.05, 0.2, case.b1.shape)  # off the jumps
    expected = case.expected_gradients()
    for name in DIFFERENTIABLE:
        step = 1e-6 * rng.standard_normal(expected[name].shape)
        ahead, behind = (
            reference.fused_moe(**case.inputs | {name: case.inputs[name] + move}, activation=activation)
            for move in (step, -step)
        )
        assert np.vdot(ahead - behind, case.y_grad) / 2 == pytest.approx(np.vdot(expected[name], step), rel=1e-6)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("widths", [ALIGNED, ODD])
@pytest.mark.parametrize(("activation", "gated"), EXPERT_KINDS)
def test_every_activation(device, activation, gated, widths, dtype):
    case = Case.random(45, *widths, 5, 2, dtype, activation=activation, gated=gated, biases=True).safe_from_jumps()
    case.check_gradients()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("widths", [ALIGNED, ODD])
@pytest.mark.parametrize("tokens", [1, 7, 130, pytest.param(5000, marks=pytest.mark.slow)])
def test_any_number_of_tokens(device, tokens, widths, dtype):
    case = Case.random(tokens, *widths, 6, 4 if tokens < 100 else 2, dtype, biases=tokens != 130)
    case.check_gradients()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("widths", [(2, 2), (3, 200), (200, 3), (9, 13)])
def test_narrowest_layers(device, widths, dtype):
    Case.random(90, *widths, 5, 2, dtype, biases=True).check_gradients()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("tokens", [4, 300])
def test_a_tokens_weights_may_differ_in_sign(device, tokens, dtype):
    case = Case.random(tokens, *ALIGNED, 5, 4, dtype, biases=True)
    case.topk_weights[case.topk_ids % 2 == 1] *= -1
    case.check_gradients()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_one_input_trains_and_the_rest_are_frozen(device, name, dtype):
    case = Case.random(40, *ALIGNED, 4, 2, dtype, biases=True)
    tensors = case.tensors([name])
    pmo.fused_moe(**tensors).backward(to_tensor(case.y_grad))
    assert [key for key, tensor in tensors.items() if tensor.grad is not None] == [name]
    case.compare_gradients({name: to_numpy(tensors[name].grad)})


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("tokens", [3, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", QUANTIZED)
def test_through_quantised_experts(device, kind, tokens, dtype):
    Case.random(tokens, 192, 128, 5, 3, dtype, kind=kind, biases=True).check_gradients()


@pytest.mark.parametrize(
    ("kind", "w2_kind", "widths"), [("wint2-bytes", "plain", (128, 37)), ("plain", "wint2-bytes", (75, 64))]
)
def test_a_plain_weight_trains_beside_a_quantised_one(device, kind, w2_kind, widths):
    Case.random(50, *widths, 3, 2, kind=kind, w2_kind=w2_kind, biases=True).check_gradients()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_all_tokens_on_one_expert_leave_the_others_at_zero(device, dtype):
    case = Case.random(1300, 64, 32, 5, 2, dtype, biases=True)
    case.solve()  # leaves non-zero gradients in the memory that the next call is given
    case.topk_ids[:] = 3
    grads = case.check_gradients()
    for name in ("w1", "w2", "b1", "b2"):
        assert not np.delete(grads[name], 3, axis=0).any()


@pytest.mark.parametrize(("id_type", "far"), [(np.int32, 2**31 - 1), (np.int64, 2**32 + 1)])
def test_pairs_with_no_expert_get_zero_and_give_nothing(device, id_type, far):
    case = Case.random(60, *ODD, 5, 3, "float32", biases=True)
    ids = case.topk_ids = case.topk_ids.astype(id_type)
    ids[::2, 0], ids[::3, 1], ids[::5, 2] = -1, 5, far
    absent = (ids < 0) | (ids >= 5)
    case.topk_weights[absent] = np.nan
    grads = case.check_gradients()
    assert not grads["topk_weights"][absent].any()
    assert not grads["x"][absent.all(-1)].any()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("tokens", [0, 9])
def test_without_tokens_for_any_expert_gradients_exist_and_are_zero(device, tokens, dtype):
    case = Case.random(tokens, 64, 32, 3, 2, dtype, biases=True)
    case.topk_ids[:] = -1
    grads = case.solve()
    for name in DIFFERENTIABLE:
        assert grads[name].shape == case.inputs[name].shape
        assert not grads[name].any()


def test_a_nan_token_harms_only_itself_and_its_experts(device):
    case = Case.random(40, *ODD, 4, 1, "bfloat16", biases=True)
    clean = case.solve()
    case.x[11] = case.y_grad[11] = np.nan
    expert = case.topk_ids[11, 0]
    for name, grad in case.solve().items():
        harmed = 11 if name in ("y", "x", "topk_weights") else expert
        assert np.isnan(grad[harmed]).all()
        assert_same_bits(np.delete(grad, harmed, 0), np.delete(clean[name], harmed, 0))


def test_leading_axes_and_strided_inputs(device):
    case = Case.random(12, *ODD, 4, 2, "float32", biases=True)
    tensors = case.tensors(case.differentiable())
    x, w2 = (to_tensor(case.inputs[name].T, stop_gradient=False) for name in ("x", "w2"))
    routing = {name: tensors[name].reshape([1, 12, 2]) for name in ("topk_weights", "topk_ids")}
    strided = {"x": x.reshape([1, -1, 12]).transpose([0, 2, 1]), "w2": w2.transpose([2, 1, 0])}
    y = pmo.fused_moe(**tensors | routing | strided)
    x_grad, w2_grad = paddle.grad(y, [x, w2], to_tensor(case.y_grad.T[None]).transpose([0, 2, 1]))
    case.compare_gradients({"x": to_numpy(x_grad).T, "w2": to_numpy(w2_grad).T})


@pytest.mark.parametrize("dtype", FLOATS)
def test_equal_inputs_give_equal_bits(device, dtype):
    case = Case.random(900, *ALIGNED, 7, 3, dtype, biases=True)
    first = case.solve()
    for name, again in case.solve().items():
        assert_same_bits(again, first[name])


def test_the_preactivation_is_kept_only_for_a_backward_pass(device, monkeypatch):
    kept = []

    def spy(*arguments):
        outputs = pmo._paddle.calls.call(*arguments)
        kept.append(outputs[1].shape)
        return outputs

    for name in ("call", "call_directly"):
        monkeypatch.setattr(f"paddle_moe_ops.ops.fused_call.{name}", spy)
    case = Case.random(10, 32, 16, 3, 2, "float32", biases=True)
    pmo.fused_moe(**case.tensors(["x"]))
    pmo.fused_moe(**case.tensors())
    with paddle.no_grad():
        pmo.fused_moe(**case.tensors(["x"]))
    assert kept == [[20, 32], [0, 32], [0, 32]]


def _torch_bfloat16(torch, case):
    leaves = {name: torch.tensor(case.inputs[name].astype(np.float32)) for name in DIFFERENTIABLE}
    leaves = {
        name: (leaf if name == "topk_weights" else leaf.bfloat16()).requires_grad_() for name, leaf in leaves.items()
    }
    x, w1, w2, weights, b1, b2 = leaves.values()
    y = torch.zeros_like(x)
    for expert in range(len(w1)):
        rows, slots = torch.where(torch.tensor(case.topk_ids) == expert)
        gate, up = torch.addmm(b1[expert], x[rows], w1[expert]).chunk(2, -1)
        result = torch.addmm(b2[expert], getattr(torch.nn.functional, case.activation)(gate) * up, w2[expert])
        y = y.index_add(0, rows, (result * weights[rows, slots, None]).bfloat16())
    y.backward(torch.tensor(case.y_grad.astype(np.float32)).bfloat16())
    return {"y": y.detach().float().numpy()} | {name: leaf.grad.float().numpy() for name, leaf in leaves.items()}


@pytest.mark.parametrize("activation", ["silu", "gelu"])
@pytest.mark.slow
def test_bfloat16_errors_are_no_larger_than_pytorchs(device, activation):
    torch = pytest.importorskip("torch")
    case = Case.random(300, *ALIGNED, 8, 4, "bfloat16", activation=activation, biases=True)
    ours, theirs = case.solve(), _torch_bfloat16(torch, case)
    for name, expected in ({"y": case.expected()} | case.expected_gradients()).items():
        assert relative_error(ours[name], expected) <= relative_error(theirs[name], expected) < 0.02, name
