"""Makes a model with sharded layers train as one unsharded model would."""

import functools
from collections.abc import Iterable
from typing import Any

import paddle
import paddle.distributed as dist

from paddle_moe_ops._paddle import shards, training_hooks
from paddle_moe_ops._paddle.all_reduce import Group, all_reduce
from paddle_moe_ops.distributed.sharding import Sharding, checked_group
from paddle_moe_ops.distributed.state import shardings_in
from paddle_moe_ops.ops.arguments import finite


def prepare_training(model: paddle.nn.Layer, copies: Group | None = None) -> paddle.nn.Layer:
    """Average the shards' gradients as data parallelism averages the others, and return the model.

    Global-norm clipping, `fused_allreduce_gradients` and fleet's sharding stage 1 then know the shards too. Every rank
    must call it, after sharding its layers and before fleet wraps the model or the optimiser.

    Args:
        model: an MoE layer or any parent. Layers that are whole, or already prepared, are left as they are.
        copies: the ranks that hold the same shards as this one. By default they are found, and their group is made.
    """
    fresh = {name: sharding for name, sharding in shardings_in(model).items() if sharding.average is None}
    given = None if copies is None else checked_group(copies, "copies")
    if dist.get_world_size() == 1:
        return model
    stage, sequence_degree = training_hooks.fleet_position()
    if sequence_degree > 1:
        raise ValueError(f"fleet's sep_degree is {sequence_degree} but must be 1: fleet sums gradients along it")
    if any(hasattr(parameter, "main_grad") for sharding in fresh.values() for parameter in sharding.parameters):
        raise ValueError("the shards already have a main_grad; call prepare_training before MixPrecisionLayer")

    labels = {(stage, name, *sharding.share.bounds): sharding for name, sharding in fresh.items()}
    holders = _holders([*labels], None if copies is None else copies.ranks)
    if copies is None:  # every rank makes every group, in one order
        groups = {ranks: dist.new_group([*ranks]) for ranks in sorted({*holders.values()}) if len(ranks) > 1}
    for label, sharding in labels.items():
        _prepare(sharding, groups.get(holders[label]) if copies is None else given)
    return model


def _holders(labels: list[Any], claimed: list[int] | None) -> dict[Any, tuple[int, ...]]:
    """The ranks that hold each labelled share. Every rank checks every rank's claim, so that none is left waiting."""
    everyone: list[Any] = []
    dist.all_gather_object(everyone, (labels, claimed))
    holders: dict[Any, tuple[int, ...]] = {}
    for rank, (held, _) in enumerate(everyone):
        holders |= {label: (*holders.get(label, ()), rank) for label in held}
    if len({ranks is None for _, ranks in everyone}) > 1:
        raise ValueError("copies is given on some ranks but must be given on all, or on none")
    for rank, (held, ranks) in enumerate(everyone):
        for label in held if ranks else ():
            if not set(ranks) <= set(holders[label]):
                raise ValueError(
                    f"copies has the ranks {ranks} but only {[*holders[label]]} hold the same shards as rank {rank}"
                )
    return holders


def _prepare(sharding: Sharding, copies: Group | None) -> None:
    batches = sharding.group.nranks if sharding.tokens == "split" else 1  # whose sum a shard's gradient is
    if copies is not None:
        batches *= copies.nranks
        for parameter in sharding.parameters:  # as DataParallel does with the others
            dist.broadcast(parameter.detach(), copies.ranks[0], copies)
    sharding.average_with(functools.partial(_average, batches, copies))


def _average(batches: int, copies: Group | None, gradient: paddle.Tensor) -> paddle.Tensor:
    part = gradient.scale(1 / batches)
    return part if copies is None else all_reduce(part, copies)


@paddle.no_grad()
def clip_grad_norm_(parameters: Iterable[paddle.Tensor], max_norm: float) -> paddle.Tensor:
    """Paddle's function of this name, for the 2-norm over all the ranks' shards. Returns the norm before clipping."""
    limit = finite("max_norm", max_norm)
    if limit < 0:
        raise ValueError(f"max_norm is {limit} but must not be negative")
    listed = [parameters] if isinstance(parameters, paddle.Tensor) else parameters
    pairs = [(parameter, parameter.grad) for parameter in listed if parameter.grad is not None]
    norm = shards.squared_norm(pairs).sqrt().reshape([])
    shards.scale_gradients(pairs, (limit / (norm + 1e-6)).clip(max=1))
    return norm
