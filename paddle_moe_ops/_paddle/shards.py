"""A shard is a parameter of which each rank of a group holds a different part. This marks them, and measures them."""

import weakref
from collections.abc import Callable, Iterable
from typing import Protocol

import paddle

from paddle_moe_ops._paddle.all_reduce import Group, all_reduce
from paddle_moe_ops._paddle.dtypes import widened

Pair = tuple[paddle.Tensor, paddle.Tensor]  # a parameter and its gradient


class Sharding(Protocol):
    group: Group
    mode: str
    average: Callable[[paddle.Tensor], paddle.Tensor] | None  # the gradients' hook, once prepared for training


def mark(parameter: paddle.Tensor, sharding: Sharding) -> None:
    parameter.no_sync = parameter.is_distributed = True  # so DataParallel neither broadcasts nor averages it
    parameter.expert = sharding.mode == "expert"
    parameter.pmo_sharding = weakref.ref(sharding)


def sharding_of(parameter: paddle.Tensor) -> Sharding | None:
    """None for a whole parameter."""
    reference = getattr(parameter, "pmo_sharding", None)
    return reference() if reference else None


def is_prepared(parameter: paddle.Tensor) -> bool:
    """Whether it is a shard that `prepare_training` has seen."""
    sharding = sharding_of(parameter)
    return sharding is not None and sharding.average is not None


def differs_within(group: Group | None, parameter: paddle.Tensor) -> bool:
    """Whether the group, or all ranks for None, would mix different parts if it averaged or broadcast this."""
    sharding = sharding_of(parameter)
    return sharding is not None and (group is None or len({*group.ranks} & {*sharding.group.ranks}) > 1)


def squared_norm(pairs: Iterable[Pair]) -> paddle.Tensor:
    """Of the gradients of one unsharded model, as float32 [1]. Every rank of a shard's group must call it."""
    sums: dict[Group | None, paddle.Tensor] = {}
    for parameter, gradient in pairs:
        sharding = sharding_of(parameter)
        group = sharding.group if sharding else None
        square = widened(gradient).square().sum().astype("float32").reshape([1])
        sums[group] = sums[group] + square if group in sums else square
    totals = (part if group is None else all_reduce(part, group) for group, part in sums.items())
    return sum(totals, paddle.zeros([1], "float32"))


def scale_gradients(pairs: Iterable[Pair], factor: paddle.Tensor) -> None:
    for _, gradient in pairs:
        wide = widened(gradient)  # the CPU cannot multiply in 16 bits
        paddle.assign((wide * factor.astype(wide.dtype).reshape([])).astype(gradient.dtype), gradient)
