"""Teaches Paddle's training tools about shards.

Apart from DataParallel, they take a parameter to be the same on every rank and have no way to be told otherwise. So
the first sharded layer wraps the functions listed in `install`. A call that involves no shard passes straight through.
"""

import contextlib
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import dygraph_sharding_optimizer as stage_1
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.hybrid_parallel_optimizer import HybridParallelClipGrad
from paddle.distributed.fleet.meta_parallel.sharding import group_sharded_stage2, group_sharded_stage3
from paddle.distributed.fleet.utils import hybrid_parallel_util, tensor_fusion_helper

from paddle_moe_ops._paddle.all_reduce import Group, all_reduce
from paddle_moe_ops._paddle.shards import (
    Pair,
    differs_within,
    is_prepared,
    scale_gradients,
    sharding_of,
    squared_norm,
)

Original = Callable[..., Any]
_PREPARE = "call paddle_moe_ops.distributed.prepare_training(model) first"
_USE_STAGE_1 = f"use fleet's sharding stage 1 with no split_param, tensor_fusion or overlap, and {_PREPARE}"


@functools.cache
def install() -> None:
    hooks: list[tuple[Any, str, Callable[..., Any]]] = [
        (hybrid_parallel_util, "_apply_collective_grads_eager", _all_reduce_gradients),
        (hybrid_parallel_util, "sync_params_buffers", _broadcast),
        (paddle.nn.ClipGradByGlobalNorm, "_dygraph_clip", _clip),
        (HybridParallelClipGrad, "_dygraph_clip", _hybrid_clip),
        (paddle.nn.ClipGradByNorm, "_dygraph_clip", _clip_each),
        (paddle.optimizer.Lamb, "_create_accumulators", _lamb),
        (paddle.amp.AmpScaler, "_unscale", _unscale),
        (stage_1.DygraphShardingOptimizer, "_partition_parameters", _partition),
        (stage_1.DygraphShardingOptimizer, "reduce_gradients", _reduce_to_owners),
        (stage_1.DygraphShardingOptimizer, "_sharding_sync_parameters", _broadcast_from_owners),
        (tensor_fusion_helper.FusedCommBuffer, "__init__", _fused_buffer),
        (group_sharded_stage2.GroupShardedOptimizerStage2, "__init__", _stage_2_optimizer),
        (group_sharded_stage2.GroupShardedStage2, "__init__", _stage_2_or_3),
        (group_sharded_stage3.GroupShardedStage3, "__init__", _stage_2_or_3),
        (sys.modules[dist.save_state_dict.__module__], "flatten_state_dict", _checkpoint),
        (sys.modules[dist.load_state_dict.__module__], "flatten_state_dict", _checkpoint),
    ]
    for owner, name, hook in hooks:
        setattr(owner, name, _wrapped(getattr(owner, name), hook))


def fleet_position() -> tuple[int, int]:
    """This rank's pipeline stage, and fleet's sep_degree."""
    groups = getattr(fleet.fleet, "_hcg", None)
    return (groups.get_stage_id(), groups.get_sep_parallel_world_size()) if groups else (0, 1)


def _wrapped(original: Original, hook: Callable[..., Any]) -> Original:
    """The hook gets the original, then its arguments: by position, wherever the caller's keywords allow."""
    signature = inspect.signature(original)

    @functools.wraps(original)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        bound = signature.bind(*arguments, **keywords)
        return hook(original, *bound.args, **bound.kwargs)

    return wrapper


def _whole(parameters: Iterable[paddle.Tensor]) -> list[paddle.Tensor]:
    """Those that are left to Paddle."""
    return [parameter for parameter in parameters if not is_prepared(parameter)]


def _refuse_mixing(tool: str, parameters: Iterable[paddle.Tensor], group: Group | None, remedy: str) -> None:
    for parameter in parameters:
        if is_prepared(parameter) or differs_within(group, parameter):
            raise ValueError(
                f"{tool} would take {parameter.name} to be the same on every rank, but it is a shard of an MoE "
                f"layer's experts; {remedy}"
            )


# Data parallelism


def _all_reduce_gradients(original: Original, parameters: Any, group: Group | None, *rest: Any) -> None:
    parameters = _whole(parameters)
    _refuse_mixing("fused_allreduce_gradients", (each for each in parameters if each.trainable), group, _PREPARE)
    original(parameters, group, *rest)


def _broadcast(original: Original, *arguments: Any, **keywords: Any) -> None:
    given = _by_name(original, arguments, keywords)
    if given.get("is_moe_sharding_parallel"):  # the one broadcast that disregards no_sync
        group = given.get("comm_group")
        mixed = (each for each in given["model"].parameters() if differs_within(group, each) and each.expert)
        _refuse_mixing("moe_sharding", mixed, group, "shard the layer over fleet's expert parallel group")
    original(*arguments, **keywords)


def _unscale(original: Original, scaler: Any, optimizer: Any) -> None:
    """One shard's gradient may overflow alone, and then every rank must skip the step."""
    original(scaler, optimizer)
    if scaler._enable:
        shardings = map(sharding_of, hybrid_parallel_util.obtain_optimizer_parameters_list(optimizer))
        for group in dict.fromkeys(sharding.group for sharding in shardings if sharding):
            scaler._found_inf = all_reduce(scaler._found_inf.astype("int32"), group).astype("bool")


# Norms


def _clip(original: Original, clip: Any, pairs: list[Pair]) -> list[Pair]:
    if type(clip) is paddle.nn.ClipGradByGlobalNorm:  # a subclass may have its own way
        _warn_of_partial_norm(pairs, None)
    return _clip_with_shards(functools.partial(original, clip), pairs, 1)


def _hybrid_clip(original: Original, clip: Any, pairs: list[Pair]) -> list[Pair]:
    _warn_of_partial_norm(pairs, clip._hcg.get_model_parallel_group().ranks)
    sums_owners = not getattr(stage_1, "g_shard_norm_align_dp", False)  # a flag of Paddle 2
    ranks = clip._hcg.get_sharding_parallel_world_size() if sums_owners else 1
    return _clip_with_shards(functools.partial(original, clip), pairs, ranks)


def _warn_of_partial_norm(pairs: list[Pair], summed_over: list[int] | None) -> None:
    """No refusal, since the program may have clipped by hand already."""
    for parameter, gradient in pairs:
        sharding = sharding_of(parameter)
        if sharding and gradient is not None and not is_prepared(parameter) and sharding.group.ranks != summed_over:
            message = f"ClipGradByGlobalNorm misses the other ranks' experts, so the ranks will drift apart; {_PREPARE}"
            warnings.warn(message, stacklevel=1)
            return


@paddle.no_grad()
def _clip_with_shards(clip: Original, pairs: list[Pair], ranks_summed: int) -> list[Pair]:
    """Paddle clips one number in the shards' place, whose square it sums over so many ranks; they shrink as it did."""
    clipped = [each for each in pairs if is_prepared(each[0]) and each[0].need_clip and each[1] is not None]
    if not clipped:
        return clip(pairs)
    taken, norm = {id(parameter) for parameter, _ in clipped}, (squared_norm(clipped) / ranks_summed).sqrt()
    *others, (_, shrunk) = clip([*(each for each in pairs if id(each[0]) not in taken), (_stand_in(), norm.clone())])
    scale_gradients(clipped, shrunk / norm.clip(min=1e-30))
    return [*others, *clipped]


@functools.cache
def _stand_in() -> paddle.Tensor:
    return paddle.create_parameter([1], "float32", "pmo_shards", default_initializer=paddle.nn.initializer.Constant())


def _clip_each(original: Original, clip: Any, pairs: list[Pair]) -> list[Pair]:
    if any(is_prepared(parameter) and parameter.need_clip for parameter, _ in pairs):
        raise ValueError("ClipGradByNorm would clip each rank's experts by their own norm; use ClipGradByGlobalNorm")
    return original(clip, pairs)


def _lamb(original: Original, optimizer: Any, *rest: Any) -> None:
    if any(map(is_prepared, hybrid_parallel_util.obtain_optimizer_parameters_list(optimizer))):
        raise ValueError("Lamb would scale each rank's experts by their own norm; use an optimiser such as AdamW")
    original(optimizer, *rest)


# Sharding stage 1 gives each parameter one owner, which updates and broadcasts it. Here each rank owns its shards.


def _partition(original: Original, optimizer: Any) -> dict[int, list[paddle.Tensor]]:
    parameters, group = optimizer._parameter_list, optimizer._hcg.get_sharding_parallel_group()
    if optimizer.tensor_fusion or optimizer.comm_overlap:
        _refuse_mixing("sharding with tensor_fusion or comm_overlap", parameters, group, _USE_STAGE_1)
    _refuse_mixing("DygraphShardingOptimizer", _whole(parameters), group, _PREPARE)
    with _replaced(optimizer, _parameter_list=_whole(parameters)):
        owned = original(optimizer)
    owned[optimizer._sharding_rank] += filter(is_prepared, parameters)
    return owned


def _reduce_to_owners(original: Original, optimizer: Any, parameter_list: Any, hcg: Any) -> None:
    original(optimizer, _whole(parameter_list), hcg)


def _broadcast_from_owners(original: Original, optimizer: Any) -> None:
    owned = {rank: _whole(parameters) for rank, parameters in optimizer._rank2params.items()}
    overlapped = _whole(vars(optimizer).get("_broadcast_order_params") or ())
    with _replaced(optimizer, _rank2params=owned, _broadcast_order_params=overlapped):
        original(optimizer)


@contextlib.contextmanager
def _replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    before = {name: vars(owner).get(name) for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        vars(owner).update(before)


# Tools that join parameters into flat buffers, or keep one rank's value of each


def _fused_buffer(original: Original, *arguments: Any, **keywords: Any) -> None:
    given = _by_name(original, arguments, keywords)
    _refuse_mixing("a fused communication buffer", given["params"], given["comm_group"], _USE_STAGE_1)
    original(*arguments, **keywords)


def _stage_2_optimizer(original: Original, *arguments: Any, **keywords: Any) -> None:
    given = _by_name(original, arguments, keywords)
    parameters = [one for each in given["params"] for one in (each["params"] if isinstance(each, dict) else [each])]
    for group in _stage_groups(given):
        _refuse_mixing("sharding stage 2", parameters, group, _USE_STAGE_1)
    original(*arguments, **keywords)


def _stage_2_or_3(original: Original, *arguments: Any, **keywords: Any) -> None:
    given = _by_name(original, arguments, keywords)
    if isinstance(given["self"], group_sharded_stage3.GroupShardedStage3):  # stage 2 takes only its optimiser's
        for group in _stage_groups(given):
            _refuse_mixing("sharding stage 3", given["layer"].parameters(), group, _USE_STAGE_1)
    if given.get("sync_buffers") and _has_shards(given["layer"].state_dict()):
        raise ValueError("sync_buffers is True but must be False: a sharded MoE layer's buffers differ between ranks")
    original(*arguments, **keywords)


def _checkpoint(original: Original, state_dict: Any) -> Any:
    flat = original(state_dict)
    keeps_all = sys._getframe(2).f_locals.get("save_replicas")  # of save_state_dict, which does not pass it down
    if _has_shards(flat[0] if isinstance(flat, tuple) else flat) and not keeps_all:
        raise ValueError(
            "paddle.distributed's checkpoints would keep one rank's experts for all; write each rank's state_dict "
            "with paddle.save, and load them with paddle_moe_ops.distributed.set_state_dicts"
        )
    return flat


def _by_name(function: Original, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    return inspect.signature(function).bind(*arguments, **keywords).arguments


def _stage_groups(given: dict[str, Any]) -> list[Group | None]:
    return [given.get("group"), *filter(None, [given.get("dp_group")])]


def _has_shards(keys: Iterable[str]) -> bool:
    return any(key.endswith("shard_bounds") for key in keys)
