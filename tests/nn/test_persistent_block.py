"""The block in one launch, which Hopper takes for a few tokens."""

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

from tests.support.hooks import PERSISTENT, forced_plan, last_plan
from tests.support.layer_cases import Parent, arrays, check, reference_arguments, tokens
from tests.support.tensors import assert_same_bits, relative_error, to_numpy, to_tensor

SHARED = {"shared_intermediate_size": 96, "shared_gate": True}
GROUPS = {"scoring": "sigmoid", "num_groups": 8, "top_groups": 4, "scale": 2.5, "selection_bias": True}
BLOCKS = {
    "two slices": {"sizes": (256, 32, 8, 2)},
    "uneven warps": {"sizes": (320, 96, 24, 5), "router_bias": True, "renormalize": False, **SHARED},
    "float32 router": {"sizes": (1088, 64, 72, 6), "router_dtype": "float32", "selection_bias": True, **SHARED},
    "groups": {"sizes": (256, 64, 256, 8), "shared_intermediate_size": 32, **GROUPS},
    "most experts": {"sizes": (256, 32, 512, 32), "router_dtype": "float32", "router_bias": True},
    "several shared slices a block": {"sizes": (256, 256, 16, 16), "shared_intermediate_size": 9024},
}


@pytest.fixture(autouse=True)
def hopper(gpu):
    if paddle.device.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")


def make(block="uneven warps", count=3, dtype="bfloat16", **changes):
    options = BLOCKS[block] | changes
    return Parent(dtype=dtype, **options), tokens(count, dtype=dtype, hidden=options["sizes"][0])


def persistently(run, *arguments, **options):
    with paddle.no_grad(), forced_plan(PERSISTENT):
        results = run(*arguments, **options)
    assert last_plan()["persistent"]
    return results


@pytest.mark.parametrize("count", [1, 2, 3, 8])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("block", BLOCKS)
def test_against_the_reference(poisoned, block, dtype, count):
    parent, x = make(block, count, dtype)
    (y,) = poisoned(lambda: [persistently(check, parent, x)])
    again, routing = persistently(parent.moe, to_tensor(x), return_routing=True)
    assert_same_bits(to_numpy(again), y)
    expected, state = reference_arguments(parent.moe, x), arrays(parent.moe)
    logits = x.astype(np.float64) @ state["router.weight"].astype(np.float64) + np.float64(state.get("router.bias", 0))
    assert relative_error(to_numpy(routing.logits), logits) < 1e-6
    assert relative_error(to_numpy(routing.weights), expected["topk_weights"]) < 1e-5
    assert to_numpy(routing.ids).tolist() == expected["topk_ids"].tolist()
    assert_same_bits(
        to_numpy(routing.counts), np.bincount(expected["topk_ids"].ravel(), minlength=logits.shape[1]).astype(np.int32)
    )


@pytest.mark.parametrize(
    "changes",
    [
        {"expert_bias": True},
        {"activation": "gelu"},
        {"rank": 4},
        {"shared_intermediate_size": 24},
        {"dtype": "float32"},
    ],
    ids=str,
)
def test_other_blocks_take_several_launches(changes):
    with paddle.no_grad(), forced_plan(PERSISTENT):
        check(*make(**changes))
    assert not last_plan()["persistent"]


def test_it_is_chosen_for_inference_alone():
    parent, x = make(sizes=(256, 512, 8, 4))
    with paddle.no_grad():
        check(parent, x)
    assert last_plan()["persistent"]
    check(parent, x)
    assert not last_plan()["persistent"]


def test_nan_stays_with_its_token_and_its_expert():
    parent, x = make(count=8)
    clean, routing = persistently(parent.moe, to_tensor(x), return_routing=True)
    ids, w2 = to_numpy(routing.ids), to_numpy(parent.moe.w2).copy()
    x[0, 7] = w2[ids[1, 0], 5] = np.nan
    parent.moe.w2.set_value(to_tensor(w2))
    y, reached = to_numpy(persistently(parent, to_tensor(x))), (ids == ids[1, 0]).any(axis=1) | (np.arange(8) == 0)
    assert not reached.all() and np.isnan(y[reached].astype(np.float32)).all()
    assert_same_bits(y[~reached], to_numpy(clean)[~reached])


def test_launches_on_several_streams_do_not_mix():
    """They all count and publish logits in the same memory."""
    calls = [(parent, to_tensor(x)) for parent, x in map(make, BLOCKS, [1, 2, 3, 4, 5, 8])]
    alone, results = [to_numpy(persistently(*call)) for call in calls], []
    streams = [paddle.device.Stream() for _ in calls]
    slow = Parent(sizes=(2048, 1024, 2, 2)), to_tensor(tokens(4096, hidden=2048))
    for stream in streams:  # so that the launches pile up
        with paddle.device.stream_guard(stream), paddle.no_grad():
            slow[0](slow[1])
    for call, stream in [*zip(calls, streams, strict=True)] * 50:
        with paddle.device.stream_guard(stream):
            results.append(persistently(*call))
    paddle.device.synchronize()
    for y, expected in zip(results, alone * 50, strict=True):
        assert_same_bits(to_numpy(y), expected)


def test_a_graph_of_two_layers_replays_with_new_tokens():
    from paddle.device.cuda.graphs import CUDAGraph

    (first, values), (second, _) = make(), make(seed=1)
    x, graph = to_tensor(values), CUDAGraph()
    persistently(first, x)
    graph.capture_begin()
    between = persistently(first, x)
    y = persistently(second, between)
    graph.capture_end()
    try:
        for shift in 1, 2, 3:
            x.copy_(to_tensor(np.roll(values, shift)), True)
            graph.replay()
            paddle.device.synchronize()
            check(first, np.roll(values, shift), lambda _: between)
            assert_same_bits(to_numpy(y), to_numpy(persistently(second, between)))
    finally:
        graph.reset()


def test_an_export_takes_it(tmp_path):
    parent, x = make(dtype="float16")
    paddle.jit.save(parent, str(tmp_path / "model"), [InputSpec([None, x.shape[1]], "float16")])
    with paddle.no_grad(), forced_plan(PERSISTENT):
        exported = to_numpy(paddle.jit.load(str(tmp_path / "model"))(to_tensor(x)))
    assert_same_bits(exported, persistently(check, parent, x))
