"""Cases for the layer itself. Every rank also computes the whole layer, and compares itself with it."""

import copy
import functools
import itertools
import sys
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops._paddle import all_reduce
from paddle_moe_ops._paddle.version import PADDLE_2
from paddle_moe_ops.distributed import collectives, exchange
from tests.distributed.cases import TOLERANCE, WAYS, batches, case, new_group, step, world
from tests.distributed.layers import EXPERTS, Model, part_of
from tests.support.amp_on_cpu import allow_amp
from tests.support.layer_cases import HIDDEN, arrays
from tests.support.tensors import assert_same_bits, relative_error, to_numpy, to_tensor


def compare(mode, tokens, make=Model, counts=(9, 1, 40, 5), dtype="float32", group=None, run=step):
    """The result and every gradient. With split tokens, a shard's gradient covers all the ranks' tokens."""
    group = group or world()
    rank, ranks = group.rank, group.nranks
    data = batches(counts[:ranks] if tokens == "split" else counts[:1], dtype)
    mine = data[rank % len(data)]
    sharded = make(dtype=dtype)
    pmo.distributed.shard(sharded.moe, group, mode, tokens)
    actual = run(sharded, mine)
    expected = run(make(dtype=dtype), mine)
    everyone = run(make(dtype=dtype), np.concatenate(data, 1)) if tokens == "split" else expected
    if (mode, tokens) == ("tensor", "split") and sharded.moe.lora:  # data parallelism sums these, as it does the router
        for name in ("moe.lora.a1", "moe.lora.b2"):
            dist.all_gather_object(parts := [], actual[name], group)
            actual[name], expected[name] = sum(parts), everyone[name]
    for name, weight in sharded.named_parameters():
        if getattr(weight, "no_sync", False) and name in everyone:
            expected[name] = part_of(name, everyone[name], mode, rank, ranks, sharded.moe.gated)
    if PADDLE_2 and not mine.size:  # whose own operators pass no gradient through an empty batch
        expected = {name: array for name, array in expected.items() if name in (*actual, "moe.w1", "moe.w2", "moe.b1")}
    assert set(actual) >= set(expected), set(expected) - set(actual)
    for name in expected:
        assert actual[name].dtype == expected[name].dtype, name
        assert relative_error(actual[name], expected[name]) <= TOLERANCE[actual["y"].dtype.name], name
    return actual


@case(*[(*way, dtype) for way in WAYS for dtype in TOLERANCE])
def equals_the_whole_layer(mode, tokens, dtype):
    actual = compare(mode, tokens, dtype=dtype)
    assert len(actual) == 11


@case(*WAYS)
def no_gate_and_no_biases(mode, tokens):
    compare(mode, tokens, functools.partial(Model, gated=False, expert_bias=False, activation="gelu"))


@case(*WAYS)
def a_rank_with_no_tokens(mode, tokens):
    compare(mode, tokens, counts=(0, 12, 0, 3))


@case(*WAYS)
def leading_axes(mode, tokens):
    def run(model, batch):
        return step(model, batch.reshape(2, 2, batch.shape[1] // 2, HIDDEN))

    compare(mode, tokens, counts=(8, 0, 2, 4), run=run)


@case(("expert",), ("tensor",))
def no_rank_has_tokens(mode):
    actual = compare(mode, "split", counts=(0, 0, 0, 0))
    assert not actual["moe.w1"].any()


def with_idle_experts(**options):
    model = Model(**options)
    model.moe.selection_bias.set_value(to_tensor(np.float32([9, 9, 9, 0, 0, 0, 0])))
    return model


@case(("split",), ("replicated",))
def a_rank_whose_experts_get_none(tokens):
    actual = compare("expert", tokens, with_idle_experts)
    assert actual["moe.w1"].any() == (world().rank < world().nranks // 2)


@case()
def only_some_ranks_want_their_tokens_gradient():
    def make(**options):
        model = Model(**options)
        for weight in model.moe.router.parameters():
            weight.stop_gradient = True
        return model

    compare("expert", "split", make, run=functools.partial(step, x_trains=world().rank == 1))


@case(
    *[(*way, format) for way in WAYS[::3] for format in ("wint2", "wint2.5", "wint2.75", "trellis2", "wint4", "wint8")]
)
def quantised_experts(mode, tokens, format):
    compare(mode, tokens, functools.partial(Model, 256, format, experts=5))


@case(*itertools.product(("split", "replicated"), ("w8a8", "fp8")))
def smoothed_eight_bit_experts(tokens, format):
    compare("expert", tokens, functools.partial(Model, 64, format))


@case(*WAYS)
def adapters(mode, tokens):
    assert "moe.lora.a1" in compare(mode, tokens, functools.partial(Model, 256, "wint4", rank=5))


@case(("expert",), ("tensor",))
def adapters_added_to_shards_train_in_step(mode):
    (batch,), model = batches([20]), Model()
    pmo.distributed.shard(model.moe, None, mode, "replicated")
    paddle.seed(world().rank)
    optimizer, states = paddle.optimizer.SGD(0.01, model.moe.add_lora(4).lora.parameters()), []
    for _ in range(2):
        step(model, batch)
        optimizer.step()
        optimizer.clear_grad()
    y = to_numpy(model(to_tensor(batch[0])))
    dist.all_gather_object(states, arrays(model))
    whole = Model(seed=1, rank=4)
    pmo.distributed.set_state_dicts(whole, states)
    assert to_numpy(whole.moe.lora.b2).any()
    assert relative_error(y, to_numpy(whole(to_tensor(batch[0])))) <= 1e-5


@case(*WAYS)
def under_auto_cast(mode, tokens):
    def run(model, batch):
        def forward(x):
            with paddle.amp.auto_cast(dtype="bfloat16", level="O1"):
                return model(x)

        forward.named_parameters = model.named_parameters
        return step(forward, batch)

    with pytest.MonkeyPatch.context() as monkeypatch:
        allow_amp(monkeypatch)
        assert compare(mode, tokens, run=run)["y"].dtype.name == "bfloat16"


@case()
def a_token_travels_once_to_each_rank():
    model, (batch,) = Model(top_k=5), batches([30])
    pmo.distributed.shard(model.moe, None)
    with mock.patch.object(exchange, "all_to_all", wraps=exchange.all_to_all) as spy, paddle.no_grad():
        _, routing = model.moe(to_tensor(batch[0]), return_routing=True)
    rows, sent, *_ = spy.call_args_list[1].args
    ranks, ids = world().nranks, to_numpy(routing.ids)
    held = [part_of("w1", np.arange(EXPERTS), "expert", rank, ranks) for rank in range(ranks)]
    assert sent == [np.isin(ids, experts).any(-1).sum() for experts in held]
    assert rows.shape == [sum(sent), HIDDEN]


@case(("expert",), ("tensor",))
def decoding_is_one_all_reduce(mode):
    model, x = Model(), to_tensor(batches([3])[0][0])
    expected = to_numpy(model(x))
    pmo.distributed.shard(model.moe, None, mode, "replicated")
    with (
        mock.patch.object(collectives, "dist", wraps=dist) as spy,
        mock.patch.object(all_reduce, "dist", spy),
        mock.patch.object(paddle.Tensor, "numpy", side_effect=AssertionError("the host read a tensor")),
        paddle.no_grad(),
    ):
        y = model(x)
    assert [call[0] for call in spy.method_calls] == ["all_reduce"]
    assert relative_error(to_numpy(y), expected) <= 1e-5


@case(*itertools.product(("expert", "tensor"), ("busy", "idle_ranks", "idle_experts", "no_tokens")))
def through_alltoall_single(mode, traffic):
    """The path that NCCL takes. Paddle's function is replaced by one that refuses what its source refuses."""
    refused = []

    def alltoall_single(out_tensor, in_tensor, in_split_sizes, out_split_sizes, group):
        for tensor, sizes in ((in_tensor, in_split_sizes), (out_tensor, out_split_sizes)):
            if len(sizes) != group.nranks or sum(sizes) != tensor.shape[0] or 0 in (*sizes, *tensor.shape):
                refused.append((tensor.shape, sizes))  # and carry on, or the other ranks would wait
        everyone = []
        dist.all_gather_object(everyone, np.split(to_numpy(in_tensor), np.cumsum(in_split_sizes)[:-1]), group)
        runs = [runs[group.rank] for runs in everyone]
        assert [*map(len, runs)] == out_split_sizes
        out_tensor.set_value(to_tensor(np.concatenate(runs)))

    counts = {"idle_ranks": (0, 12, 0, 1), "no_tokens": (0, 0, 0, 0)}.get(traffic, (9, 1, 40, 5))
    with (
        mock.patch.object(type(world()), "backend", "NCCL"),
        mock.patch.object(dist, "alltoall_single", alltoall_single),
    ):
        compare(mode, "split", with_idle_experts if traffic == "idle_experts" else Model, counts)
    assert not refused


@case()
def tokens_of_different_dtypes_fail_on_every_rank():
    model = Model()
    pmo.distributed.shard(model.moe, None)
    with pytest.raises(ValueError, match=r"x is float32, float16.* on the group's ranks"):
        model(to_tensor(np.zeros((3, HIDDEN), np.float16 if world().rank else np.float32)))


@case(("expert",), ("tensor",), paddle_2=False)  # its DataParallel fails on any parameter marked no_sync
def data_parallelism_averages_all_but_the_shards(mode):
    rank, ranks = world().rank, world().nranks
    data, model = batches((9, 1, 40, 5)[:ranks]), Model()
    pmo.distributed.shard(model.moe, None, mode)
    parallel = paddle.DataParallel(model)
    parallel(to_tensor(data[rank][0])).backward(to_tensor(data[rank][1]))
    whole = Model()
    expected = step(whole, np.concatenate(data, 1))
    for name, tensor in whole.state_dict().items():
        assert_same_bits(to_numpy(model.state_dict()[name]), part_of(name, to_numpy(tensor), mode, rank, ranks))
    for name, weight in model.named_parameters():
        part = part_of(name, expected[name], mode, rank, ranks)
        averaged = part.shape == expected[name].shape
        assert relative_error(to_numpy(weight.grad) * (ranks if averaged else 1), part) <= 1e-5, name


@case()
def data_parallelism_leaves_quantised_shards_alone():
    model = Model(64, "w8a8", expert_bias=False)
    pmo.distributed.shard(model.moe, None)
    before = arrays(model)
    for name, array in arrays(paddle.DataParallel(copy.deepcopy(model))).items():
        assert_same_bits(array, before[name])


@case()
def in_groups_smaller_than_the_world():
    ranks = world().nranks
    groups = [new_group(list(range(first, ranks, 2))) for first in (0, 1)]
    mine = groups[world().rank % 2]
    if ranks > 2:
        compare("expert", "split", group=mine)
        compare("tensor", "replicated", group=mine)
        three = new_group([1, 2, 3])
        for dtype, counts in zip(TOLERANCE, [(5, 0, 30), (1, 1, 1), (0, 0, 0)], strict=True) if world().rank else ():
            compare("expert", "split", counts=counts, dtype=dtype, group=three)
    else:
        assert pmo.distributed.shard(Model().moe, mine).w1.shape[0] == EXPERTS
    with pytest.raises(ValueError, match="must include this one"):
        pmo.distributed.shard(Model().moe, groups[1 - world().rank % 2])


@case(("expert", "tensor"), ("tensor", "expert"))
def trained_saved_and_loaded_in_the_other_mode(saved_mode, loaded_mode):
    (batch,), whole, sharded = batches([20]), Model(), Model()
    pmo.distributed.shard(sharded.moe, None, saved_mode, "replicated")
    for model in (whole, sharded):
        optimizer = paddle.optimizer.SGD(0.01, model.parameters())
        for _ in range(2):
            step(model, batch)
            optimizer.step()
            optimizer.clear_grad()
    paths = [f"{sys.argv[1]}/{saved_mode}-{rank}.pdparams" for rank in world().ranks]
    paddle.save(sharded.state_dict(), paths[world().rank])
    dist.barrier()
    merged, resharded = Model(seed=1), Model(seed=1)
    pmo.distributed.shard(resharded.moe, None, loaded_mode)
    results = []
    for model in (merged, resharded):
        pmo.distributed.set_state_dicts(model, map(paddle.load, paths))
        results.append(to_numpy(model(to_tensor(batch[0]))))
    for y in results:
        assert relative_error(y, to_numpy(whole(to_tensor(batch[0])))) <= 1e-5


@case(*WAYS[::3])
def under_recompute(mode, tokens):
    def run(model, batch):
        forward = functools.partial(dist.fleet.utils.recompute, model, preserve_rng_state=False)
        forward.named_parameters = model.named_parameters
        return step(forward, batch)

    compare(mode, tokens, run=run)


@case(*WAYS[::3], paddle_2=False)
def under_sot(mode, tokens):
    def run(model, batch):
        return step(paddle.jit.to_static(model, full_graph=False) if model.moe.sharding else model, batch)

    compare(mode, tokens, run=run)


@case(("expert",), ("tensor",), paddle_2=False)
def exported(mode):
    model, x = Model(256, "wint2", experts=5), to_tensor(batches([6])[0][0].reshape(2, 3, -1))
    expected = to_numpy(model(x))
    pmo.distributed.shard(model.moe, None, mode, "replicated")
    path = f"{sys.argv[1]}/export-{mode}-{world().rank}"
    paddle.jit.save(model, path, [paddle.static.InputSpec([None, None, HIDDEN])])
    assert relative_error(to_numpy(paddle.jit.load(path)(x)), expected) <= 1e-5
