"""How a layer is spread over a group, and how its routed experts then run."""

import copy
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import paddle
import paddle.distributed as dist

from paddle_moe_ops._paddle import shards, training_hooks
from paddle_moe_ops._paddle.all_reduce import Group, all_reduce
from paddle_moe_ops._paddle.amp import auto_cast, no_auto_cast
from paddle_moe_ops._paddle.calls import too_empty, wanted_gradients
from paddle_moe_ops._paddle.tracing import eager_under_sot
from paddle_moe_ops.distributed.collectives import Map, apply_linear
from paddle_moe_ops.distributed.exchange import Exchange, plan_for_all, plan_for_owners
from paddle_moe_ops.formats import FORMATS, GROUP_ROWS
from paddle_moe_ops.nn.axes import AXES, Share
from paddle_moe_ops.nn.experts import Experts
from paddle_moe_ops.ops.arguments import choice
from paddle_moe_ops.ops.combine import moe_combine

MODES = ("expert", "tensor")
TOKENS = ("split", "replicated")


class Sharding:  # not a dataclass, whose methods SOT cannot call
    def __init__(self, group: Group, mode: str, tokens: str, share: Share) -> None:
        self.group, self.mode, self.tokens, self.share = group, mode, tokens, share
        self.cut_names = tuple(name for name, axes in AXES.items() if mode == "expert" or "channel" in axes.names)
        self.parameters: list[paddle.Tensor] = []  # the layer's shards
        self.average: Map | None = None  # their gradients' hook, once they are prepared for training

    @classmethod
    def of(cls, whole: Share, group: Group | None, mode: str, tokens: str) -> "Sharding | None":
        """None for no group, or one of one rank. Every rank reaches the same verdict on bad arguments."""
        choice("mode", mode, MODES)
        choice("tokens", tokens, TOKENS)
        group = None if group is None else checked_group(group)
        if group is None:
            return None
        rank, ranks = group.rank, group.nranks
        size, what = (len(whole.experts), "experts") if mode == "expert" else (len(whole.channels), "channels")
        if ranks > size:
            raise ValueError(f"group has {ranks} ranks but must have at most {size}, the layer's number of {what}")
        mine = range(rank * size // ranks, (rank + 1) * size // ranks)
        return cls(
            group, mode, tokens, whole._replace(experts=mine) if mode == "expert" else whole._replace(channels=mine)
        )

    def __deepcopy__(self, memo: Any) -> "Sharding":
        """A group cannot be copied, and Paddle copies a parameter without its marks and hooks."""
        twin = copy.copy(self)
        twin.mark(copy.deepcopy(self.parameters, memo))
        return twin

    def check_formats(self, whole: Share, formats: Iterable[str]) -> None:
        """Refuse a degree at which these cannot be cut, on every rank and not just on those with a bad cut."""
        width, ranks = len(whole.channels), self.group.nranks
        for format in formats:
            if self.mode == "tensor" and format in FORMATS and width % (ranks * GROUP_ROWS):
                raise ValueError(
                    f"group has {ranks} ranks but must cut the {width} channels of {format} experts into equal "
                    f"multiples of {GROUP_ROWS}; use another degree, or mode='expert'"
                )

    def average_with(self, average: Map) -> None:
        """Pass the gradients of the shards, and of any that replace them, through this."""
        self.average = average
        for parameter in self.parameters:
            _add_hook(parameter, average)

    def mark(self, parameters: list[paddle.Tensor]) -> None:
        """Take the layer's cut parameters, which may be new ones, for shards."""
        training_hooks.install()
        self.parameters = parameters
        for parameter in parameters:
            if self.average and shards.sharding_of(parameter) is not self:
                _add_hook(parameter, self.average)
            shards.mark(parameter, self)

    def run(self, layer: Experts, x: paddle.Tensor, weights: paddle.Tensor, ids: paddle.Tensor) -> paddle.Tensor:
        return _run(self, layer, x, weights, ids)


def checked_group(group: Group, name: str = "group") -> Group | None:
    """None for a group of one rank."""
    if not isinstance(group, dist.collective.Group):
        raise TypeError(f"{name} is a {type(group).__name__} but must be a group of paddle.distributed, or None")
    if dist.get_rank() not in group.ranks:
        raise ValueError(f"{name} has the ranks {group.ranks} but must include this one, {dist.get_rank()}")
    return group if len(group.ranks) > 1 else None


def _add_hook(parameter: paddle.Tensor, hook: Map) -> None:
    """Paddle refuses a hook on a frozen parameter, but it may be thawed later."""
    frozen, parameter.stop_gradient = parameter.stop_gradient, False
    parameter.register_hook(hook)
    parameter.stop_gradient = frozen


@eager_under_sot
def _run(
    sharding: Sharding, layer: Experts, x: paddle.Tensor, weights: paddle.Tensor, ids: paddle.Tensor
) -> paddle.Tensor:
    lora = None if layer.lora is None else layer.lora.factors()
    if not paddle.in_dynamic_mode() and (
        sharding.tokens == "split" or wanted_gradients(x, weights, layer.w1, layer.w2, *(lora or ())[:4])
    ):
        raise ValueError(
            "a sharded layer enters a static graph only with tokens='replicated' and no gradients; "
            "run it eagerly or under to_static(full_graph=False)"
        )
    (x,) = auto_cast("fused_moe", x)  # before it is sent
    experts = functools.partial(layer.run_experts, adds_b2=sharding.mode == "expert")
    if sharding.tokens == "replicated":
        total = functools.partial(all_reduce, group=sharding.group)
        # Like the tokens, the factors that are whole on every rank get only a part of their gradient there.
        whole = (lora.a1, lora.b2) if lora and sharding.mode == "tensor" else ()
        my_x, my_weights, *factors = apply_linear(_same, total, x, weights, *whole)
        lora = lora._replace(a1=factors[0], b2=factors[1]) if lora and factors else lora
        (y,) = apply_linear(total, _same, experts(my_x, my_weights, ids, lora=lora))
    else:
        y = _run_split(sharding, layer.num_experts, experts, x, weights, ids)
    return y if sharding.mode == "expert" or layer.b2 is None else _add_bias(y, layer.b2, weights, ids)


def _same(tensor: paddle.Tensor) -> paddle.Tensor:
    return tensor


def _run_split(
    sharding: Sharding,
    num_experts: int,
    experts: Callable[..., paddle.Tensor],
    x: paddle.Tensor,
    weights: paddle.Tensor,
    ids: paddle.Tensor,
) -> paddle.Tensor:
    tokens, ranks = math.prod(x.shape[:-1]), sharding.group.nranks
    plan = plan_for_owners(ids, num_experts, ranks) if sharding.mode == "expert" else plan_for_all(tokens, ranks)
    exchange = Exchange(plan, sharding.group, x, weights)
    x, weights = map(_trained_if, exchange.trained_anywhere, (x, weights))
    rows = experts(*apply_linear(exchange.spread, exchange.collect, x, weights), exchange.spread(ids))
    (y,) = apply_linear(exchange.collect, exchange.spread, rows)
    return y


def _trained_if(anywhere: bool, tensor: paddle.Tensor) -> paddle.Tensor:
    """A rank that wants no gradient for its own tokens still owes the other ranks theirs."""
    if anywhere and tensor.stop_gradient:
        tensor = tensor.detach()
        tensor.stop_gradient = False
    return tensor


def _add_bias(y: paddle.Tensor, b2: paddle.Tensor, weights: paddle.Tensor, ids: paddle.Tensor) -> paddle.Tensor:
    """Once, after the ranks' sum. So b2 is whole on every rank and trains like the router."""
    if too_empty(y):
        return y
    (b2,) = auto_cast("fused_moe", b2)
    with no_auto_cast():
        weights, ids = (tensor.reshape([-1, ids.shape[-1]]) for tensor in (weights, ids))
        shape = y.shape if paddle.in_dynamic_mode() else paddle.shape(y)
        return paddle.add_n([y, moe_combine(b2, weights, ids).reshape(shape)])
