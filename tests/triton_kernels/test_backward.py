"""The launches of kernels/fused_moe/gpu/backward.cc, in the interpreter."""

import numpy as np
import pytest

from kernels.fused_moe.triton import (
    activate_grad_kernel,
    bias_grad_kernel,
    spread_kernel,
    weight_grad_kernel,
)
from kernels.fused_moe.triton.hopper import routing_grad_kernel
from paddle_moe_ops import reference
from paddle_moe_ops.ops.fused_moe import ACTIVATIONS
from tests.tensors import relative_error
from tests.triton_kernels.interpreter import cdiv, launch, poisoned
from tests.triton_kernels.layer import Layer
from tests.triton_kernels.problems import TOLERANCE, problem, values_of


def spread(layer, source):
    out = poisoned((layer.pairs, layer.hidden), source.dtype)
    launch(
        spread_kernel.KERNEL, layer.keys, lambda v: (len(source) * cdiv(layer.hidden, v["BLOCK_N"]),), source=source,
        rows=layer.sorted["rows"], out=out, top_k=layer.top_k, width=layer.hidden,
    )  # fmt: skip
    return out


def weight_grad(layer, left, right):
    height, width = left.shape[1], right.shape[1]
    out = poisoned((layer.experts, height, width), left.dtype)
    launch(
        weight_grad_kernel.KERNEL, layer.keys,
        lambda v: (layer.experts * cdiv(height, v["BLOCK_M"]) * cdiv(width, v["BLOCK_N"]),),
        counter=None, left=left, right=right, out=out, row_starts=layer.sorted["row_starts"],
        height=height, width=width,
    )  # fmt: skip
    return out


def bias_grad(layer, source, topk_weights):
    width = source.shape[1]
    out = poisoned((layer.experts, width), source.dtype)
    launch(
        bias_grad_kernel.KERNEL, layer.keys, lambda v: (cdiv(width, v["BLOCK_N"]), layer.experts), source=source,
        topk_weights=topk_weights, out=out, order=layer.sorted["order"], row_starts=layer.sorted["row_starts"],
        width=width,
    )  # fmt: skip
    return out


def gradients(layer, y_grad):
    layer.forward()
    wide = spread(layer, y_grad)
    narrow = layer.product(wide, layer.w2, transposed=True)
    first, weights = poisoned(layer.preactivation.shape, y_grad.dtype), poisoned(layer.ids.shape, "float32")
    launch(
        activate_grad_kernel.KERNEL, layer.keys, lambda _: (layer.pairs,), preactivation=layer.preactivation,
        hidden_grad=narrow, exact_hidden_grad=None, smooth_scale=None, y_grad=y_grad, bias=layer.b2,
        topk_weights=layer.topk_weights, preactivation_grad=first,
        weighted_hidden=narrow, topk_weights_grad=weights, rows=layer.sorted["rows"], top_k=layer.top_k,
        width=layer.intermediate, y_width=layer.hidden, gated=int(layer.gated),
        activation=ACTIVATIONS.index(layer.activation), **layer.routing,
    )  # fmt: skip
    return {
        "x": layer.combine(layer.product(first, layer.w1, transposed=True)[:, None], layer.sorted["rows"]),
        "w1": weight_grad(layer, spread(layer, layer.x), first),
        "w2": weight_grad(layer, narrow, wide),
        "topk_weights": weights,
        "b1": bias_grad(layer, first, None),
        "b2": bias_grad(layer, wide, layer.topk_weights),
    }


def check(inputs, tile_rows=16):
    x = inputs["x"]
    y_grad = np.random.default_rng(1).standard_normal(x.shape).astype(x.dtype)
    found = gradients(Layer(**inputs, tile_rows=tile_rows), y_grad)
    expected = reference.fused_moe_grad(
        x, values_of(inputs["w1"]), values_of(inputs["w2"]), inputs["topk_weights"], inputs["ids"], y_grad,
        **{name: inputs[name] for name in ("activation", "b1", "b2")},
    )  # fmt: skip
    for name in expected:
        assert relative_error(found[name], expected[name]) < TOLERANCE[x.dtype.name], name


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(activation):
    check(problem("float32", 5, 40, 24, activation=activation, biases=True))


@pytest.mark.parametrize(
    ("dtype", "tokens", "hidden", "intermediate", "tile_rows", "gated"),
    [("float16", 70, 136, 72, 64, True), ("float16", 5, 16, 520, 16, False), ("float32", 40, 35, 67, 32, True)],
)
def test_tiles(dtype, tokens, hidden, intermediate, tile_rows, gated):
    check(problem(dtype, tokens, hidden, intermediate, gated=gated, biases=True), tile_rows)


def test_through_quantised_weights():
    check(problem("float16", 6, 64, 64, formats=("wint2", "wint2.75")))


def test_routing_gradient_sums_the_terms_of_each_pair():
    rng = np.random.default_rng(0)
    dots, rows = rng.standard_normal((130, 11), np.float32), rng.permutation(130).astype(np.int32) - 3
    dots[-3:], sums = np.nan, poisoned(130, "float32")
    launch(
        routing_grad_kernel.KERNEL,
        {},
        lambda _: (2,),
        dots=dots,
        rows=rows,
        topk_weights_grad=sums,
        pairs=130,
        terms=11,
    )
    np.testing.assert_allclose(sums, np.where(rows >= 0, dots[rows].sum(1), 0), atol=1e-5)
