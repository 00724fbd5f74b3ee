"""Bad arguments to route and fused_moe raise an error that names the cause, and never abort."""

import re

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops._paddle import calls, library
from tests.support.moe_cases import Case
from tests.support.tensors import to_numpy, to_tensor


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


def as_tensors(arguments):
    return {name: to_tensor(value) if isinstance(value, np.ndarray) else value for name, value in arguments.items()}


def raises(error, message):
    return pytest.raises(error, match=re.escape(message))


ROUTE_ERRORS = [
    ({"logits": [[1.0]]}, TypeError, "logits is a list but must be a paddle.Tensor"),
    (
        {"logits": zeros(3, 8, dtype="float64")},
        ValueError,
        "logits is float64 but must be float32, float16 or bfloat16",
    ),
    ({"logits": zeros()}, ValueError, "logits has shape [] but must have shape [..., experts]"),
    ({"logits": zeros(3, 0)}, ValueError, "logits has 0 experts but must have 1 to 1024"),
    ({"logits": zeros(3, 1025)}, ValueError, "logits has 1025 experts but must have 1 to 1024"),
    ({"top_k": 0}, ValueError, "top_k is 0 but must be from 1 to 32"),
    ({"top_k": 2**40}, ValueError, "but must be from 1 to 32"),
    ({"top_k": 9}, ValueError, "top_k is 9 but must be at most the 8 experts of logits"),
    ({"top_k": 2.0}, TypeError, "top_k is 2.0 but must be an integer"),
    ({"top_k": True}, TypeError, "top_k is True but must be an integer"),
    ({"scoring": "tanh"}, ValueError, "scoring is 'tanh' but must be one of softmax, sigmoid, none"),
    ({"renormalize": "no"}, TypeError, "renormalize is 'no' but must be True or False"),
    ({"bias": 0.5}, TypeError, "bias is a float but must be a paddle.Tensor"),
    ({"bias": zeros(7)}, ValueError, "bias has shape [7] but must have shape [8]"),
    ({"bias": zeros(8, dtype="int32")}, ValueError, "bias is int32 but must be float32"),
    ({"num_groups": 3}, ValueError, "num_groups is 3 but must divide the 8 experts"),
    ({"num_groups": 2, "top_groups": 3}, ValueError, "top_groups is 3 but must be from 1 to 2"),
    ({"num_groups": 8}, ValueError, "top_k is 2 but must be at most the 1 experts in top_groups=1 of num_groups=8"),
    ({"scale": "2"}, TypeError, "scale is '2' but must be a number"),
    ({"scale": float("nan")}, ValueError, "scale is nan but must be finite"),
]
MOE_ERRORS = [
    ({"x": None}, TypeError, "x is a NoneType but must be a paddle.Tensor"),
    ({"x": zeros()}, ValueError, "x has shape [] but must have shape [..., hidden]"),
    ({"x": zeros(3, 8, dtype="float64")}, ValueError, "x is float64 but must be float32, float16 or bfloat16"),
    ({"x": zeros(3, 9)}, ValueError, "w1 has 8 rows but must have 9, the width of x"),
    ({"w1": [1]}, TypeError, "w1 is a list but must be a paddle.Tensor or a QuantizedWeight"),
    ({"w1": zeros(8, 12)}, ValueError, "w1 has shape [8, 12] but must have shape [experts, rows, columns]"),
    ({"w1": zeros(0, 8, 12)}, ValueError, "w1 has shape [0, 8, 12] but must have shape [experts, rows, columns], none"),
    ({"w1": zeros(4, 8, 12, dtype="float16")}, ValueError, "w1 is float16 but must be float32, like x"),
    ({"w1": zeros(4, 8, 11)}, ValueError, "w1 has 11 columns but must have 12 (gated) or 6, since w2 has 6 rows"),
    ({"w1": zeros(1025, 8, 12)}, ValueError, "w1 has 1025 experts but must have at most 1024"),
    ({"w2": zeros(4, 8, 6)}, ValueError, "w2 has 6 columns but must have 8, the width of x"),
    ({"w2": zeros(3, 6, 8)}, ValueError, "w2 has 3 experts but must have 4, like w1"),
    ({"w1": zeros(4, 8, 6), "activation": "swiglu_clamped"}, ValueError, "must have 12, since swiglu_clamped is gated"),
    ({"activation": "swish"}, ValueError, "activation is 'swish' but must be one of silu, gelu, gelu_tanh, relu"),
    ({"topk_ids": [[0, 1]]}, TypeError, "topk_ids is a list but must be a paddle.Tensor"),
    ({"topk_ids": zeros(3, 2)}, ValueError, "topk_ids is float32 but must be int32 or int64"),
    ({"topk_ids": zeros(2, 3, dtype="int32")}, ValueError, "topk_ids has shape [2, 3] but must have the leading axes"),
    ({"topk_weights": zeros(3, 1)}, ValueError, "topk_weights has shape [3, 1] but must have shape [3, 2]"),
    ({"topk_weights": zeros(3, 2, dtype="int32")}, ValueError, "topk_weights is int32 but must be float32, float16 or"),
    ({"topk_weights": zeros(3, 33), "topk_ids": zeros(3, 33, dtype="int32")}, ValueError, "has 33 experts for each"),
    ({"topk_weights": zeros(3, 0), "topk_ids": zeros(3, 0, dtype="int32")}, ValueError, "has 0 experts for each"),
    ({"b1": 1.0}, TypeError, "b1 is a float but must be a paddle.Tensor"),
    ({"b1": zeros(4, 6)}, ValueError, "b1 has shape [4, 6] but must have shape [4, 12]"),
    ({"b2": zeros(4, 8, dtype="float16")}, ValueError, "b2 is float16 but must be float32, like x"),
]
MOE_ARGUMENTS = {
    "x": zeros(3, 8),
    "w1": zeros(4, 8, 12),
    "w2": zeros(4, 6, 8),
    "topk_weights": zeros(3, 2),
    "topk_ids": zeros(3, 2, dtype="int32"),
}


@pytest.mark.parametrize(("change", "error", "message"), ROUTE_ERRORS)
def test_route(device, change, error, message):
    with raises(error, message):
        pmo.route(**as_tensors({"logits": zeros(3, 8), "top_k": 2} | change))


@pytest.mark.parametrize(("change", "error", "message"), MOE_ERRORS)
def test_fused_moe(device, change, error, message):
    with raises(error, message):
        pmo.fused_moe(**as_tensors(MOE_ARGUMENTS | change))


def test_numpy_scalars_are_taken_as_options(device):
    weights, _ = pmo.route(to_tensor(zeros(1, 4)), np.int64(2), renormalize=np.True_, scale=np.float32(3))
    assert to_numpy(weights).tolist() == [[1.5, 1.5]]


@pytest.mark.parametrize("name", ["w1", "w2", "topk_weights", "topk_ids", "b1", "b2"])
def test_a_tensor_on_another_device(gpu, name):
    case = Case.random(biases=True)
    with pytest.raises(ValueError, match=rf"{name} is on Place\(cpu\) but must be on Place\(gpu:0\), like x"):
        pmo.fused_moe(**case.arguments(gpu) | {name: case.arguments("cpu")[name]})


class Graph(paddle.nn.Layer):
    def forward(self, x, w1, w2, logits):
        return pmo.fused_moe(x, w1, w2, *pmo.route(logits, 2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": zeros(5, 8)}, "topk_ids has shape [3, 2] but must have the leading axes of x, which has shape [5, 8]"),
        ({"w1": zeros(12)}, "w1 has shape [12] but must have shape [experts, rows, columns]"),
        ({"logits": zeros(3, 1)}, "top_k is 2 but must be at most the 1 experts"),
    ],
)
def test_in_a_static_graph(change, message):
    arguments = {name: MOE_ARGUMENTS[name] for name in ("x", "w1", "w2")} | {"logits": zeros(3, 4)} | change
    with raises(ValueError, message):
        paddle.jit.to_static(Graph(), full_graph=True)(*as_tensors(arguments).values())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w1_format": [1, 2, 128, 128]}, "w1 is packed in layout 2 but this version reads layout 1"),
        ({"w1_format": [99, 1, 128, 128]}, "uses a weight format, which needs a newer version"),
        ({"w1_format": [1, 1, 100, 128]}, "w1 has 100 rows and 128 columns but must have"),
        ({"w1_format": [2, 1, 128, 128]}, "w1 is quantised and its data has shape"),
        ({"w1_format": []}, "but must have shape [experts, rows, columns]"),
        ({"w2": zeros(5, 8)}, "w2 is quantised and its data is float32 but must be uint8"),
        ({"w2": zeros(5, 5888, dtype="uint8")}, "w2 holds bytes that were not packed for its format and shape"),
        ({"activation": 9}, "uses an activation, which needs a newer version"),
        ({"out_dtype": 9}, "uses an out_dtype, which needs a newer version"),
        ({"options": [1]}, "uses options of fused_moe, which needs a newer version"),
    ],
)
def test_a_graph_from_elsewhere(change, message):
    case = Case.random(kind="wint2-float")
    w1, w2 = case.w1, case.w2
    arguments = {
        "x": case.x,
        "w1": w1.data,
        "w2": w2.data,
        "topk_weights": case.topk_weights,
        "topk_ids": case.topk_ids,
    }
    arguments |= dict.fromkeys(["b1", "b2", "expert_mask", "num_tokens", "x_scale", "smooth_scale"])
    arguments |= {"activation": 0, "w1_format": w1.op_attribute, "w2_format": w2.op_attribute}
    arguments |= {"out_dtype": 0, "wanted_gradients": 0, "options": []}
    with raises(ValueError, message):
        calls.call("pmo_fused_moe", *as_tensors(arguments | change).values())


def test_a_missing_foreign_or_damaged_library(tmp_path):
    with raises(ImportError, "has no compiled library in"):
        library._load(tmp_path)
    (tmp_path / "libops-1.8.5-cpu.so").touch()
    with raises(ImportError, f"was built for Paddle 1.8.5-cpu but this is Paddle {paddle.__version__}"):
        library._load(tmp_path)
    (tmp_path / library._LIBRARY.name).touch()
    with raises(ImportError, "cannot load"):
        library._load(tmp_path)


def test_a_library_that_lacks_a_function():
    with raises(ImportError, "is older than"):
        library.direct_call("pmo_from_a_later_version")


def distributed(tensor):
    mesh = paddle.distributed.ProcessMesh([0])
    return paddle.distributed.shard_tensor(tensor, mesh, [paddle.distributed.Replicate()])


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: pmo.nn.MoE(8, 8, 4, 2)(x),
        lambda x: pmo.route(x, 2),
        lambda x: pmo.fused_moe(**Case.random(3, 8, 8, dtype="float32").arguments("cpu") | {"x": x}),
        lambda x: pmo.index_fill(x, to_tensor([0]), 0, 1),
        lambda x: pmo.moe_gate_dispatch(x, x, None, 2, 4, True),
    ],
)
def test_a_distributed_tensor_is_refused_with_a_way_that_works(call, gradients):
    x = distributed(to_tensor(np.ones((3, 8), np.float32)))
    with paddle.set_grad_enabled(gradients):
        with raises(TypeError, "cannot take a distributed tensor; give it ") as refusal:
            call(x)
        remedy = re.search("give it (.*?), and", str(refusal.value))[1]
        assert call(eval(remedy, {"paddle": paddle, "tensor": x})) is not None


def test_a_sparse_tensor_is_refused():
    with raises(TypeError, "route cannot take a sparse tensor"):
        pmo.route(paddle.sparse.sparse_coo_tensor([[0], [1]], [1.0], [3, 8]), 2)


def test_a_rocm_paddle_looks_for_the_cpu_build(tmp_path, monkeypatch):
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    monkeypatch.setattr(paddle.version, "cuda_version", "False")
    (tmp_path / "libops-0.1-cuda.so").touch()
    with pytest.raises(ImportError, match=f"this is Paddle {paddle.__version__}-cpu"):
        library._load(tmp_path)
