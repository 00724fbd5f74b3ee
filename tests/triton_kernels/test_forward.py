"""The Triton kernels' logic. The interpreter's bfloat16 products are wrong, so float16 stands for both 16-bit types."""

import numpy as np
import pytest

from paddle_moe_ops import QuantizedWeight, reference
from paddle_moe_ops.ops.fused_moe import ACTIVATIONS
from tests.tensors import assert_same_bits, relative_error
from tests.triton_kernels.layer import Layer, expand
from tests.triton_kernels.problems import QUANTIZED, TOLERANCE, problem, random_weight, values_of


def check(inputs, **plan):
    layer = Layer(**inputs, **plan)
    y = layer.forward()
    x, w1, ids = inputs["x"], values_of(inputs["w1"]), inputs["ids"]
    options = {name: inputs[name] for name in ("activation", "b1", "b2")}
    expected = reference.fused_moe(x, w1, values_of(inputs["w2"]), inputs["topk_weights"], ids, **options)
    assert relative_error(y, expected) < TOLERANCE[x.dtype.name]

    token, slot = np.nonzero((ids >= 0) & (ids < len(w1)))
    preactivation = np.einsum("ph,phn->pn", x[token].astype(np.float64), w1[ids[token, slot]])
    preactivation += 0 if inputs["b1"] is None else inputs["b1"][ids[token, slot]]
    pair, rows = token * ids.shape[1] + slot, layer.sorted["rows"]
    assert (
        relative_error(layer.preactivation[pair if rows is None else rows[pair]], preactivation)
        < TOLERANCE[x.dtype.name]
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(activation):
    check(problem("float32", 5, 40, 24, activation=activation, biases=True))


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
def test_plain_tiles(dtype, tokens, hidden, intermediate, tile_rows, gated):
    check(problem(dtype, tokens, hidden, intermediate, gated=gated), tile_rows=tile_rows)


@pytest.mark.parametrize(
    ("format", "tokens", "tile_rows", "splits"), [*((format, 1, 8, 2) for format in QUANTIZED), ("wint2", 6, 16, 1)]
)
def test_decoding_in_registers(format, tokens, tile_rows, splits):
    inputs = problem("float16", tokens, 320, 64, formats=(format, format), biases=tokens == 1)
    check(inputs, tile_rows=tile_rows, decode=True, splits=splits)


@pytest.mark.parametrize(
    ("hidden", "intermediate", "warps", "many_rows"),
    [(2112, 64, 8, False), (64, 2112, 4, False), (64, 2112, 4, True), (64, 576, 4, True)],
)
def test_rows_staged_whole(hidden, intermediate, warps, many_rows):
    """They are longer than a block. With many rows, one program takes several, and holds up to four blocks of each."""
    inputs = problem("float16", 2, hidden, intermediate, formats=("wint4", "wint4"), gated=False, biases=True)
    check(inputs, tile_rows=8, decode=True, staging_warps=warps, many_rows=many_rows)


def test_a_narrow_second_product():
    check(problem("float16", 1, 136, 136), narrow=True)


@pytest.mark.parametrize("decode", [True, False])
@pytest.mark.parametrize(
    ("formats", "hidden", "intermediate"), [(("wint2.5", None), 64, 40), ((None, "wint2"), 40, 64)]
)
def test_mixed_formats(formats, hidden, intermediate, decode):
    check(problem("float16", 14, hidden, intermediate, formats=formats), tile_rows=8 if decode else 16, decode=decode)


@pytest.mark.parametrize(("dtype", "tokens", "tile_rows"), [("float16", 1, 16), ("float32", 20, 32)])
def test_eight_bit_products(dtype, tokens, tile_rows):
    inputs = problem(dtype, tokens, 192, 64, formats=("w8a8", "w8a8"), biases=True)
    inputs["x"][1:2] = 0
    smooth_scale = np.random.default_rng(0).uniform(0.5, 2, (4, 64)).astype(np.float32)
    y = Layer(**inputs, tile_rows=tile_rows, smooth_scale=smooth_scale).forward()
    expected = reference.fused_moe(
        inputs["x"], values_of(inputs["w1"]), values_of(inputs["w2"]), inputs["topk_weights"], inputs["ids"],
        b1=inputs["b1"], b2=inputs["b2"], formats=("w8a8", "w8a8"), smooth_scale=smooth_scale,
    )  # fmt: skip
    assert relative_error(y, expected) < TOLERANCE[dtype]


@pytest.mark.parametrize("format", [*QUANTIZED, "w8a8"])
@pytest.mark.parametrize(("dtype", "width"), [("float32", 37), ("float16", 264)])
def test_expansion_is_exact(format, dtype, width):
    w: QuantizedWeight = random_weight(np.random.default_rng(0), format, (3, 128 + width % 2 * 64, width), dtype)
    expanded = expand(w, dtype, np.arange(4, dtype=np.int32), 1, 2)
    assert_same_bits(expanded, values_of(w)[1:].astype(dtype))
