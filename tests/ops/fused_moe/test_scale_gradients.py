"""The gradients of column scales, against those of the dequantised weights."""

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops.ops.fused_call import Options
from paddle_moe_ops.ops.scale_gradients import fused_moe_with_scales
from paddle_moe_ops.ops.signature import Tensors
from tests.support.tensors import assert_same_bits, relative_error, rounded, to_numpy, to_tensor

EXPERTS, HIDDEN, WIDTH = 4, 128, 64


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 1e-2)])
@pytest.mark.parametrize(("tokens", "has_bias"), [(3, False), (1500, True)])
def test_against_the_gradients_of_plain_weights(tokens, has_bias, dtype, tolerance):
    paddle.set_device("cpu")
    generator = np.random.default_rng(0)

    def normal(*shape, size=1.0):
        return rounded(generator.normal(0, size, shape), dtype)

    shapes = (EXPERTS, HIDDEN, 2 * WIDTH), (EXPERTS, WIDTH, HIDDEN)
    w1, w2 = (pmo.quantize(normal(*shape, size=0.1), "wint2.5") for shape in shapes)
    biases = [normal(EXPERTS, shape[2]) if has_bias else None for shape in shapes]
    x, y_grad, shares = normal(tokens, HIDDEN), normal(tokens, HIDDEN), generator.random((tokens, 2), np.float32)
    ids = to_tensor(np.stack([np.zeros(tokens, int), generator.integers(1, 3, tokens)], 1))  # the last expert is idle

    leaves = [to_tensor(array, stop_gradient=False) for array in (x, shares)]
    leaves += [to_tensor(np.zeros(shape[::2], np.float32), stop_gradient=False) for shape in shapes]
    tensors = Tensors(leaves[0], w1.data, w2.data, leaves[1], ids, *map(to_tensor, biases))
    y = fused_moe_with_scales(tensors, Options("silu", [], w1.op_attribute, w2.op_attribute), *leaves[2:])
    usual = pmo.fused_moe(tensors.x, w1, w2, tensors.topk_weights, ids, b1=tensors.b1, b2=tensors.b2)
    assert_same_bits(to_numpy(y), to_numpy(usual))
    found = paddle.grad(y, leaves, to_tensor(y_grad))

    matrices = [to_numpy(weight.dequantize()) for weight in (w1, w2)]
    plain = [to_tensor(np.float32(array), stop_gradient=False) for array in (x, shares, *matrices)]
    b1, b2 = (None if bias is None else to_tensor(np.float32(bias)) for bias in biases)
    y = pmo.fused_moe(plain[0], *plain[2:], plain[1], ids, b1=b1, b2=b2)
    expected = [*map(to_numpy, paddle.grad(y, plain, to_tensor(np.float32(y_grad))))]
    expected[2:] = [(gradient * matrix).sum(1) for gradient, matrix in zip(expected[2:], matrices, strict=True)]
    for ours, theirs in zip(found, expected, strict=True):
        assert relative_error(to_numpy(ours), theirs) < tolerance
