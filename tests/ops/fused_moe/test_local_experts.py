"""fused_moe's expert_mask and num_tokens."""

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from tests.support.differentiate import MODES, in_mode
from tests.support.moe_cases import FORMATS, TOLERANCE, Case, assert_close
from tests.support.tensors import assert_same_bits, relative_error, to_numpy, to_tensor


def count(tokens):
    return np.array([tokens], np.int32)


def test_the_reference_on_an_example():
    ids = np.array([[3, 0], [1, 4], [-1, 5], [1, 3]])
    local = reference.local_ids(ids, 2, np.array([0, 1, 0, 7, 1]), 3)
    assert local.tolist() == [[1, -1], [0, -1], [-1, -1], [-1, -1]]


@pytest.mark.parametrize(("mask_type", "id_type"), [(bool, np.int32), (np.int32, np.int64), (np.int64, np.int32)])
@pytest.mark.parametrize(("all_experts", "marked"), [(5, 5), (7, 0), (7, 3), (33, 9), (130, 5), (1024, 5)])
def test_marked_experts_are_renumbered(device, all_experts, marked, mask_type, id_type):
    case, rng = Case.random(700, 40, 24, 5, 3, "float32", biases=True), np.random.default_rng(0)
    mask = np.zeros(all_experts, mask_type)
    chosen = np.r_[all_experts - 1, rng.permutation(all_experts - 1)][:marked]
    mask[chosen] = {bool: 1, np.int32: -256, np.int64: 2**32}[mask_type]
    far = np.iinfo(id_type).max if id_type == np.int32 else 2**32 + all_experts - 1
    ids = np.r_[chosen, chosen, rng.integers(0, all_experts, 5), -1, all_experts, far]
    case.topk_ids = rng.choice(ids, (700, 3)).astype(id_type)
    assert case.but(expert_mask=mask).check_gradients()["y"].any() == (marked > 0)


@pytest.mark.parametrize(
    ("dtype", "kind"), [("float32", "plain"), *[("bfloat16", name) for name in ("plain", *FORMATS)]]
)
@pytest.mark.parametrize(("tokens", "live"), [(1, 0), (1, 1), (9, -3), (24, 13), (9, 2**31 - 1), (600, 131)])
def test_rows_past_the_count_may_hold_anything(device, tokens, live, dtype, kind):
    case = Case.random(tokens, 128, 64, 4, 2, dtype, kind=kind, biases=True).safe_from_cancelling()
    filters = {"num_tokens": count(live), "expert_mask": np.array([1, 0, 1, 1, 1], np.int32)}
    clean, dead = case.but(**filters).check_gradients(), slice(max(live, 0), None)
    case.x[dead] = case.topk_weights[dead] = case.y_grad[dead] = np.nan
    case.topk_ids[dead] = [2**31 - 1, 2]
    for name, soiled in case.but(**filters).solve().items():
        assert_same_bits(soiled, clean[name])
    for name in ("y", "x", "topk_weights"):
        assert not clean[name][dead].any()


def test_a_count_alone_runs_over_the_leading_axes(device):
    case = Case.random(12, 40, 24, 4, 2, "float32", biases=True)
    case = case.with_leading_axes(3, 4)
    assert case.but(num_tokens=count(6)).check_gradients()["y"].any(-1).sum(-1).tolist() == [4, 2, 0]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("tokens", [1, 300])
def test_eight_masked_shards_sum_to_the_whole_layer(device, tokens, dtype):
    whole = Case.random(tokens, 128, 64, 27, 4, dtype, biases=True)
    expected = {"y": whole.expected()} | whole.expected_gradients()
    totals = {name: np.zeros_like(value) for name, value in expected.items()}
    for shard in range(8):
        mask = np.arange(27) % 8 == shard
        held = {name: whole.inputs[name][mask] for name in ("w1", "w2", "b1", "b2")}
        results = whole.but(**held, expert_mask=mask).solve()
        for name, result in results.items():
            totals[name][mask if name in held else ...] += result.astype(np.float64)
    for name, total in totals.items():
        assert relative_error(total, expected[name]) <= TOLERANCE[dtype], name


class FilteredExperts(paddle.nn.Layer):
    def __init__(self, case):
        super().__init__()
        for name, tensor in case.tensors().items():
            if name != "x":
                self.register_buffer(name, tensor)

    def forward(self, x, expert_mask, num_tokens):
        experts = (self.w1, self.w2, self.topk_weights, self.topk_ids)
        return pmo.fused_moe(x, *experts, b1=self.b1, b2=self.b2, expert_mask=expert_mask, num_tokens=num_tokens)


@pytest.mark.parametrize("mode", MODES)
def test_in_static_graphs(mode):
    case, mask = Case.random(10, 16, 8, 3, 2, "float32", biases=True), np.array([0, 1, 1, 1], np.int32)
    expected = case.but(expert_mask=mask, num_tokens=count(6)).check_gradients()
    layer = FilteredExperts(case)
    tensors = [to_tensor(case.x, stop_gradient=False), to_tensor(mask), to_tensor(count(6))]
    y = in_mode(mode, layer, tensors)(*tensors)
    y.backward(to_tensor(case.y_grad))
    assert_same_bits(to_numpy(y), expected["y"])
    assert_same_bits(to_numpy(tensors[0].grad), expected["x"])


@pytest.mark.parametrize("rows", [1, 64, 2000])
@pytest.mark.parametrize("kind", ["plain", "wint2"])
def test_one_captured_graph_serves_every_count(gpu, kind, rows):
    from paddle.device.cuda.graphs import CUDAGraph

    case = Case.random(rows, 256, 128, experts=6, kind=kind)
    arguments = case.arguments(gpu) | {"num_tokens": to_tensor(count(rows))}
    pmo.fused_moe(**arguments)
    graph = CUDAGraph()
    graph.capture_begin()
    y = pmo.fused_moe(**arguments)
    graph.capture_end()
    expected = case.expected()
    try:
        for live in (rows, 1, 0, rows // 3, rows):
            arguments["num_tokens"].copy_(to_tensor(count(live)), True)
            graph.replay()
            paddle.device.synchronize()
            assert_close(to_numpy(y)[:live], expected[:live], TOLERANCE["bfloat16"])
            assert not to_numpy(y)[live:].any()
    finally:
        graph.reset()


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("expert_mask", [1] * 5, TypeError, "expert_mask is a list but must be a paddle.Tensor"),
        ("expert_mask", np.ones(5, np.float32), ValueError, "expert_mask is float32 but must be bool, int32 or int64"),
        ("expert_mask", np.ones(4, bool), ValueError, r"expert_mask has shape \[4\] .* 5 to 1024 experts"),
        ("expert_mask", np.ones(1025, bool), ValueError, r"expert_mask has shape \[1025\]"),
        ("expert_mask", np.ones((5, 5), bool), ValueError, r"expert_mask has shape \[5, 5\]"),
        ("expert_mask", np.ones(0, bool), ValueError, r"expert_mask has shape \[0\] but must not be empty"),
        ("num_tokens", 3, TypeError, "num_tokens is a int but must be a paddle.Tensor"),
        ("num_tokens", np.ones(1, np.int64), ValueError, "num_tokens is int64 but must be int32"),
        ("num_tokens", np.ones(2, np.int32), ValueError, r"num_tokens has shape \[2\] but must have shape \[1\]"),
    ],
)
def test_bad_arguments(device, name, value, error, message):
    value = to_tensor(value) if isinstance(value, np.ndarray) else value
    with pytest.raises(error, match=message):
        pmo.fused_moe(**Case.random().arguments(device), **{name: value})


@pytest.mark.parametrize(("name", "value"), [("expert_mask", np.ones(5, bool)), ("num_tokens", count(1))])
def test_a_filter_left_on_the_host(gpu, name, value):
    with pytest.raises(ValueError, match=f"{name} is on .* like x"):
        pmo.fused_moe(**Case.random().arguments(gpu), **{name: to_tensor(value, "cpu")})
