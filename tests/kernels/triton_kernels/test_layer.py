"""The GPU's host code and Triton kernels, in the interpreter. Its bfloat16 is wrong, so float16 stands for both."""

import ctypes

import numpy as np
import pytest

import paddle_moe_ops as pmo
from kernels.fused_moe.triton.hopper import routing_grad_kernel
from paddle_moe_ops.formats import trellis
from paddle_moe_ops.reference import scaled
from tests.kernels.triton_kernels.cases import check_forward, check_gradients, ragged
from tests.kernels.triton_kernels.driver import Driver
from tests.kernels.triton_kernels.interpreter import array_at, interpret
from tests.support import hooks
from tests.support.hooks import DECODE, EXPAND
from tests.support.moe_cases import ACTIVATIONS, EIGHT_BIT, GROUPED, RANDOM_BITS, WEIGHT_ONLY, WINT2_FAMILY
from tests.support.tensors import assert_same_bits, to_numpy
from tests.support.weights import TRELLISES

pytestmark = pytest.mark.slow

# Random bits reach every code that an encoder gives, and more.
DECODED = [
    *(f"{name}-bytes" if name in TRELLISES else name for name in WEIGHT_ONLY if name not in WINT2_FAMILY),
    *RANDOM_BITS,
    *GROUPED,
]


@pytest.mark.parametrize("activation", [*ACTIVATIONS, pmo.Activation("swiglu_clamped", limit=2.5, alpha=1)], ids=str)
def test_each_activation(interpreted, activation):
    gpu = interpreted(80)
    check_gradients(ragged("float32", 5, 40, 24, activation=activation))
    assert gpu.log[:3] == ["up", "product", "combine"]


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize(
    ("dtype", "tokens", "hidden", "intermediate", "tile_rows"),
    [
        ("float16", 1, 136, 72, 16),
        ("float16", 40, 136, 72, 16),
        ("float16", 120, 72, 136, 64),
        ("float16", 250, 72, 136, 128),
        ("float16", 60, 67, 35, 32),
        ("float32", 60, 35, 67, 32),
    ],
)
def test_plain_tiles(interpreted, dtype, tokens, hidden, intermediate, tile_rows, gated):
    interpreted(80, 1)
    check_forward(ragged(dtype, tokens, hidden, intermediate, gated=gated, biases=tokens > 40), tile_rows=tile_rows)


@pytest.mark.parametrize(
    ("dtype", "tokens", "hidden", "intermediate", "tile_rows", "gated"),
    [
        ("float16", 70, 136, 72, 64, True),
        ("float16", 70, 72, 40, 128, True),
        ("float16", 5, 16, 520, 16, False),
        ("float32", 40, 35, 67, 32, True),
    ],
)
def test_gradient_tiles(interpreted, dtype, tokens, hidden, intermediate, tile_rows, gated):
    interpreted(86)
    check_gradients(ragged(dtype, tokens, hidden, intermediate, gated=gated), tile_rows=tile_rows)


@pytest.mark.parametrize("formats", [("wint2-bytes", "wint2.75-bytes"), ("trellis3", "trellis2"), ("w8a8", "fp8")])
def test_gradients_through_quantised_weights(interpreted, formats):
    interpreted(89)
    check_gradients(ragged("float16", 6, 64, 64, formats))


def test_a_narrow_second_product(interpreted):
    interpreted(80)
    check_forward(ragged("float16", 1, 136, 136))
    assert hooks.last_plan()["narrow"]


@pytest.mark.parametrize(
    ("format", "tokens", "tile_rows", "splits"), [*((format, 1, 8, 2) for format in DECODED), ("wint2-bytes", 6, 32, 1)]
)
def test_decoding_in_registers(interpreted, format, tokens, tile_rows, splits):
    gpu = interpreted(80)
    case = ragged("float16", tokens, 320, 64, (format, format), biases=tokens == 1)
    check_forward(case, path=DECODE, tile_rows=tile_rows, splits=(splits, 1))
    assert gpu.log == ["stage", "decode_product", "activate", "decode_product", "combine"]


@pytest.mark.parametrize(
    ("tokens", "hidden", "intermediate", "multiprocessors", "warps"),
    [(2, 2112, 64, 132, (16, 8)), (2, 64, 2112, 1, (4, 4)), (4, 64, 2112, 1, (4, 2)), (13, 64, 576, 1, (4, 2))],
)
def test_rows_staged_whole(interpreted, tokens, hidden, intermediate, multiprocessors, warps):
    """They are longer than a block. With many rows, one program takes several, and holds up to four blocks of each."""
    interpreted(90, multiprocessors)
    check_forward(ragged("float16", tokens, hidden, intermediate, ("wint4", "wint4"), gated=False), tile_rows=32)
    plan = hooks.last_plan()
    assert (plan["staging_warps"], plan["activated_rows"]) == (warps, 3 if tokens == 13 else 1)


@pytest.mark.parametrize(
    ("tokens", "hidden", "intermediate", "formats", "warps"),
    [(1, 2112, 64, ("trellis2", "plain"), (16, 2)), (1, 64, 2112, ("wint4", "trellis2"), (8, 4))],
)
def test_long_rows_are_rotated_for_the_weights_that_they_meet(
    interpreted, tokens, hidden, intermediate, formats, warps
):
    interpreted(90, 1)
    check_forward(ragged("float16", tokens, hidden, intermediate, formats, gated=False), tile_rows=32)
    assert hooks.last_plan()["staging_warps"] == warps


def test_rows_that_the_rotation_gathers_into_one_value_stay_finite(interpreted):
    interpreted(80)
    case = ragged("float16", 2, 64, 64, ("trellis2", "plain"), biases=False)
    case.x[:] = np.sign(trellis.ROTATION[:, [0, 37]].T) * 1.999
    check_forward(case, path=DECODE)


@pytest.mark.parametrize("path", [DECODE, EXPAND])
@pytest.mark.parametrize(
    ("formats", "hidden", "intermediate"),
    [(("wint2.5-bytes", "plain"), 64, 40), (("plain", "wint2-bytes"), 40, 64), (("plain", "trellis2.5"), 40, 64)],
)
def test_mixed_formats(interpreted, formats, hidden, intermediate, path):
    interpreted(80)
    check_forward(ragged("float16", 14, hidden, intermediate, formats), path=path)


def test_chunks_of_tokens(interpreted):
    gpu = interpreted(80)
    check_forward(ragged("float16", 9, 40, 24), chunk_tokens=3)
    assert gpu.log.count("combine") == 3


@pytest.mark.parametrize("format", EIGHT_BIT)
@pytest.mark.parametrize(
    ("dtype", "tokens", "tile_rows"), [("float16", 1, 16), ("float16", 20, 128), ("float32", 20, 32)]
)
def test_eight_bit_products(interpreted, dtype, tokens, tile_rows, format):
    gpu = interpreted(89)
    case = ragged(dtype, tokens, 192, 64, (format, format))
    case.x[1:2] = 0
    case.smooth_scale = np.random.default_rng(0).uniform(0.5, 2, (4, 64)).astype(np.float32)
    check_forward(case, tile_rows=tile_rows)
    assert gpu.log == ["quantize_rows", "up", "quantize_rows", "product", "combine"]


@pytest.mark.parametrize("format", EIGHT_BIT)
def test_rows_are_quantised_as_the_reference_does(interpreted, format):
    gpu, case, found = interpreted(89), ragged("float32", 5, 128, 64, (format, "plain")), []

    def read_levels(kernel, variant, grid, arguments):
        if kernel.name == "quantize_rows":
            interpret(kernel, variant, grid, arguments)
            found.append(array_at(arguments["out"], 5 * 128, np.uint8).copy())

    gpu.run = read_levels
    pmo.fused_moe(**case.tensors())
    assert_same_bits(found[0], scaled.quantize_rows(case.x, format)[0].view(np.uint8).ravel())


def test_fp8_is_refused_before_sm_89(interpreted):
    interpreted(86)
    with pytest.raises(ValueError, match="fp8 needs a GPU of sm_89 or newer, but this one is sm_86"):
        check_forward(ragged("float16", 1, 64, 64, ("fp8", "fp8")))


@pytest.mark.parametrize(
    ("formats", "path"), [(("plain", "plain"), 0), (("wint4", "wint4"), DECODE), (("plain", "wint4"), DECODE)]
)
def test_float16_results_are_weighted_before_they_are_rounded(interpreted, formats, path):
    interpreted(90)
    case = ragged("float16", 3, 64, 64, (formats[0], "plain"), biases=False)
    w2 = case.w2.astype(np.float32) * 1e5
    case.w2 = w2.astype(np.float16) if formats[1] == "plain" else pmo.quantize(w2, formats[1])
    assert np.abs(case.expected()).max() > 65504
    case.topk_weights /= 20
    check_forward(case, path=path)


@pytest.mark.parametrize("format", [*DECODED, *EIGHT_BIT])
@pytest.mark.parametrize(("dtype", "depth", "width"), [("float32", 192, 37), ("float16", 128, 264)])
def test_expansion_is_exact(interpreted, format, dtype, depth, width):
    gpu, case, found = interpreted(89), ragged(dtype, 9, width, depth, ("plain", format), gated=False), {}
    case.topk_ids[-1] = 2

    def read_matrices(kernel, variant, grid, arguments):
        if kernel.name == "expand" and arguments["first_expert"] == 2:
            interpret(kernel, variant, grid, arguments)
            found["w2"] = array_at(arguments["out"], 2 * depth * width, dtype).copy()

    gpu.run = read_matrices
    case.solve(["topk_weights"])
    assert_same_bits(found["w2"], to_numpy(case.w2.dequantize())[2:].astype(dtype).ravel())


def test_routing_gradient_sums_the_terms_of_each_pair():
    """Only a Gluon kernel leads to it, so it is launched alone."""
    rng, kernel = np.random.default_rng(0), routing_grad_kernel.KERNEL
    dots, rows = rng.standard_normal((130, 11), np.float32), rng.permutation(130).astype(np.int32) - 3
    dots[-3:], sums = np.nan, np.full(130, np.nan, np.float32)
    pointers = dict(dots=dots.ctypes.data, rows=rows.ctypes.data, topk_weights_grad=sums.ctypes.data)
    interpret(kernel, kernel.variants_for(90)[0], (2,), pointers | dict(pairs=130, terms=11))
    np.testing.assert_allclose(sums, np.where(rows >= 0, dots[rows].sum(1), 0), atol=1e-5)


@pytest.mark.parametrize(("lacking", "graphs"), [((), 1), (("cuGraphAddDependencies_v2",), 0)])
def test_a_driver_older_than_the_build_launches_one_by_one(library, tmp_path, lacking, graphs):
    with Driver(library, tmp_path / "host.so", lacking).in_place_of_the_cpu(80) as gpu:
        check_forward(ragged("float32", 2, 16, 16))
    assert gpu.graph_launches == graphs


@pytest.mark.parametrize("script", ["(11w11)", "(11(11)11)1", "(1(w1)1)", "(112211)", f"({31 * '1'}w)", "1(1)w"])
def test_nothing_overtakes_a_held_launch(interpreted, script):
    """A digit is a launch on that stream, brackets hold launches back, and `w` is other work."""
    gpu, text = interpreted(80), ctypes.create_string_buffer(script.encode())
    gpu.library.follow(text, ctypes.CFUNCTYPE(None)(lambda: gpu.log.append("w")))
    start = ctypes.addressof(text)
    assert gpu.log == [
        step if step == "w" else (start + place, int(step)) for place, step in enumerate(script) if step not in "()"
    ]


@pytest.mark.parametrize(
    ("script", "edges"),
    [
        ("([11]11j11)", [(0, 1), (1, 4), (2, 3), (3, 4), (4, 5)]),
        ("(1[1]1j1j1)", [(0, 1), (0, 2), (1, 3), (2, 3), (3, 4)]),
        ("([1]11)", [(0, 1), (1, 2)]),
        ("([1]11j)", [(0, 1), (1, 2)]),
        ("([1]w1j1)", [(0, 1)]),
        ("(1[w1]1j1)", [(0, 2), (1, 2)]),
    ],
)
def test_a_branch_runs_beside_the_launches_before_its_join(library, tmp_path, script, edges):
    """Square brackets hold the branch, and `j` joins it. One that is cut off from its join runs in turn."""
    with Driver(library, tmp_path / "host.so").in_place_of_the_cpu(80) as gpu:
        gpu.library.follow(script.encode(), ctypes.CFUNCTYPE(None)(lambda: None))
    assert sorted(gpu.edges) == edges
