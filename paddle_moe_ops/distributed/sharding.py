"""How a layer is spread over a group, and how its routed experts then run."""

import copy
import functools
import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_moe_ops._paddle import host
from paddle_moe_ops._paddle.amp import auto_cast, no_auto_cast
from paddle_moe_ops._paddle.calls import too_empty, wanted_gradients
from paddle_moe_ops._paddle.tracing import eager_under_sot
from paddle_moe_ops.distributed import paddle_hooks, shards
from paddle_moe_ops.distributed.collectives import Group, Map, all_reduce, apply_linear
from paddle_moe_ops.distributed.exchange import Exchange, plan_for_all, plan_for_owners
from paddle_moe_ops.formats import FORMATS, GROUP_ROWS
from paddle_moe_ops.ops.arguments import choice
from paddle_moe_ops.ops.combine import moe_combine

if TYPE_CHECKING:
    from paddle_moe_ops.nn import MoE

MODES = ("expert", "tensor")
TOKENS = ("split", "replicated")
CUT_NAMES = ("w1", "w2", "b1", "smooth_scale", "b2")  # a layer's tensors that have an expert axis


class Share(NamedTuple):
    """Some intermediate channels of some experts."""

    experts: range
    channels: range

    @classmethod
    def whole(cls, layer: "MoE") -> "Share":
        return cls(range(layer.num_experts), range(layer.intermediate_size))

    @property
    def bounds(self) -> list[int]:
        """As a state_dict holds it."""
        return [self.experts.start, self.experts.stop, self.channels.start, self.channels.stop]


class Sharding:  # not a dataclass, whose methods SOT cannot call
    def __init__(self, group: Group, mode: str, tokens: str, share: Share) -> None:
        self.group, self.mode, self.tokens, self.share = group, mode, tokens, share
        self.parameters: list[paddle.Tensor] = []  # the layer's shards
        self.average: Map | None = None  # their gradients' hook, once they are prepared for training

    @classmethod
    def of(cls, layer: "MoE", group: Group | None, mode: str, tokens: str) -> "Sharding | None":
        """None for no group, or one of one rank. Every rank reaches the same verdict on bad arguments."""
        choice("mode", mode, MODES)
        choice("tokens", tokens, TOKENS)
        group = None if group is None else checked_group(group)
        if group is None:
            return None
        whole, rank, ranks = Share.whole(layer), group.rank, group.nranks
        size, what = (layer.num_experts, "experts") if mode == "expert" else (layer.intermediate_size, "channels")
        if ranks > size:
            raise ValueError(f"group has {ranks} ranks but must have at most {size}, the layer's number of {what}")
        mine = range(rank * size // ranks, (rank + 1) * size // ranks)
        return cls(
            group, mode, tokens, whole._replace(experts=mine) if mode == "expert" else whole._replace(channels=mine)
        )

    def __deepcopy__(self, memo: Any) -> "Sharding":
        """A group cannot be copied, and Paddle copies a parameter without its marks and hooks."""
        twin = copy.copy(self)
        twin._keep(copy.deepcopy(self.parameters, memo))
        return twin

    def differs_within(self, group: Group | None) -> bool:
        """Whether this group, or all ranks for None, has a rank with another share."""
        return group is None or len({*group.ranks} & {*self.group.ranks}) > 1

    @property
    def cut_names(self) -> tuple[str, ...]:
        """The layer's tensors that differ from rank to rank, where they exist."""
        return CUT_NAMES if self.mode == "expert" else CUT_NAMES[:-1]

    def check_formats(self, layer: "MoE", formats: Iterable[str]) -> None:
        """Refuse a degree at which these cannot be cut, on every rank and not just on those with a bad cut."""
        width, ranks = layer.intermediate_size, self.group.nranks
        for format in formats:
            if self.mode == "tensor" and format in FORMATS and width % (ranks * GROUP_ROWS):
                raise ValueError(
                    f"group has {ranks} ranks but must cut the {width} channels of {format} experts into equal "
                    f"multiples of {GROUP_ROWS}; use another degree, or mode='expert'"
                )

    def attach(self, layer: "MoE") -> None:
        """Make the layer expect this share. The caller has it adopt the cut tensors."""
        experts, channels = map(len, self.share)
        place, hidden = layer.router.weight.place, layer.hidden_size
        layer._shapes = {"w1": [experts, hidden, channels * (1 + layer.gated)], "w2": [experts, channels, hidden]}
        layer._set_buffer("shard_bounds", host.as_tensor(np.array(self.share.bounds, np.int32), place))
        if self.mode == "expert":
            mask = np.isin(np.arange(layer.num_experts), self.share.experts).astype(np.int32)
            layer.register_buffer("expert_mask", host.as_tensor(mask, place), persistable=False)
        layer._sharding = self
        paddle_hooks.install()
        self.mark(layer)

    def mark(self, layer: paddle.nn.Layer) -> None:
        """Take the layer's cut parameters, which may be new ones, for shards."""
        named = layer.named_parameters(include_sublayers=False)
        self._keep([parameter for name, parameter in named if name in self.cut_names])

    def average_with(self, average: Map) -> None:
        """Pass the gradients of the shards, and of any that replace them, through this."""
        self.average = average
        for parameter in self.parameters:
            _add_hook(parameter, average)

    def _keep(self, parameters: list[paddle.Tensor]) -> None:
        self.parameters = parameters
        for parameter in parameters:
            if self.average and shards.sharding_of(parameter) is not self:
                _add_hook(parameter, self.average)
            shards.mark(parameter, self)

    def run(self, layer: "MoE", x: paddle.Tensor, weights: paddle.Tensor, ids: paddle.Tensor) -> paddle.Tensor:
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
    sharding: Sharding, layer: "MoE", x: paddle.Tensor, weights: paddle.Tensor, ids: paddle.Tensor
) -> paddle.Tensor:
    if not paddle.in_dynamic_mode() and (
        sharding.tokens == "split" or wanted_gradients(x, weights, layer.w1, layer.w2)
    ):
        raise ValueError(
            "a sharded layer enters a static graph only with tokens='replicated' and no gradients; "
            "run it eagerly or under to_static(full_graph=False)"
        )
    (x,) = auto_cast("fused_moe", x)  # before it is sent
    if sharding.mode == "expert":
        experts = functools.partial(layer._run_experts, b2=layer.b2, expert_mask=layer.expert_mask)
    else:
        experts = functools.partial(layer._run_experts, b2=None)
    if sharding.tokens == "replicated":
        total = functools.partial(all_reduce, group=sharding.group)
        my_x, my_weights = apply_linear(_same, total, x, weights)
        (y,) = apply_linear(total, _same, experts(my_x, my_weights, ids))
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
