"""compat.fused_moe: Paddle 3.0's function."""

import gc
import inspect
import re

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from paddle_moe_ops.ops import shuffle
from tests.paddle.test_export import FULL_GRAPH, export, serve_afresh, served
from tests.support.moe_cases import TOLERANCE, assert_close
from tests.support.tensors import FLOATS, assert_same_bits, relative_error, rounded, to_numpy, to_tensor

HIDDEN, WIDTH, EXPERTS = 128, 64, 8
METHODS = {"None": None, "weight_only_int8": "wint8", "weight_only_int4": "wint4"}


class Block:
    """Arguments as Paddle took them, and the float weights that they stand for."""

    def __init__(self, method="None", dtype="float16", seed=0):
        rng, self.dtype, self.method = np.random.default_rng(seed), dtype, method
        self.arrays, self.values = {"gate_weight": rng.standard_normal((HIDDEN, EXPERTS), np.float32) / 8}, []
        for stem, rows, columns in (("ffn1", HIDDEN, 2 * WIDTH), ("ffn2", WIDTH, HIDDEN)):
            weight = values = rounded(rng.standard_normal((EXPERTS, rows, columns)) / rows**0.5, dtype)
            if METHODS[method]:
                quantized = pmo.quantize(values, METHODS[method])
                weight, self.arrays[f"{stem}_scale"] = map(to_numpy, quantized.to_packed().values())
                weight, values = weight.reshape(EXPERTS, rows, -1), to_numpy(quantized.dequantize())
            self.arrays[f"{stem}_weight"] = weight
            self.arrays[f"{stem}_bias"] = rounded(rng.normal(0, 0.5, (EXPERTS, 1, columns)), dtype)
            self.values.append(values)

    def tensors(self):
        return {name: to_tensor(array) for name, array in self.arrays.items()}

    def tokens(self, *leading):
        return rounded(np.random.default_rng(leading).standard_normal((*leading, HIDDEN)), self.dtype)

    def expected(self, x, moe_topk=2, norm_topk_prob=True, group_moe=False):
        logits = x.astype(np.float64) @ self.arrays["gate_weight"]
        runs = logits.reshape(*x.shape[:-1], moe_topk, EXPERTS // moe_topk) if group_moe else logits
        scores = np.exp(runs) / np.exp(runs).sum(-1, keepdims=True)
        ids = (
            scores.argmax(-1) + np.arange(moe_topk) * runs.shape[-1]
            if group_moe
            else np.argsort(-scores)[..., :moe_topk]
        )
        weights = np.take_along_axis(scores.reshape(logits.shape), ids, -1)
        weights /= weights.sum(-1, keepdims=True) if norm_topk_prob else 1
        b1, b2 = (self.arrays[name][:, 0] for name in ("ffn1_bias", "ffn2_bias"))
        return reference.fused_moe(x, *self.values, weights, ids, b1=b1, b2=b2)

    def compare(self, y, x, **options):
        assert (y.shape, y.dtype) == (x.shape, x.dtype)
        assert_close(y, self.expected(x, **options), TOLERANCE[self.dtype])

    def check(self, x, tensors=None, **options):
        y = pmo.compat.fused_moe(to_tensor(x), **(tensors or self.tensors()), quant_method=self.method, **options)
        self.compare(to_numpy(y), x, **options)


def test_the_signature_is_paddles():
    parameters = inspect.signature(pmo.compat.fused_moe).parameters.values()
    assert ", ".join(str(parameter.replace(annotation=parameter.empty)) for parameter in parameters) == (
        "x, gate_weight, ffn1_weight, ffn2_weight, ffn1_bias=None, ffn1_scale=None, ffn2_bias=None, ffn2_scale=None, "
        "quant_method='None', moe_topk=2, norm_topk_prob=True, group_moe=False"
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("method", METHODS)
def test_each_method(device, method, dtype):
    block = Block(method, dtype)
    tensors = block.tensors()
    for leading in ((1,), (3, 50), (0,)):
        block.check(block.tokens(*leading), tensors)


@pytest.mark.parametrize("group_moe", [False, True])
@pytest.mark.parametrize("norm_topk_prob", [False, True])
@pytest.mark.parametrize("moe_topk", [1, 4, 8])
def test_routing(device, moe_topk, norm_topk_prob, group_moe):
    block = Block(dtype="float32")
    for leading in ((2, 9), (0,)):
        block.check(block.tokens(*leading), moe_topk=moe_topk, norm_topk_prob=norm_topk_prob, group_moe=group_moe)


@pytest.mark.parametrize("format", ["wint4", "wint8"])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((3, 192, 36), "float16"), ((1, 64, 4), "float32"), ((2, 320, 288), "bfloat16")]
)
def test_the_shuffle_gives_the_bytes_of_from_packed(device, format, shape, dtype):
    weight = pmo.quantize(rounded(np.random.default_rng(0).standard_normal(shape), dtype), format)
    assert_same_bits(
        to_numpy(shuffle.shuffled(*weight.to_packed().values(), weight.op_attribute)), to_numpy(weight.data)
    )


def test_weights_are_shuffled_once_and_forgotten_with_their_tensors(device):
    block, before = Block("weight_only_int4"), set(shuffle._results)
    tensors, x = block.tensors(), block.tokens(5)
    block.check(x, tensors)
    data = shuffle._results[id(tensors["ffn2_weight"])][1]
    marked = to_numpy(data).copy()
    marked[:, 127] = 77  # padding of the header, which a second shuffle would clear
    data.copy_(to_tensor(marked), True)
    block.check(x, tensors)
    assert_same_bits(to_numpy(shuffle._results[id(tensors["ffn2_weight"])][1]), marked)
    del tensors
    gc.collect()
    assert set(shuffle._results) <= before


@pytest.mark.parametrize("method", list(METHODS)[1:])
def test_weights_that_are_loaded_later_are_used(device, method):
    first, second = Block(method), Block(method, seed=1)
    tensors, x = first.tensors(), first.tokens(40)
    first.check(x, tensors)
    for name, array in second.arrays.items():
        tensors[name].set_value(array)
    second.check(x, tensors)

    tensors["ffn2_scale"].set_value(second.arrays["ffn2_scale"] * 2)
    second.values[1] *= 2
    second.check(x, tensors)
    tensors["ffn2_weight"].set_value(first.arrays["ffn2_weight"])
    packed = {"qweight": tensors["ffn2_weight"], "scale": tensors["ffn2_scale"]}
    second.values[1] = to_numpy(pmo.QuantizedWeight.from_packed(METHODS[method], **packed).dequantize())
    second.check(x, tensors)


@pytest.mark.parametrize(("method", "group_moe"), [("None", True), ("weight_only_int4", False)])
def test_the_gradient_of_x(method, group_moe):
    block = Block(method, "float32")
    x, step = block.tokens(6), 1e-6 * block.tokens(1, 6)[0].astype(np.float64)
    leaf = to_tensor(x, stop_gradient=False)
    pmo.compat.fused_moe(leaf, **block.tensors(), quant_method=method, group_moe=group_moe).sum().backward()
    ahead, behind = (block.expected(x + move, group_moe=group_moe).sum(-1) for move in (step, -step))
    assert relative_error((to_numpy(leaf.grad) * step).sum(-1), (ahead - behind) / 2) < 1e-4


class Model(paddle.nn.Layer):
    def __init__(self, block, group_moe):
        super().__init__()
        self.method, self.group_moe = block.method, group_moe
        for name, tensor in block.tensors().items():
            self.register_buffer(name, tensor)

    def forward(self, x):
        weights = self.gate_weight, self.ffn1_weight, self.ffn2_weight
        others = self.ffn1_bias, self.ffn1_scale, self.ffn2_bias, self.ffn2_scale
        return pmo.compat.fused_moe(x, *weights, *others, self.method, 2, True, self.group_moe)


@pytest.mark.parametrize("full_graph", FULL_GRAPH)
def test_to_static(full_graph):
    block = Block("weight_only_int8")
    static = paddle.jit.to_static(Model(block, True), full_graph=full_graph)
    for x in (block.tokens(3), block.tokens(7), block.tokens(2, 20)):
        block.compare(to_numpy(static(to_tensor(x))), x, group_moe=True)


@pytest.mark.slow
def test_an_export_in_a_fresh_process(tmp_path):
    block = Block("weight_only_int4")
    calls = [[block.tokens(1, 1)], [block.tokens(3, 20)]]
    export(Model(block, True), [InputSpec([None, None, HIDDEN], "float16")], calls, tmp_path)
    serve_afresh("cpu", tmp_path)
    for (x,), results in zip(calls, served(tmp_path), strict=True):
        for y in results:
            block.compare(y, x, group_moe=True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"quant_method": "w8a8"}, ValueError, "quant_method is 'w8a8' but must be one of None, weight_only_int8"),
        ({"quant_method": "None"}, ValueError, "ffn1_weight is int8 but must be float32 or"),
        ({"quant_method": "weight_only_int8"}, ValueError, "ffn2_weight has shape [8, 64, 64] and ffn2_scale has 128"),
        ({"ffn2_scale": None}, TypeError, "ffn2_scale is a NoneType"),
        ({"ffn2_scale": np.ones((8, 2, 128), np.float16)}, ValueError, "ffn2_scale is float16 of shape [8, 2, 128]"),
        ({"ffn2_weight": np.ones((8, 48, 64), np.int8)}, ValueError, "rows a multiple of 64"),
        ({"gate_weight": np.ones((2, 3, 8), np.float32)}, ValueError, "must be the router's float matrix"),
        ({"gate_weight": np.ones((128, 6), np.float32)}, ValueError, "each of gate_weight's 6 experts"),
        ({"moe_topk": 9}, ValueError, "moe_topk is 9 but must be from 1 to 8"),
        ({"moe_topk": 3, "group_moe": True}, ValueError, "moe_topk is 3 but must divide the 8 experts"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    block = Block("weight_only_int4")
    arguments = {"x": block.tokens(3), **block.arrays, "quant_method": block.method} | change
    with pytest.raises(error, match=re.escape(message)):
        pmo.compat.fused_moe(**{k: to_tensor(v) if isinstance(v, np.ndarray) else v for k, v in arguments.items()})
