"""Adapters, the router and the shared expert, with the GPU's host code and Triton kernels in the interpreter."""

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from tests.kernels.triton_kernels.cases import check_forward, check_gradients, ragged
from tests.support.hooks import DECODE, EXPAND, forced_plan, last_plan
from tests.support.layer_cases import EVERYTHING, Parent, assert_all_close, check, gradients, tokens
from tests.support.moe_cases import TOLERANCE
from tests.support.tensors import relative_error, to_numpy, to_tensor

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("dtype", "count", "hidden", "intermediate", "ranks", "tile_rows", "gated"),
    [
        ("float16", 1, 136, 72, (8, 8), 16, True),
        ("float16", 40, 72, 40, (19, 3), 64, True),
        ("float32", 5, 35, 19, (1, 17), 32, False),
    ],
)
def test_adapters_over_plain_weights(interpreted, dtype, count, hidden, intermediate, ranks, tile_rows, gated):
    gpu, case = interpreted(86), ragged(dtype, count, hidden, intermediate, gated=gated).with_lora(*ranks)
    check_forward(case, tile_rows=tile_rows)
    assert gpu.log == ["up", "shrink", "adapt", "product", "shrink", "add_low_rank", "combine"]
    check_gradients(case.safe_from_cancelling(), tile_rows=tile_rows)


@pytest.mark.parametrize(
    ("formats", "count", "plan"),
    [
        (("wint4", "wint4"), 1, {"path": DECODE, "splits": (2, 1)}),
        (("trellis2-bytes", "wint2-bytes"), 4, {"path": DECODE}),
        (("wint4", "plain"), 4, {"path": EXPAND}),
        (("w8a8", "fp8"), 4, {}),
        (("plain", "plain"), 5, {"chunk_tokens": 2}),
    ],
)
def test_adapters_on_each_path(interpreted, formats, count, plan):
    interpreted(89)
    case = ragged("float16", count, 320, 64, formats).with_lora(8, 4)
    if formats[1] == "fp8":
        case.smooth_scale = np.random.default_rng(0).uniform(0.5, 2, (4, 64)).astype(np.float32)
    check_forward(case, **plan)
    case.safe_from_cancelling().check_gradients()


@pytest.mark.parametrize("formats", [("wint4", "plain"), ("plain", "wint4")])
def test_adapters_are_not_folded_into_a_small_plain_tile(interpreted, formats):
    """Its kernel would leave them out. Only the plan is checked: this GPU lacks Hopper's large decoding tile."""
    gpu = interpreted(90)
    gpu.run = lambda *_: None
    with forced_plan(DECODE, 64), pytest.raises(RuntimeError, match="no decode_product"):
        ragged("bfloat16", 40, 64, 64, formats).with_lora(8).run()
    assert (last_plan()["tile_rows"], last_plan()["fold_adapters"]) == (64, 0)


@pytest.mark.parametrize(
    ("dtype", "count", "options", "shared_format"),
    [
        ("float32", 35, EVERYTHING, False),
        ("float16", 1, {"format": "wint2", "shared_intermediate_size": 64, "router_dtype": "float32"}, "wint4"),
        ("float16", 4, {"rank": 4, **EVERYTHING}, False),
    ],
)
def test_a_whole_block(interpreted, dtype, count, options, shared_format):
    parent, x = Parent(dtype=dtype, shared=shared_format, **options), tokens(count, dtype=dtype)
    exact = Parent(dtype=dtype, shared=shared_format, **options).to(dtype="float32")
    expected = gradients(exact, x.astype(np.float32))
    gpu = interpreted(80)
    with paddle.no_grad():
        check(parent, x)
    assert "shrink" in gpu.log
    assert_all_close(gradients(parent, x), expected, TOLERANCE[dtype] * (1 if count > 1 else 3))


@pytest.mark.parametrize(("dtype", "multiprocessors"), [("float16", 1), ("float16", 132), ("float32", 1)])
def test_a_wide_router(interpreted, dtype, multiprocessors):
    layer, x = pmo.nn.MoE(512, 8, 72, 1, dtype=dtype, renormalize=False), np.tile(tokens(70, dtype=dtype), 8)
    gpu = interpreted(80, multiprocessors)
    run = gpu.run
    gpu.run = lambda kernel, *rest: kernel.name in ("shrink", "sum_parts") and run(kernel, *rest)
    with paddle.no_grad():
        _, routing = layer(to_tensor(x), return_routing=True)
    assert relative_error(to_numpy(routing.logits), x.astype(float) @ to_numpy(layer.router.weight)) <= 1e-6
