"""The GPU predictor at half precision casts a custom op's 16-bit inputs to float32, and keeps the result's type."""

from contextlib import nullcontext

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from paddle_moe_ops._paddle.version import PADDLE_2
from tests.support.layer_cases import HIDDEN, Parent, tokens
from tests.support.serve import create_predictor
from tests.support.tensors import relative_error, rounded, to_numpy, to_tensor

REFUSAL = "x is float32 but {} was exported in 16 bits. The predictor's Half and Bfloat16 precisions"


class Operator(paddle.nn.Layer):
    def __init__(self, name):
        super().__init__()
        self.operator = name

    def forward(self, x):
        index, scores = paddle.zeros([4, 1], "int32"), paddle.ones([4, 2])
        if self.operator == "moe_combine":
            return pmo.moe_combine(x, scores[:, :1], index)
        if self.operator == "moe_gate_dispatch":
            return pmo.moe_gate_dispatch(x, scores, None, 1, 4, True)[0]
        if self.operator == "index_fill":
            return pmo.index_fill(x, index[0], 0, 1.0)
        return pmo.dot_interaction(x.reshape([4, 4, -1]))


def widen_inputs_of_custom_ops(path):
    """What auto_mixed_precision_pass does to an op that has no kernel of Paddle's own. It runs only for a GPU."""
    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(program := paddle.static.Program()):
        paddle.core.deserialize_pir_program(str(path), program)
        for op in program.global_block().ops:
            for operand in op.operands() if op.name().startswith("custom_op.") else ():
                value = operand.source()
                if value.initialized() and value.dtype in (paddle.float16, paddle.bfloat16):
                    paddle.pir.set_insertion_point(op)
                    operand.set_source(paddle.cast(value, "float32"))
        paddle.core.serialize_pir_program(program, str(path))


@pytest.mark.skipif(PADDLE_2, reason="edits Paddle 3's form of graph")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["fused_moe", "moe_combine", "moe_gate_dispatch", "index_fill", "dot_interaction"])
def test_widened_inputs_are_refused(tmp_path, name, dtype):
    layer = Parent(dtype=dtype) if name == "fused_moe" else Operator(name)
    x = to_tensor(tokens(4, dtype=dtype))
    paddle.jit.save(layer, str(tmp_path / "model"), [InputSpec([4, HIDDEN], dtype)])
    assert create_predictor(tmp_path, "cpu").run([x])[0].dtype == x.dtype
    widen_inputs_of_custom_ops(tmp_path / "model.json")
    with pytest.raises(ValueError, match=REFUSAL.format(name)):
        create_predictor(tmp_path, "cpu", empty=True).run([x])  # the absent inputs are empty, and now cast


class OnlyOurOperators(paddle.nn.Layer):
    def __init__(self, w2):
        super().__init__()
        self.register_buffer("w2", to_tensor(w2))

    def forward(self, x, w1, weights, ids):
        return pmo.fused_moe(x, w1, self.w2, weights, ids)


def run_in_predictor(folder, device, precision):
    rng = np.random.default_rng(0)
    halves = [rounded(rng.standard_normal(shape) / 4, "float16") for shape in ((9, 16), (2, 16, 16), (2, 8, 16))]
    arrays = [*halves, rng.random((9, 1), np.float32), rng.integers(0, 2, (9, 1), np.int32)]
    layer, inputs = OnlyOurOperators(arrays[2]), arrays[:2] + arrays[3:]
    paddle.jit.save(layer, str(folder / "model"), [InputSpec(array.shape, array.dtype.name) for array in inputs])
    predictor = create_predictor(folder, device, precision=getattr(paddle.inference.PrecisionType, precision))
    y = to_numpy(predictor.run([to_tensor(array) for array in inputs])[0])
    assert y.dtype == np.float16 and relative_error(y, reference.fused_moe(*arrays)) < 1.5e-3


def test_a_16_bit_export_runs_in_16_bits_at_the_default_precision(device, tmp_path):
    run_in_predictor(tmp_path, device, "Float32")


def test_the_gpu_predictor_at_half_precision_is_right_or_refused(gpu, tmp_path):
    """Paddle 2's pass leaves the inputs in 16 bits."""
    with nullcontext() if PADDLE_2 else pytest.raises(ValueError, match=REFUSAL.format("fused_moe")):
        run_in_predictor(tmp_path, gpu, "Half")
