"""Every operator and the layer, through decomposition, auto-recompute and symbolic shapes."""

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

import paddle_moe_ops as pmo
from tests.support.compiler_passes import as_with_cinn, infer_symbolic_shapes
from tests.support.layer_cases import EVERYTHING, HIDDEN, Parent, assert_all_close, gradients, in_parts, tokens
from tests.support.tensors import to_numpy, to_tensor

pytestmark = pytest.mark.slow


def logits_of(x):
    return x[:, :6] * 2


def route(x):
    return pmo.route(logits_of(x), 2)[0]


def dispatch_and_combine(x):
    rows, weights, index, _, _ = pmo.moe_gate_dispatch(x, paddle.nn.functional.softmax(logits_of(x)), None, 2, 4, True)
    return pmo.moe_combine(paddle.tanh(rows), weights, index.transpose([1, 0]))


def dispatch_unpadded(x):
    return pmo.moe_gate_dispatch(x, paddle.nn.functional.softmax(logits_of(x)), None, 2, 40, False)[0]


def sorting(x):
    weights, ids = pmo.route(logits_of(x), 2)
    return x * pmo.moe_sorting(ids, weights, 6, 4)[1].sum()


def index_fill(x):
    return pmo.index_fill(x, paddle.arange(3, 9), 1, 0.5)


def index_fill_with_a_tensor(x):
    return pmo.index_fill(x, paddle.arange(3, 9), 1, x.mean())


def index_fill_in_place(x):
    return pmo.index_fill_(x * 2, paddle.arange(3, 9), 1, 0.5)


def dot_interaction(x):
    return pmo.dot_interaction(x.reshape([-1, 4, HIDDEN // 4]), x[:, : HIDDEN // 4])


def losses(x):
    logits = logits_of(x)
    return x * (pmo.load_balancing_loss(logits, pmo.route(logits, 2)[1]) + pmo.router_z_loss(logits))


OPERATORS = [
    route,
    dispatch_and_combine,
    dispatch_unpadded,
    sorting,
    index_fill,
    index_fill_with_a_tensor,
    index_fill_in_place,
    dot_interaction,
    losses,
]
LAYERS = {"plain": {}, "everything": EVERYTHING, "wint2": {"format": "wint2"}, "w8a8": {"format": "w8a8"}}


class Around(paddle.nn.Layer):
    """Puts work to decompose and to recompute on both sides of a function, which it calls twice on one shape."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        silu = paddle.nn.functional.silu
        return x * (silu(self.inner(silu(x))) * self.inner(x)).mean()


@pytest.fixture
def programs(monkeypatch):
    return as_with_cinn(monkeypatch)


def compare(make, full_graph, programs, capfd):
    if not full_graph:  # SOT gives up on a function after tracing it twenty times
        paddle.jit.sot.opcode_translator.executor.executor_cache.OpcodeExecutorCache().clear()
    eager, traced = Around(make()), Around(make())
    static = paddle.jit.to_static(traced, [InputSpec([None, HIDDEN])] if full_graph else None, full_graph=full_graph)
    for count in (5, 19):
        assert_all_close(gradients(traced, tokens(count), static), gradients(eager, tokens(count)), 1e-5)

    names = {op.name() for program in programs for op in program.global_block().ops}
    assert any(name.startswith("custom_op.pmo_") for name in names)
    assert not names & {"pd_op.silu", "pd_op.silu_grad"}
    warnings = capfd.readouterr().err
    assert "custom_op" not in warnings
    assert "not consistent" not in warnings


@pytest.mark.parametrize("operator", OPERATORS)
def test_an_operator_equals_eager_mode(operator, programs, capfd):
    compare(lambda: operator, True, programs, capfd)


@pytest.mark.parametrize(("layer", "full_graph"), [*((layer, True) for layer in LAYERS), ("everything", False)])
def test_the_layer_equals_eager_mode(layer, full_graph, programs, capfd, monkeypatch):
    recomputed, original = [], paddle.decomposition.auto_recompute
    monkeypatch.setattr(
        paddle.decomposition, "auto_recompute", lambda *a, **k: recomputed.append(a) or original(*a, **k)
    )
    compare(lambda: Parent(**LAYERS[layer]), full_graph, programs, capfd)
    assert recomputed


def test_inference(programs, capfd):
    layer, x = Parent(**EVERYTHING), to_tensor(tokens(2, 7))
    layer.eval()
    with paddle.no_grad():
        expected = to_numpy(layer(x))
        static = paddle.jit.to_static(layer, [InputSpec([None, None, HIDDEN])], full_graph=True)
        np.testing.assert_allclose(to_numpy(static(x)), expected, atol=1e-6)
    assert len(programs) == 1
    assert "custom_op" not in capfd.readouterr().err


@pytest.mark.parametrize("parts", [False, True])
def test_the_layers_result_has_its_inputs_symbols(programs, parts):
    parent = in_parts(Parent()) if parts else Parent()
    static = paddle.jit.to_static(parent, [InputSpec([None, None, HIDDEN])], full_graph=True)
    program = static.forward.concrete_program.main_program
    infer_symbolic_shapes(program)
    shapes = {op.name(): op.attrs().get("sym_shape_str", "") for op in program.global_block().ops}
    assert shapes["pd_op.data"].startswith(f"shape[S0, S1, {HIDDEN}]")
    assert shapes["custom_op.pmo_fused_moe" if parts else "custom_op.pmo_moe_block"] == shapes["pd_op.data"]
    assert not parts or shapes["custom_op.pmo_route"].startswith("shape[S0, S1, 2]")
