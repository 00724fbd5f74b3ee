"""to_static, jit.save, jit.load and the predictor."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from paddle_moe_ops._paddle.version import HAS_SOT, PADDLE_2
from tests.support.layer_cases import EVERYTHING, HIDDEN, Parent, check, expected, slack, tokens
from tests.support.moe_cases import TOLERANCE, Case, assert_close
from tests.support.tensors import to_numpy, to_tensor

MODELS = {
    "plain": {"dtype": "float32"},
    "shared": {"dtype": "float16", "shared_intermediate_size": 24},
    "everything": {"dtype": "bfloat16", **EVERYTHING},
    "wint2": {"dtype": "bfloat16", "format": "wint2"},
    "wint2.5-everything": {"dtype": "float32", "format": "wint2.5", **EVERYTHING},
    "trellis3": {"dtype": "bfloat16", "format": "trellis3"},
    "wint4": {"dtype": "float16", "format": "wint4"},
    "adapted": {"dtype": "bfloat16", "format": "wint4", "rank": 4},
    "smoothed": {"dtype": "float32", "format": "w8a8", "calibrated": True},
}
SHAPES = [(1, 1), (2, 7), (3, 50), *([] if PADDLE_2 else [(0, 4)])]  # Paddle 2's matmul refuses an empty batch
FULL_GRAPH = [True, False] if HAS_SOT else [True]


def export(layer, specs, calls, folder):
    paddle.jit.save(layer, str(folder / "model"), specs)
    (folder / "inputs.pickle").write_bytes(pickle.dumps(calls))


def serve_afresh(device, *folders):
    command = [sys.executable, "-m", "tests.support.serve", device, *map(str, folders)]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-4000:]


def served(folder):
    return pickle.loads((folder / "outputs.pickle").read_bytes())


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("full_graph", FULL_GRAPH)
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.slow
def test_to_static_with_any_token_count(model, full_graph, training):
    parent, dtype = Parent(**MODELS[model]), MODELS[model]["dtype"]
    parent.train() if training else parent.eval()
    specs = [InputSpec([None, None, HIDDEN], dtype)] if full_graph else None
    static = paddle.jit.to_static(parent, specs, full_graph=full_graph)
    for shape in SHAPES:
        check(parent, tokens(*shape, dtype=dtype), static)


@pytest.mark.skipif(PADDLE_2, reason="Paddle 2 breaks the graph at each custom op")
@pytest.mark.parametrize("model", ["everything", "wint2"])
def test_the_default_tracer_keeps_the_layer_in_one_graph(model):
    from paddle.jit.sot.symbolic.compile_cache import CompileSIRCache

    parent, graphs = Parent(**MODELS[model]), CompileSIRCache().cache
    paddle.jit.sot.opcode_translator.executor.executor_cache.OpcodeExecutorCache().clear()
    graphs.clear()
    check(parent, tokens(5, dtype="bfloat16"), paddle.jit.to_static(parent, full_graph=False))
    assert len(graphs) == 1


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    paddle.set_device("cpu")
    models = {}
    for name, options in MODELS.items():
        parent, folder = Parent(**options), tmp_path_factory.mktemp("model")
        calls = [[tokens(*shape, dtype=options["dtype"])] for shape in SHAPES]
        export(parent, [InputSpec([None, None, HIDDEN], options["dtype"])], calls, folder)
        models[name] = parent, calls, folder
    serve_afresh("cpu", *(folder for _, _, folder in models.values()))
    return models


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.slow
def test_an_exported_layer_in_a_fresh_process(exported, model):
    parent, calls, folder = exported[model]
    for (x,), results in zip(calls, served(folder), strict=True):
        for y in results:
            assert y.dtype == x.dtype
            assert_close(y, expected(parent.moe, x), TOLERANCE[x.dtype.name], slack(parent.moe, x))


class Experts(paddle.nn.Layer):
    """Only our two operators."""

    def __init__(self, w1, w2):
        super().__init__()
        self.shapes = w1.shape, w2.shape
        self.register_buffer("w1", w1.data)
        self.register_buffer("w2", w2.data)

    def forward(self, x, logits):
        w1 = pmo.QuantizedWeight("wint2", self.shapes[0], self.w1)
        w2 = pmo.QuantizedWeight("wint2", self.shapes[1], self.w2)
        weights, ids = pmo.route(logits, 2)
        return pmo.fused_moe(x, w1, w2, weights, ids)


def routed_cases(*token_counts):
    for count in token_counts:
        case = Case.random(count, kind="wint2")
        logits = np.random.default_rng(count).standard_normal((count, 5), np.float32)
        case.topk_weights, case.topk_ids = reference.route(logits, 2)
        yield case, logits


@pytest.mark.slow
def test_exported_operators_in_the_predictor(device, tmp_path):
    cases = list(routed_cases(1, 33, 700))
    layer = Experts(cases[0][0].w1.to(device), cases[0][0].w2.to(device))
    specs = [InputSpec([None, 128], "bfloat16", "x", True), InputSpec([None, 5], "float32", "logits", True)]
    export(layer, specs, [[case.x, logits] for case, logits in cases], tmp_path)
    serve_afresh(device, tmp_path)
    for (case, _), results in zip(cases, served(tmp_path), strict=True):
        for y in results:
            case.compare(y)


class HeldWeights(paddle.nn.Layer):
    def __init__(self, w1, w2):
        super().__init__()
        self.w1, self.w2 = w1, w2

    def forward(self, x, logits):
        weights, ids = pmo.route(logits, 2)
        return pmo.fused_moe(x, self.w1, self.w2, weights, ids)


@pytest.mark.parametrize("full_graph", FULL_GRAPH)
@pytest.mark.parametrize("layer", [Experts, HeldWeights])
def test_quantized_weights_under_to_static(layer, full_graph):
    ((case, logits),) = routed_cases(9)
    static = paddle.jit.to_static(layer(case.w1.to("cpu"), case.w2.to("cpu")), full_graph=full_graph)
    case.compare(to_numpy(static(to_tensor(case.x), to_tensor(logits))))
