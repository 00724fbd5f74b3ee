import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from tests.support.differentiate import STATIC_MODES, in_mode, soil_free_memory
from tests.support.tensors import assert_same_bits, rounded, to_numpy, to_tensor


def routing(tokens, top_k, experts, id_type=np.int32, seed=0):
    """With repeats within a row, and ids that mean no expert."""
    rng = np.random.default_rng(seed)
    return rng.integers(-1, experts + 1, (tokens, top_k)).astype(id_type), rng.random((tokens, top_k), np.float32)


def check(ids, weights, experts, block_m, mask=None, count=None):
    expected = reference.moe_sorting(ids, weights, experts, block_m, expert_mask=mask, num_tokens=count)
    arguments = to_tensor(ids), to_tensor(weights), experts, block_m
    filters = {"expert_mask": to_tensor(mask), "num_tokens": None if count is None else to_tensor(np.int32([count]))}
    soil_free_memory(*expected)
    actual = [to_numpy(output) for output in pmo.moe_sorting(*arguments, **filters)]
    for output, wanted in zip(actual, expected, strict=True):
        assert_same_bits(output, wanted)
    return actual


@pytest.mark.parametrize(
    ("mask", "entries", "weights", "experts"),
    [
        (None, "0:1 1:0 3:0 4:2 1:1 2:1 0:0 2:0 3:1 4:2", [2, 3, 7, 0, 4, 6, 1, 5, 8, 0], [0, 0, 2, 3, 3]),
        (np.int32([0, 1, 0, 1]), "0:0 2:0 3:1 4:2", [1, 5, 8, 0], [1, 1]),
    ],
)
def test_a_worked_example(device, mask, entries, weights, experts):
    ids = np.int32([[3, 0], [0, 2], [3, 2], [0, 3]])
    outputs = check(ids, np.arange(1, 9, dtype=np.float32).reshape(4, 2), 4, 2, mask)
    assert [output.shape for output in outputs] == [(14,), (14,), (7,), (1,)]
    (used,) = outputs[3]
    assert " ".join(f"{entry & 0xFFFFFF}:{entry >> 24}" for entry in outputs[0][:used]) == entries
    assert outputs[1][:used].tolist() == weights
    assert outputs[2][: used // 2].tolist() == experts


@pytest.mark.parametrize("block_m", [1, 7, 32])
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts"),
    [(0, 2, 4), (0, 1, 1), (1, 1, 1), (1, 8, 64), (33, 6, 2), (3, 255, 37), (500, 8, 1024), (9000, 6, 65)],
)
def test_any_size(device, tokens, top_k, experts, block_m):
    ids, weights = routing(tokens, top_k, experts)
    check(ids, weights, experts, block_m)
    check(ids, weights, experts, block_m, np.arange(experts) % 3 != 1, tokens // 2)


@pytest.mark.parametrize("count", [-1, 0, 1, 40, 2**31 - 1])
def test_the_padding_holds_the_clamped_count(device, count):
    token_ids, *_ = check(*routing(40, 3, 5, np.int64), 5, 8, count=count)
    assert token_ids[-1] == min(max(count, 0), 40) | 3 << 24


@pytest.mark.parametrize("top_k", [1, 5])
def test_the_routing_that_pads_most_fits(device, top_k):
    ids = np.zeros(5 * 3 + 4 + 1, np.int32)
    ids[:3] = [1, 2, 3]
    _, _, _, used = check(ids.reshape(-1, top_k), np.ones((20 // top_k, top_k), np.float32), 4, 16)
    assert used[0] == 20 + 4 * 15


def test_leading_axes_wide_ids_and_half_weights(device):
    ids, weights = routing(12, 2, 5, np.int64)
    ids[3, 1] = 2**32 + 1
    check(ids.reshape(3, 4, 2), rounded(weights, "float16").reshape(3, 4, 2), 5, 4)


def sort_some(ids, weights, count):
    return pmo.moe_sorting(ids, weights, 5, 4, num_tokens=count)


@pytest.mark.parametrize("mode", STATIC_MODES)
def test_in_static_graphs(mode):
    function = in_mode(mode, sort_some, [*map(to_tensor, [*routing(9, 2, 5), np.int32([4])])])
    for tokens in (9, 30):
        ids, weights = routing(tokens, 2, 5)
        outputs = function(*map(to_tensor, [ids, weights, np.int32([7])]))
        for output, wanted in zip(outputs, reference.moe_sorting(ids, weights, 5, 4, num_tokens=7), strict=True):
            assert_same_bits(to_numpy(output), wanted)


def test_a_captured_graph_follows_new_routing(gpu):
    from paddle.device.cuda.graphs import CUDAGraph

    inputs = [*map(to_tensor, [*routing(3000, 2, 5), np.int32([3000])])]
    sort_some(*inputs)
    graph = CUDAGraph()
    graph.capture_begin()
    outputs = sort_some(*inputs)
    graph.capture_end()
    try:
        for count in (3000, 0, 77):
            ids, weights = routing(3000, 2, 5, seed=count)
            for tensor, array in zip(inputs, [ids, weights, np.int32([count])], strict=True):
                tensor.copy_(to_tensor(array), True)
            graph.replay()
            paddle.device.synchronize()
            expected = reference.moe_sorting(ids, weights, 5, 4, num_tokens=count)
            for output, wanted in zip(outputs, expected, strict=True):
                assert_same_bits(to_numpy(output), wanted)
    finally:
        graph.reset()


def too_many_tokens():
    return {"topk_ids": np.zeros((2**24, 1), np.int32), "topk_weights": np.zeros((2**24, 1), np.float32)}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"topk_ids": [[0]]}, TypeError, "topk_ids is a list"),
        ({"topk_ids": np.zeros((4, 2), np.float32)}, ValueError, "topk_ids is float32 but must be int32 or int64"),
        ({"topk_ids": np.zeros((4, 256), np.int32)}, ValueError, "with k from 1 to 255"),
        ({"topk_weights": np.zeros((4, 2))}, ValueError, "topk_weights is float64"),
        ({"topk_weights": np.zeros((4, 3), np.float32)}, ValueError, r"topk_weights has shape \[4, 3\]"),
        ({"num_experts": 1025}, ValueError, "num_experts is 1025 but must be from 1 to 1024"),
        ({"block_m": 0}, ValueError, "block_m is 0"),
        ({"block_m": 2**30}, ValueError, r"the padded result must have under 2\^31"),
        ({"expert_mask": np.ones(6, bool)}, ValueError, r"expert_mask has shape \[6\] but must have shape \[5\]"),
        (too_many_tokens, ValueError, r"16777216 tokens but must have under 2\^24"),
    ],
)
def test_bad_arguments(change, error, message):
    ids, weights = routing(4, 2, 5)
    arguments = {"topk_ids": ids, "topk_weights": weights, "num_experts": 5, "block_m": 4}
    arguments |= change() if callable(change) else change
    with pytest.raises(error, match=message):
        pmo.moe_sorting(**{name: to_tensor(v) if isinstance(v, np.ndarray) else v for name, v in arguments.items()})
