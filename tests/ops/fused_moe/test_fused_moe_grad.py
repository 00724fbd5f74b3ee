import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from paddle_moe_ops.ops.activations import KINDS
from tests.support.gradient_problems import DIFFERENTIABLE, Problem
from tests.support.moe_cases import FORMATS, GROUPED
from tests.support.tensors import FLOATS, assert_same_bits, relative_error, to_numpy, to_tensor

EXPERT_KINDS = [(name, gated) for name in KINDS for gated in (True, False) if gated or not KINDS[name].needs_gate]
ALIGNED, ODD = (256, 128), (75, 37)


@pytest.mark.parametrize(("activation", "gated"), EXPERT_KINDS)
def test_the_reference_is_the_derivative_of_the_forward_reference(activation, gated):
    problem = Problem.random(9, 6, 5, 3, 2, "float64", activation, gated)
    rng = np.random.default_rng(0)
    problem.inputs["b1"] += rng.uniform(0.05, 0.2, problem.inputs["b1"].shape)  # off the jumps
    expected = problem.expected()
    for name in DIFFERENTIABLE:
        step = 1e-6 * rng.standard_normal(expected[name].shape)
        ahead, behind = (
            reference.fused_moe(**problem.inputs | {name: problem.inputs[name] + move}, activation=activation)
            for move in (step, -step)
        )
        assert np.vdot(ahead - behind, problem.y_grad) / 2 == pytest.approx(np.vdot(expected[name], step), rel=1e-6)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("widths", [ALIGNED, ODD])
@pytest.mark.parametrize(("activation", "gated"), EXPERT_KINDS)
def test_every_activation(device, activation, gated, widths, dtype):
    problem = Problem.random(45, *widths, 5, 2, dtype, activation, gated)
    problem.check(problem.solve())


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("widths", [ALIGNED, ODD])
@pytest.mark.parametrize("tokens", [1, 7, 130, 5000])
def test_any_number_of_tokens(device, tokens, widths, dtype):
    problem = Problem.random(tokens, *widths, 6, 4 if tokens < 100 else 2, dtype, bias=tokens != 130)
    problem.check(problem.solve())


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes(device, seed):
    rng = np.random.default_rng(seed)
    tokens, hidden, width, experts, top_k = (
        int(2 ** rng.uniform(*ends)) for ends in [(2, 9), (1, 9), (1, 9), (0, 6), (0, 3)]
    )
    activation, gated = EXPERT_KINDS[rng.integers(len(EXPERT_KINDS))]
    problem = Problem.random(tokens, hidden, width, experts, top_k, FLOATS[seed % 3], activation, gated, seed % 2, seed)
    problem.check(problem.solve())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_one_input_trains_and_the_rest_are_frozen(device, name, dtype):
    problem = Problem.random(40, *ALIGNED, 4, 2, dtype)
    tensors = problem.tensors([name])
    pmo.fused_moe(**tensors).backward(to_tensor(problem.y_grad))
    assert [key for key, tensor in tensors.items() if tensor.grad is not None] == [name]
    problem.check({name: to_numpy(tensors[name].grad)})


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("tokens", [3, 300])
@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("wint2", {}),
        ("wint2", {"k_order": "permuted", "codes": "float"}),
        *((name, {}) for name in (*FORMATS[1:], *GROUPED)),
    ],
)
def test_through_quantised_experts(device, format, options, tokens, dtype):
    problem = Problem.random(tokens, 192, 128, 5, 3, dtype)
    problem.quantize("w1", format, **options).quantize("w2", format, **options)
    problem.check(problem.solve())


@pytest.mark.parametrize(("name", "widths"), [("w1", (128, 37)), ("w2", (75, 64))])
def test_a_plain_weight_trains_beside_a_quantised_one(device, name, widths):
    problem = Problem.random(50, *widths, 3, 2, "bfloat16").quantize(name, "wint2")
    problem.check(problem.solve())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_all_tokens_on_one_expert_leave_the_others_at_zero(device, dtype):
    problem = Problem.random(1300, 64, 32, 5, 2, dtype)
    problem.solve()  # leaves non-zero gradients in the memory that the next call is given
    problem.inputs["topk_ids"][:] = 3
    grads = problem.check(problem.solve())
    for name in ("w1", "w2", "b1", "b2"):
        assert not np.delete(grads[name], 3, axis=0).any()


@pytest.mark.parametrize(("id_type", "far"), [(np.int32, 2**31 - 1), (np.int64, 2**32 + 1)])
def test_pairs_with_no_expert_get_zero_and_give_nothing(device, id_type, far):
    problem = Problem.random(60, *ODD, 5, 3, "float32")
    ids = problem.inputs["topk_ids"] = problem.inputs["topk_ids"].astype(id_type)
    ids[::2, 0], ids[::3, 1], ids[::5, 2] = -1, 5, far
    absent = (ids < 0) | (ids >= 5)
    problem.inputs["topk_weights"][absent] = np.nan
    grads = problem.check(problem.solve())
    assert not grads["topk_weights"][absent].any()
    assert not grads["x"][absent.all(-1)].any()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("tokens", [0, 9])
def test_without_tokens_for_any_expert_gradients_exist_and_are_zero(device, tokens, dtype):
    problem = Problem.random(tokens, 64, 32, 3, 2, dtype)
    problem.inputs["topk_ids"][:] = -1
    grads = problem.solve()
    for name in DIFFERENTIABLE:
        assert grads[name].shape == problem.inputs[name].shape
        assert not grads[name].any()


def test_a_nan_token_harms_only_itself_and_its_experts(device):
    problem = Problem.random(40, *ODD, 4, 1, "bfloat16")
    clean = problem.solve()
    problem.inputs["x"][11] = problem.y_grad[11] = np.nan
    expert = problem.inputs["topk_ids"][11, 0]
    for name, grad in problem.solve().items():
        harmed = 11 if name in ("y", "x", "topk_weights") else expert
        assert np.isnan(grad[harmed]).all()
        assert_same_bits(np.delete(grad, harmed, 0), np.delete(clean[name], harmed, 0))


def test_leading_axes_and_strided_inputs(device):
    problem = Problem.random(12, *ODD, 4, 2, "float32")
    tensors = problem.tensors(problem.names())
    x, w2 = (to_tensor(problem.inputs[name].T, stop_gradient=False) for name in ("x", "w2"))
    routing = {name: tensors[name].reshape([1, 12, 2]) for name in ("topk_weights", "topk_ids")}
    strided = {"x": x.reshape([1, -1, 12]).transpose([0, 2, 1]), "w2": w2.transpose([2, 1, 0])}
    y = pmo.fused_moe(**tensors | routing | strided)
    x_grad, w2_grad = paddle.grad(y, [x, w2], to_tensor(problem.y_grad.T[None]).transpose([0, 2, 1]))
    problem.check({"x": to_numpy(x_grad).T, "w2": to_numpy(w2_grad).T})


@pytest.mark.parametrize("dtype", FLOATS)
def test_equal_inputs_give_equal_bits(device, dtype):
    problem = Problem.random(900, *ALIGNED, 7, 3, dtype)
    first = problem.solve()
    for name, again in problem.solve().items():
        assert_same_bits(again, first[name])


def test_the_preactivation_is_kept_only_for_a_backward_pass(device, monkeypatch):
    kept = []

    def spy(*arguments):
        outputs = pmo._paddle.calls.call(*arguments)
        kept.append(outputs[1].shape)
        return outputs

    for name in ("call", "call_directly"):
        monkeypatch.setattr(f"paddle_moe_ops.ops.fused_moe.{name}", spy)
    problem = Problem.random(10, 32, 16, 3, 2, "float32")
    pmo.fused_moe(**problem.tensors(["x"]))
    pmo.fused_moe(**problem.tensors([]))
    with paddle.no_grad():
        pmo.fused_moe(**problem.tensors(["x"]))
    assert kept == [[20, 32], [0, 32], [0, 32]]


def _torch_bfloat16(torch, problem):
    leaves = {name: torch.tensor(problem.inputs[name].astype(np.float32)) for name in DIFFERENTIABLE}
    leaves = {
        name: (leaf if name == "topk_weights" else leaf.bfloat16()).requires_grad_() for name, leaf in leaves.items()
    }
    x, w1, w2, weights, b1, b2 = leaves.values()
    y = torch.zeros_like(x)
    for expert in range(len(w1)):
        rows, slots = torch.where(torch.tensor(problem.inputs["topk_ids"]) == expert)
        gate, up = torch.addmm(b1[expert], x[rows], w1[expert]).chunk(2, -1)
        result = torch.addmm(b2[expert], getattr(torch.nn.functional, problem.activation)(gate) * up, w2[expert])
        y = y.index_add(0, rows, (result * weights[rows, slots, None]).bfloat16())
    y.backward(torch.tensor(problem.y_grad.astype(np.float32)).bfloat16())
    return {"y": y.detach().float().numpy()} | {name: leaf.grad.float().numpy() for name, leaf in leaves.items()}


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_bfloat16_errors_are_no_larger_than_pytorchs(device, activation):
    torch = pytest.importorskip("torch")
    problem = Problem.random(300, *ALIGNED, 8, 4, "bfloat16", activation)
    ours, theirs = problem.solve(), _torch_bfloat16(torch, problem)
    for name, expected in problem.expected().items():
        assert relative_error(ours[name], expected) <= relative_error(theirs[name], expected) < 0.02, name
