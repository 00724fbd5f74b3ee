"""The CPU kernels under each instruction set and thread count, and in a forked process.

Both settings are read once, so each takes a process of its own.
"""

import hashlib
import multiprocessing
import os

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from paddle_moe_ops.ops.fused_moe import ACTIVATIONS
from tests.support.moe_cases import Case
from tests.support.processes import run_with
from tests.support.tensors import FLOATS, assert_same_bits, to_numpy, to_tensor

pytestmark = pytest.mark.slow

# Tokens, H, I, E and k.
FEW_ROWS = 3, 531, 267, 5, 2
SLICED_BLOCKS = 7, 531, 141, 1, 2  # so few pairs that the depth is cut, but too many rows to read weights in place
SEVERAL_BLOCKS = 70, 547, 141, 3, 2
SEVERAL_WAVES = 1200, 37, 35, 2, 2
MANY_EXPERTS = 400, 300, 141, 23, 3  # threads take whole ones, and help each other with the last of each wave
LARGE_GRADIENTS = 21, 1100, 520, 4, 2  # in huge pages; only the rows of w1 start at cache lines, and are streamed
PUBLISHED = [
    ("mxfp4", "nvfp4"),
    ("fp8_block", "fp8_block-columns"),
    ("wint4-32-bfloat16", "wint8-32-float16"),
    ("wint4-128-float16-zeros", "wint8-32-float32-zeros"),
]


def cases():
    for dtype in FLOATS:
        for shape in (FEW_ROWS, SLICED_BLOCKS, SEVERAL_BLOCKS, SEVERAL_WAVES, MANY_EXPERTS):
            yield Case.random(*shape, dtype, biases=True)
        yield Case.random(1, 1, 1, 1, 1, dtype, biases=True, seed=1)  # x's gradient cancels under seed 0
        for rows in range(5, 10):
            yield Case.random(rows, 141, 43, 1, 1, dtype, biases=True)
    yield Case.random(*LARGE_GRADIENTS, "float32", biases=True)
    for activation in ACTIVATIONS[1:]:
        yield Case.random(
            9, 33, 19, 3, 2, "float32", activation=activation, gated=activation != "gelu", biases=True
        ).safe_from_jumps()
    yield Case.random(60, 128, 64, 11, 3, "bfloat16", kind="w8a8", w2_kind="wint2-bytes", biases=True)
    for tokens, dtype in ((2, "float32"), (40, "float32"), (2, "bfloat16"), (11, "float16"), (40, "bfloat16")):
        shape = tokens, 576, 192, 3, 2, dtype
        yield Case.random(*shape, kind="wint2.5-bytes", w2_kind="wint2.75-bytes", biases=True)
        yield Case.random(*shape, kind="wint2-bytes", w2_kind="wint2-float-permuted", biases=True)
        yield Case.random(*shape, kind="trellis2-bytes", w2_kind="trellis2.5-bytes", biases=True)
        yield Case.random(tokens, 128, 64, 3, 2, dtype, kind="trellis3-bytes", w2_kind="trellis4-bytes", biases=True)
        yield Case.random(tokens, 77, 64, 3, 2, dtype, w2_kind="wint2-any", biases=True)
        yield Case.random(*shape, kind="wint4-64-float16", w2_kind="wint8-128-bfloat16", biases=True)
        for kinds in PUBLISHED:
            yield Case.random(tokens, 192, 64, 3, 2, dtype, kind=kinds[0], w2_kind=kinds[1])
        yield Case.random(tokens, 1088, 64, 3, 2, dtype, kind="w8a8", w2_kind="fp8", biases=True)
        yield Case.random(tokens, 576, 37, 3, 2, dtype, kind="fp8", w2_kind="plain", biases=True)
        yield Case.random(tokens, 77, 64, 3, 2, dtype, w2_kind="w8a8", biases=True)


def checked_results():
    for case in cases():
        yield from case.safe_from_cancelling().check_gradients().values()
    rng = np.random.default_rng(0)
    logits, upstream = rng.standard_normal((3000, 37), np.float32), rng.standard_normal((3000, 4), np.float32)
    tensor = to_tensor(logits, stop_gradient=False)
    weights, ids = pmo.route(tensor, 4)
    results = [*map(to_numpy, (weights, ids, paddle.grad(weights, tensor, to_tensor(upstream))[0]))]
    expected = [*reference.route(logits, 4), reference.route_grad(logits, results[1], upstream)]
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, atol=1e-6)
    yield from results


def print_digests():
    paddle.set_device("cpu")
    assert pmo.cpu_threads() == int(os.environ["PADDLE_MOE_OPS_NUM_THREADS"])
    for result in checked_results():
        print(hashlib.sha256(result.tobytes()).hexdigest())


@pytest.mark.parametrize(("isa", "thread_counts"), [("portable", [3]), ("avx2", [4]), ("avx512", [2, 7])])
def test_results_are_right_and_threads_change_no_bit(isa, thread_counts):
    alone = run_with(print_digests, isa=isa, num_threads=1)
    assert len(alone) > 100
    for threads in thread_counts:
        assert run_with(print_digests, isa=isa, num_threads=threads) == alone


def solve_several_blocks():
    paddle.set_device("cpu")
    return pmo.cpu_threads(), Case.random(*SEVERAL_BLOCKS, "float32", biases=True).solve()


def fork_after_using_threads():
    threads, expected = solve_several_blocks()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        child_threads, results = pool.apply_async(solve_several_blocks).get(timeout=120)
    assert (threads, child_threads, pmo.cpu_threads()) == (3, 1, 3)
    for name in expected:
        assert_same_bits(results[name], expected[name])
        assert_same_bits(solve_several_blocks()[1][name], expected[name])


def test_a_forked_child_gives_the_same_bits():
    run_with(fork_after_using_threads, num_threads=3)


def correct_bad_settings():
    paddle.set_device("cpu")
    case = Case.random(*FEW_ROWS, "float32", biases=True)
    for name, bad_values in (
        ("PADDLE_MOE_OPS_NUM_THREADS", ["0", "two", "2.5", "1025"]),
        ("PADDLE_MOE_OPS_ISA", ["sse"]),
    ):
        for value in bad_values:
            os.environ[name] = value
            with pytest.raises(ValueError, match=f"{name} is '{value}' but must be"):
                case.solve()
        os.environ[name] = ""
    case.check_gradients()


def test_a_bad_setting_is_named_and_can_be_corrected():
    run_with(correct_bad_settings)
