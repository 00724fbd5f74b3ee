"""Every tile, split and path on the GPU, forced on inputs too small to choose it."""

from contextlib import ExitStack

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from paddle_moe_ops.formats import FORMATS
from tests.support.hooks import BLOCKS, DECODE, EXPAND, confirmed_plan, forced_plan, last_plan
from tests.support.moe_cases import (
    ACTIVATIONS,
    EIGHT_BIT,
    QUANTIZED,
    RANDOM_BITS,
    TOLERANCE,
    UNGATED,
    WEIGHT_ONLY,
    Case,
    assert_close,
    rounding_slack,
)
from tests.support.tensors import assert_same_bits, relative_error, rounded, to_numpy, to_tensor
from tests.support.weights import TRELLISES, random_packed, random_quantized

HALVES = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])


@pytest.fixture
def force(gpu):
    with ExitStack() as stack:
        yield lambda *choices, **named: stack.enter_context(confirmed_plan(*choices, **named))


def ragged_case(tokens, hidden, intermediate, **options):
    """Expert 2 is idle, and some pairs have no expert."""
    case = Case.random(tokens, hidden, intermediate, experts=5, top_k=3, biases=True, **options)
    case.topk_ids[case.topk_ids == 2] = -1
    return case


@HALVES
@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("tile_rows", [16, 32, 64, 128])
def test_plain_tiles(force, tile_rows, gated, dtype):
    force(tile_rows=tile_rows)
    for tokens in (1, 300):
        ragged_case(tokens, 328, 200, gated=gated, dtype=dtype).check("gpu")


@HALVES
@pytest.mark.parametrize("tile_rows", [16, 32, 64, 128])
def test_gradient_tiles(force, tile_rows, dtype):
    force(tile_rows=tile_rows)
    case = Case.random(300, 328, 200, 5, 3, dtype, biases=True)
    case.topk_ids[case.topk_ids == 2] = 5
    case.check_gradients()


@pytest.mark.parametrize(("gated", "bias"), [(True, False), (False, False), (True, True)])
@pytest.mark.parametrize(("hidden", "width"), [(64, 64), (136, 328), (1160, 40)])
def test_a_tile_is_stored_during_the_next(force, hidden, width, gated, bias):
    """More tiles than multiprocessors, half of them half empty, with fewer steps than parts to store and with more."""
    force(tile_rows=128)
    case = Case.random(4800, hidden, width, 300, 4, "float16", gated=gated, biases=bias)
    case.check_gradients()


@pytest.mark.parametrize("kind", ["plain", "w8a8", "fp8"])
def test_many_tiles_without_a_gradient(force, kind):
    force(tile_rows=128)
    Case.random(4800, 192, 320, experts=150, top_k=2, kind=kind, biases=True).check("gpu")


@pytest.mark.parametrize("bias", [True, False])
def test_rows_shared_evenly_between_tiles(force, bias):
    force(tile_rows=128)
    counts = [1, 64, 65, 127, 128, 129, 130, 255, 256, 257, 385, 0, 2561]
    case = Case.random(sum(counts), 136, 72, len(counts), 1, "float16", biases=bias)
    case.topk_ids[:, 0] = np.random.default_rng(0).permutation(np.repeat(range(len(counts)), counts))
    case.check_gradients()


@HALVES
@pytest.mark.parametrize("activation", [*ACTIVATIONS, pmo.Activation("swiglu_clamped", limit=2.5, alpha=1)], ids=str)
@pytest.mark.parametrize(("width", "gated"), [(72, True), (392, True), (328, False)])
def test_activation_gradient_inside_its_product(force, width, gated, activation, dtype):
    force(tile_rows=128)
    gated = gated or activation not in UNGATED
    case = Case.random(300, 136, width, 5, 3, dtype, activation=activation, gated=gated).safe_from_jumps()
    case.topk_ids[case.topk_ids == 2] = 5
    case.check_gradients()
    assert last_plan(backward=True)["fuse_gradient"] == last_plan()["hopper"]


@HALVES
@pytest.mark.parametrize("tokens", [2, 150])
@pytest.mark.parametrize("length", [2112, 4160, 8256])
@pytest.mark.parametrize("kind", ["wint2", "trellis2"])
def test_staged_rows_longer_than_a_block(gpu, kind, length, tokens, dtype):
    """Few rows get a program of their own length, and many share smaller ones."""
    for sizes in (length, 64), (64, length):
        ragged_case(tokens, *sizes, kind=kind, dtype=dtype).check("gpu")


@HALVES
@pytest.mark.parametrize("length", [448, 512, 576, 1536, 2048, 2112, 3136])
@pytest.mark.parametrize("kind", ["wint2", "trellis2"])
def test_many_rows_are_activated_in_small_blocks(force, kind, length, dtype):
    force(DECODE)
    ragged_case(1201, 64, length, kind=kind, dtype=dtype).check("gpu")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("kind", ["wint2", "w8a8", "fp8"])
def test_many_rows_are_activated_and_quantised_by_small_programs(force, kind, dtype):
    force(DECODE if kind == "wint2" and dtype != "float32" else 0)
    ragged_case(1501, 64, 128, kind=kind, dtype=dtype).check("gpu")


@pytest.mark.parametrize("kind", ["plain", "wint2-float", "w8a8", "fp8"])
def test_wide_experts(force, kind):
    """Few tokens get the wide tiles, and many are spread before the first product."""
    ragged_case(9, 192, 2112, kind=kind).check("gpu")
    force(EXPAND, 128)
    ragged_case(300, 192, 2048, kind=kind).check("gpu")
    assert last_plan()["spread"] == (last_plan()["hopper"] and kind != "fp8")


@pytest.mark.parametrize("kind", QUANTIZED)
@pytest.mark.parametrize(("tile_rows", "splits"), [(8, (3, 2)), (32, (1, 1)), (32, (2, 1)), (8, (1, 2)), (128, (0, 0))])
def test_decoding_tiles(force, tile_rows, splits, kind):
    if kind in EIGHT_BIT:  # which are never decoded, and have two tiles
        force(tile_rows=16 if tile_rows == 8 else 128)
    else:
        force(DECODE, tile_rows, splits)
    for tokens in (1, 150, 300):
        ragged_case(tokens, 704, 320, kind=kind).check("gpu")


@pytest.mark.parametrize("kind", [kind for kind in QUANTIZED if kind.split("-")[0] in WEIGHT_ONLY])
def test_decoding_in_the_backward_pass(force, kind):
    force(DECODE)
    for tokens, hidden, intermediate in (300, 704, 320), (9, 64, 64):
        ragged_case(tokens, hidden, intermediate, kind=kind).safe_from_cancelling().check_gradients()
        assert last_plan(backward=True)["decode"] == last_plan()["hopper"]


@pytest.mark.parametrize(
    ("kind", "hidden", "width", "ranks", "options"),
    [
        ("plain", 328, 200, (8, 16), {}),
        ("plain", 64, 2048, (128, 72), {}),
        ("plain", 136, 328, (16, 8), {"gated": False, "biases": True}),
        ("wint4", 704, 320, (16, 16), {}),
        ("wint4", 704, 320, (16, 8), {"path": DECODE, "biases": True}),
        ("trellis2", 128, 2112, (40, 128), {"path": DECODE, "w2_kind": "wint2"}),
        ("wint4", 128, 64, (16, 16), {"path": DECODE, "w2_kind": "plain"}),
        ("plain", 128, 64, (16, 16), {"path": DECODE, "w2_kind": "wint8"}),
    ],
)
def test_adapters_folded_into_large_products(force, poisoned, kind, hidden, width, ranks, options):
    options = dict(options)
    force(options.pop("path", EXPAND), 128)
    case = Case.random(300, hidden, width, 5, 3, kind=kind, **options).with_lora(*ranks)
    case.topk_ids[case.topk_ids == 2] = 5
    poisoned(lambda: [case.check("gpu"), *case.check_gradients().values()])
    assert last_plan()["fold_adapters"] == last_plan(backward=True)["fold_adapters"] == last_plan()["hopper"]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("ranks", [(16, 24), (3, 8), (8, 5)])
@pytest.mark.parametrize("tile_rows", [16, 32, 64, 128])
def test_adapter_tiles(gpu, tile_rows, ranks, dtype):
    with forced_plan(tile_rows=tile_rows):
        ragged_case(301, 328, 200, dtype=dtype).with_lora(*ranks).check_gradients()


@HALVES
@pytest.mark.parametrize("block", [128, 64])
@pytest.mark.parametrize(("tokens", "hidden", "width"), [(1, 128, 64), (300, 704, 320), (4000, 1280, 256)])
def test_fp8_blocks_meet_rows_quantised_as_for_fp8(gpu, poisoned, tokens, hidden, width, block, dtype):
    case, rng = ragged_case(tokens, hidden, width, kind="fp8_block", dtype=dtype), np.random.default_rng(0)
    for name in ("w1", "w2"):
        packed = getattr(case, name).to_packed()
        grid = [5, *(-(-size // block) for size in packed["qweight"].shape[1:])]
        scale = to_numpy(packed["scale"]).mean() * rng.uniform(0.2, 2, grid).astype(np.float32)
        setattr(case, name, pmo.QuantizedWeight.from_packed("fp8_block", qweight=packed["qweight"], scale=scale))
    with forced_plan(BLOCKS):
        (y,) = poisoned(lambda: [case.run("gpu")])
    assert last_plan()["blocks"] == last_plan()["hopper"]
    arguments = case.reference_arguments() | {"out_dtype": y.dtype}
    arguments |= {"formats": ("fp8", "fp8")} if last_plan()["blocks"] else {}
    assert_close(y, reference.fused_moe(**arguments), TOLERANCE[dtype], rounding_slack(arguments))


@pytest.mark.parametrize("kind", QUANTIZED)
@pytest.mark.parametrize("tile_rows", [16, 128])
def test_expansion(force, tile_rows, kind):
    force(EXPAND, tile_rows)
    ragged_case(150, 704, 320, kind=kind).check("gpu")


@HALVES
@pytest.mark.parametrize("path", [DECODE, EXPAND])
@pytest.mark.parametrize("other", ["plain", "wint2", "trellis4"])
def test_trellis_weights_beside_others(force, other, path, dtype):
    """Only the rows that meet rotated weights are rotated."""
    force(path)
    for first, second in ("trellis2.5", other), (other, "trellis2.5"):
        for tokens in (1, 150):
            ragged_case(tokens, 704, 320, kind=first, w2_kind=second, dtype=dtype).check("gpu")


@pytest.mark.parametrize(("kind", "path"), [("plain", 0), ("wint2", DECODE), ("wint2", EXPAND)])
@pytest.mark.parametrize("chunk_tokens", [1, 11])
def test_chunks(force, chunk_tokens, kind, path):
    force(path, chunk_tokens=chunk_tokens)
    ragged_case(45, 128, 64, kind=kind).check("gpu")


def read_back(w2):
    """One expert's square matrix in float16, row by row, through one-hot tokens."""
    rows = w2.shape[1]
    identity, ones = np.eye(rows, dtype=np.float16), np.ones((rows, 1), np.float32)
    routing = to_tensor(ones), to_tensor(np.zeros((rows, 1), np.int32))
    return to_numpy(
        pmo.fused_moe(to_tensor(identity), to_tensor(identity[None]), w2.to("gpu"), *routing, activation="relu")
    )


@pytest.mark.parametrize(("path", "tile_rows"), [(DECODE, 8), (DECODE, 32), (DECODE, 128), (EXPAND, 128)])
@pytest.mark.parametrize("format", TRELLISES)
def test_trellis_weights_are_exact_for_every_window_and_gain(force, format, path, tile_rows):
    """The inline assembly and the rotation. A one-hot token rotates to eighths, so nothing rounds before the result."""
    force(path, tile_rows)
    packed = random_packed(format, (1, 1024, 1024)) | {"scale": np.full((1, 1024), 2**-6, np.float32)}
    w2 = pmo.QuantizedWeight.from_packed(format, **packed)
    assert_same_bits(read_back(w2) + 0, to_numpy(w2.dequantize())[0].astype(np.float16) + 0)


@pytest.mark.parametrize("tile_rows", [8, 32, 128])
@pytest.mark.parametrize("kind", [kind for kind in RANDOM_BITS if "permuted" not in kind])
def test_decoding_is_exact_for_every_byte(force, kind, tile_rows):
    """The inline assembly, which the interpreter cannot run."""
    force(DECODE, tile_rows)
    rows, columns = 1024, 1024
    format, packed = kind.split("-")[0], random_quantized((1, rows, columns), kind).to_packed()
    shape, unit = packed["qweight"].shape, np.dtype(FORMATS[format].qweight_type)
    counting = np.arange(shape[1])[:, None] * (1 if unit.itemsize == 1 else 409) + np.arange(columns)
    packed |= {"qweight": counting[None].astype(unit), "super_scale": np.full((1, columns), 2**-4, np.float32)}
    w2 = pmo.QuantizedWeight.from_packed(format, **packed)
    y, expected = read_back(w2), to_numpy(w2.dequantize())[0]
    if format == "wint2.5":  # its 13-bit scale is rounded to float16, and then its product with a level
        np.testing.assert_allclose(y, expected, rtol=2**-10)
    else:
        assert_same_bits(y + 0, expected.astype(np.float16) + 0)


@pytest.mark.parametrize(("path", "tile_rows"), [(DECODE, 8), (DECODE, 128), (EXPAND, 16), (EXPAND, 128)])
@pytest.mark.parametrize("kinds", [("plain", "plain"), ("wint4", "wint4"), ("plain", "wint2"), ("w8a8", "w8a8")])
@pytest.mark.parametrize("tokens", [1, 150])
def test_float16_holds_the_weighted_sum_of_results_that_it_cannot_hold(device, tokens, kinds, path, tile_rows):
    case = Case.random(tokens, 64, 64, 3, 2, dtype="float16", kind=kinds[0], w2_kind="plain", biases=(False, True))
    values = case.w2.astype(np.float32) * 1.2e5
    case.w2 = values.astype(np.float16) if kinds[1] == "plain" else pmo.quantize(values, kinds[1])
    assert np.abs(case.expected()).max() > 65504
    case.topk_weights /= 20
    with forced_plan(path, tile_rows):
        case.check(device)


@pytest.mark.parametrize(
    "dtypes", [("bfloat16",) * 2, ("float16",) * 2, ("float32",) * 2, ("bfloat16", "float32"), ("float16", "float32")]
)
@pytest.mark.parametrize(
    ("tokens", "hidden", "experts"), [(1, 2568, 64), (70, 1032, 24), (700, 520, 72), (9000, 136, 200), (600, 523, 7)]
)
def test_router_tiles(gpu, tokens, hidden, experts, dtypes):
    """With sums that are whole, and cut into parts."""
    rng, (dtype, router_dtype) = np.random.default_rng(0), dtypes
    x, upstream = rounded(rng.standard_normal((tokens, hidden)), dtype), rng.standard_normal((tokens, experts))
    layer = pmo.nn.MoE(hidden, 8, experts, 1, dtype=dtype, router_dtype=router_dtype, router_bias=True)
    leaves = [to_tensor(x, stop_gradient=False), layer.router.weight, layer.router.bias]
    logits = layer(leaves[0], return_routing=True)[1].logits
    x, weight, bias = (to_numpy(leaf).astype(float) for leaf in leaves)
    assert relative_error(to_numpy(logits), x @ weight + bias) <= 2e-6
    found = paddle.grad(logits, leaves, to_tensor(upstream.astype(np.float32)))
    for grad, expected in zip(found, (upstream @ weight.T, x.T @ upstream, upstream.sum(0)), strict=True):
        assert relative_error(to_numpy(grad), expected) <= TOLERANCE[dtype]
