"""Cases for training under Paddle's tools. Every rank also trains one unsharded model on all the data."""

import contextlib
import copy
import functools
import itertools
import sys
import warnings
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import DygraphShardingOptimizer
from paddle.distributed.fleet.meta_parallel.sharding import group_sharded_stage2, group_sharded_stage3
from paddle.distributed.fleet.utils import hybrid_parallel_util, mix_precision_utils
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients

import paddle_moe_ops as pmo
from paddle_moe_ops._paddle.version import PADDLE_2
from paddle_moe_ops.distributed import prepare_training, shard
from tests.distributed.cases import TOLERANCE, batches, case, new_group, world
from tests.distributed.layers import Model, part_of
from tests.support.amp_on_cpu import allow_amp
from tests.support.layer_cases import arrays
from tests.support.tensors import assert_same_bits, relative_error, to_numpy, to_tensor

OLD_FLEET_WORKS = PADDLE_2 and hasattr(fleet.DistributedStrategy(), "hybrid_configs")  # not beside protobuf 7
MODES = [("expert",), ("tensor",)]
MAX_NORM = 0.5  # well below the gradient's
PREPARE = r"[a-z_.]*prepare_training\(model\)"


@functools.cache
def group_of(*ranks):
    return new_group(ranks)


@contextlib.contextmanager
def reliable_groups():
    with mock.patch.object(dist, "new_group", lambda ranks, **_: group_of(*ranks)):
        yield


@contextlib.contextmanager
def under_fleet(sharding_option=None, **degrees):
    """Fleet's groups, with data parallelism over the ranks that the degrees leave."""
    strategy, data = fleet.DistributedStrategy(), world().nranks // int(np.prod([*degrees.values()]))
    strategy.hybrid_configs = {f"{axis}_degree": degree for axis, degree in ({"dp": data} | degrees).items()}
    if sharding_option:
        setattr(strategy.hybrid_configs["sharding_configs"], sharding_option, True)
    with (
        reliable_groups(),
        mock.patch.object(fleet.base.topology, "_HYBRID_PARALLEL_GROUP", None),
        mock.patch.object(fleet.fleet, "_hcg", None, create=True),
        mock.patch.object(sys.modules["paddle.distributed.fleet.fleet"], "model_parallel_random_seed"),  # needs a GPU
    ):
        fleet.init(is_collective=True, strategy=strategy, log_level="ERROR")
        yield fleet.get_hybrid_communicate_group()


def sharded(mode, group=None, tokens="split", **options):
    model = Model(**options)
    shard(model.moe, group, mode, tokens)
    return model


def optimizer_for(model, clip=True):
    """Momentum has a state, and unlike Adam it shows a gradient's scale."""
    grad_clip = paddle.nn.ClipGradByGlobalNorm(MAX_NORM) if clip else None
    return paddle.optimizer.Momentum(0.1, parameters=model.parameters(), grad_clip=grad_clip)


def data(count):
    return batches((9, 1, 40, 5)[:count])


def backward(model, batch):
    model(to_tensor(batch[0])).backward(to_tensor(batch[1]))


def train(model, optimizer, batch, before_step=lambda: None):
    for _ in range(2):
        backward(model, batch)
        before_step()
        optimizer.step()
        optimizer.clear_grad()


def mean_batch(count):
    """All the data, weighted so that its gradient is the mean of the batches'."""
    x, dy = np.concatenate(data(count), 1)
    return x, dy / count


@functools.cache
def whole_updates(count, clip=True):
    model = Model()
    train(model, optimizer_for(model, clip), mean_batch(count))
    before = arrays(Model())
    return {name: to_numpy(weight) - before[name] for name, weight in model.named_parameters()}


def assert_trained_as_whole(model, mode, group, count, clip=True):
    before = arrays(Model())
    for name, weight in model.named_parameters():
        start, update = (
            part_of(name, arrays[name], mode, group.rank, group.nranks)
            for arrays in (before, whole_updates(count, clip))
        )
        assert relative_error(to_numpy(weight) - start, update) <= 2e-4, name  # of a small difference


def assert_gradients_as_whole(model, whole, mode, group, names=None, tolerance=1e-5):
    expected = dict(whole.named_parameters())
    for name, weight in model.named_parameters():
        if names is None or name in names:
            part = part_of(name, to_numpy(expected[name].grad), mode, group.rank, group.nranks)
            assert relative_error(to_numpy(weight.grad), part) <= tolerance, name


def assert_unchanged(model, before):
    for name, array in arrays(model).items():
        assert_same_bits(array, before[name])


def half_of_the_world():
    """Pairs of neighbours on four ranks, so that two groups hold copies."""
    return [group_of(first, first + 1) for first in world().ranks[::2]][world().rank // 2]


@case(*itertools.product(("expert", "tensor"), ("world", "halves")), paddle_2=False)
def training_under_data_parallel(mode, span):
    group, ranks = world() if span == "world" else half_of_the_world(), world().nranks
    model = sharded(mode, group, seed=world().rank // group.nranks)  # copies take the first one's weights
    with reliable_groups():
        parallel = prepare_training(paddle.DataParallel(model))
    train(parallel, optimizer_for(model), data(ranks)[world().rank])
    assert_trained_as_whole(model, mode, group, ranks)


@case(*itertools.product(("expert", "tensor"), TOLERANCE))
def training_gradients_are_the_mean_and_accumulate(mode, dtype):
    group, ranks = half_of_the_world(), world().nranks
    copies = [group_of(*world().ranks[first::2]) for first in (0, 1)][world().rank % 2]
    model, whole = sharded(mode, group), Model()
    model.moe.w2.stop_gradient = True
    prepare_training(prepare_training(model, copies), copies)
    model = copy.deepcopy(model)
    model.moe.w2.stop_gradient = False
    for each, batch in ((model, data(ranks)[world().rank]), (whole, mean_batch(ranks))):
        each.to(dtype=dtype)
        for _ in range(2):
            y = each(to_tensor(batch[0]).astype(dtype))
            y.backward(to_tensor(batch[1]).astype(dtype))
            if dtype != "float32":  # which the CPU cannot add up
                break
    assert_gradients_as_whole(model, whole, mode, group, ("moe.w1", "moe.w2", "moe.b1"), TOLERANCE[dtype])


@case(*itertools.product(("expert", "tensor"), ("optimiser", "function")))
def training_with_fused_allreduce_gradients(mode, clipper):
    model, ranks = sharded(mode, format="wint8", width=256), world().nranks
    prepare_training(model)
    pmo.distributed.set_state_dicts(model, [Model(256).state_dict()])  # new parameters, which are prepared too
    whole = Model(256)
    backward(whole, mean_batch(ranks))
    backward(model, data(ranks)[world().rank])
    fused_allreduce_gradients(model.parameters(), None)
    norm = np.sqrt(sum(np.square(to_numpy(weight.grad), dtype=float).sum() for weight in whole.parameters()))
    assert_gradients_as_whole(model, whole, mode, world())
    found = pmo.distributed.clip_grad_norm_(model.parameters(), MAX_NORM) if clipper == "function" else norm
    optimizer_for(model, clipper == "optimiser").step()
    optimizer_for(whole).step()
    assert MAX_NORM < float(found) == pytest.approx(norm, rel=1e-5)
    for name, weight in whole.named_parameters():
        part = part_of(name, to_numpy(weight), mode, world().rank, ranks)
        assert relative_error(arrays(model)[name], part) <= 1e-6, name


def train_under_fleet(groups, mode, group, tokens="split", prepare=True):
    model = sharded(mode, group, tokens)
    if prepare:
        prepare_training(model)
    parallel, optimizer = fleet.distributed_model(model), fleet.distributed_optimizer(optimizer_for(model))
    count = world().nranks // groups.get_model_parallel_world_size()
    index = groups.get_data_parallel_rank() * groups.get_sharding_parallel_world_size()
    batch = data(count)[index + groups.get_sharding_parallel_rank()]
    train(model if count < world().nranks else parallel, optimizer, batch)  # TensorParallel's forward needs a GPU
    assert_trained_as_whole(model, mode, group, count)


@case(*MODES, paddle_2=False)
def training_under_fleets_data_parallelism(mode):
    with under_fleet(sharding=1) as groups:
        train_under_fleet(groups, mode, groups.get_data_parallel_group())


@case(
    *itertools.product(("expert", "tensor"), ("world", "sharding", "across")),
    paddle_2=OLD_FLEET_WORKS,
)
def training_under_sharding_stage_1(mode, span):
    """On four ranks, data parallelism joins it; "across" shards the layer along that."""
    with under_fleet(sharding=2) as groups:
        across = groups.get_data_parallel_group() if world().nranks > 2 else world()
        group = {"world": world(), "sharding": groups.get_sharding_parallel_group(), "across": across}[span]
        train_under_fleet(groups, mode, group)


@case(
    *itertools.product(("expert", "tensor"), ("prepared", "unprepared"), ("dp", "sharding")), paddle_2=OLD_FLEET_WORKS
)
def training_along_fleets_model_parallelism(mode, prepared, other_axis):
    """Fleet knows this layout, so it is right with no help too."""
    sharding = world().nranks // 2 if other_axis == "sharding" else 1
    with under_fleet(mp=2, sharding=sharding) as groups, warnings.catch_warnings():
        warnings.filterwarnings("error", "ClipGradByGlobalNorm misses")
        train_under_fleet(groups, mode, groups.get_model_parallel_group(), "replicated", prepared == "prepared")


@case(*MODES, paddle_2=OLD_FLEET_WORKS)
def training_resumes_under_sharding_stage_1(mode):
    with under_fleet(sharding=world().nranks) as groups:
        model, batch = prepare_training(sharded(mode)), data(world().nranks)[world().rank]
        state = None
        for _ in range(2):
            with paddle.utils.unique_name.guard():  # an optimiser's state is found by name
                optimizer = DygraphShardingOptimizer(optimizer_for(model, clip=False), groups)
                if state:
                    optimizer.set_state_dict(state)
                backward(model, batch)
                optimizer.reduce_gradients(model.parameters(), groups)
                optimizer.step()
            optimizer.clear_grad()
            state = optimizer.state_dict()
    assert_trained_as_whole(model, mode, world(), world().nranks, clip=False)


@case(*MODES)
def training_with_corrections_by_hand(mode):
    group, ranks = half_of_the_world(), world().nranks
    copies = [group_of(*world().ranks[first::2]) for first in (0, 1)][world().rank % 2]
    model = sharded(mode, group)
    shards = [weight for weight in model.parameters() if getattr(weight, "no_sync", False)]
    others = [weight for weight in model.parameters() if not getattr(weight, "no_sync", False)]
    for weight in shards:
        weight.register_hook(lambda gradient: gradient / group.nranks)

    @paddle.no_grad()
    def correct():
        fused_allreduce_gradients(others, None)
        if ranks > 2:
            hybrid_parallel_util.fused_allreduce_gradients_with_group(shards, copies)
        of_shards, of_others = (sum(weight.grad.square().sum() for weight in each) for each in (shards, others))
        dist.all_reduce(of_shards, group=group)
        for weight in model.parameters():
            weight.grad.scale_(MAX_NORM / float((of_shards + of_others).sqrt()))

    train(model, optimizer_for(model, clip=False), data(ranks)[world().rank], correct)
    assert_trained_as_whole(model, mode, group, ranks)


@case()
def training_skips_a_step_on_every_rank_if_one_shard_overflows():
    model = prepare_training(sharded("expert"))
    before, optimizer = arrays(model), optimizer_for(model, clip=False)
    with pytest.MonkeyPatch.context() as monkeypatch:
        allow_amp(monkeypatch)
        scaler = paddle.amp.GradScaler()
    backward(model, data(1)[0])
    if world().rank == 1:
        model.moe.w1.grad.fill_(np.inf)
    scaler.step(optimizer)
    assert_unchanged(model, before)


@case(*MODES, paddle_2=OLD_FLEET_WORKS)
def training_unprepared_is_refused_before_harm(mode):
    model = sharded(mode)
    backward(model, data(world().nranks)[world().rank])
    before, gradients = arrays(model), [to_numpy(weight.grad).copy() for weight in model.parameters()]
    with pytest.raises(ValueError, match=f"fused_allreduce_gradients .* {PREPARE}"):
        fused_allreduce_gradients(model.parameters(), None)
    with under_fleet(sharding=2) as groups:
        fleet.distributed_model(model)
        for wrap in (fleet.distributed_optimizer, functools.partial(DygraphShardingOptimizer, hcg=groups)):
            with pytest.raises(ValueError, match=f"DygraphShardingOptimizer .* {PREPARE}"):
                wrap(optimizer_for(model))
    assert_unchanged(model, before)
    for weight, gradient in zip(model.parameters(), gradients, strict=True):
        assert_same_bits(to_numpy(weight.grad), gradient)
    with pytest.warns(UserWarning, match=f"misses the other ranks' experts.* {PREPARE}"):
        optimizer_for(model).step()


@case(("prepared",), ("unprepared",), paddle_2=OLD_FLEET_WORKS)
def training_tools_that_mix_shards_are_refused(prepared):
    model, stage_1 = sharded("expert"), "use fleet's sharding stage 1"
    if prepared == "prepared":
        prepare_training(model)
    before = arrays(model)
    for option in ("split_param", "tensor_fusion", "comm_overlap"):
        with under_fleet(option, sharding=2), pytest.raises(ValueError, match=stage_1):
            fleet.distributed_optimizer(optimizer_for(model))
    with pytest.raises(ValueError, match=f"stage 2 .* {stage_1}"):
        group_sharded_stage2.GroupShardedOptimizerStage2(model.parameters(), optimizer_for(model))
    with pytest.raises(ValueError, match=f"stage 3 .* {stage_1}"):
        group_sharded_stage3.GroupShardedStage3(model, optimizer_for(model), world())
    with pytest.raises(ValueError, match="sync_buffers is True"):
        group_sharded_stage2.GroupShardedStage2(model, [], sync_buffers=True)
    if not PADDLE_2:
        groups = mock.Mock(get_moe_sharding_parallel_group=world, get_moe_sharding_parallel_group_src_rank=int)
        with pytest.raises(ValueError, match="over fleet's expert parallel group"):
            hybrid_parallel_util.broadcast_moe_sharding_parameters(model, groups)
    assert_unchanged(model, before)


@case()
def training_by_each_tensors_norm_is_refused():
    model = prepare_training(sharded("expert"))
    backward(model, data(1)[0])
    before = arrays(model)
    with pytest.raises(ValueError, match="use ClipGradByGlobalNorm"):
        paddle.optimizer.SGD(0.1, model.parameters(), grad_clip=paddle.nn.ClipGradByNorm(1)).step()
    with pytest.raises(ValueError, match="Lamb would"):
        paddle.optimizer.Lamb(parameters=model.parameters()).step()
    assert_unchanged(model, before)


@case(paddle_2=OLD_FLEET_WORKS)
def training_is_not_prepared_where_it_would_be_wrong():
    with pytest.raises(ValueError, match=r"copies has the ranks \[0, 1.* but only \[0\] hold"):
        prepare_training(sharded("expert"), world())
    with pytest.raises(ValueError, match="given on all, or on none"):
        prepare_training(sharded("expert"), world() if world().rank else None)
    with pytest.raises(ValueError, match="before MixPrecisionLayer"):
        prepare_training(mix_precision_utils.MixPrecisionLayer(sharded("expert")))
    with under_fleet(sep=2), pytest.raises(ValueError, match="sep_degree is 2"):
        prepare_training(sharded("expert"))


@case()
def training_checkpoints_of_paddle_distributed_are_refused():
    model, folder = sharded("expert", experts=8), f"{sys.argv[1]}/distributed-checkpoint"
    before = arrays(model)
    with pytest.raises(ValueError, match="would keep one rank's experts"):
        dist.save_state_dict(model.state_dict(), folder)
    dist.save_state_dict(Model(seed=1, experts=8).state_dict(), folder)
    dist.barrier()
    with pytest.raises(ValueError, match="would keep one rank's experts"):
        dist.load_state_dict(model.state_dict(), folder)
    assert_unchanged(model, before)
    if not PADDLE_2:
        dist.save_state_dict(model.state_dict(), f"{folder}-replicas", save_replicas=True)
        dist.barrier()
        other = sharded("expert", seed=1, experts=8)
        dist.load_state_dict(other.state_dict(), f"{folder}-replicas")
        assert_unchanged(other, before)
