"""The routed experts' low-rank adapters."""

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops._paddle.layer import ExactBufferLayer, Unallocated
from paddle_moe_ops.nn.axes import AXES, FACTORS
from paddle_moe_ops.nn.experts import Experts
from paddle_moe_ops.nn.stored import require_fit
from paddle_moe_ops.ops.arguments import finite, flag, integer
from paddle_moe_ops.ops.fused_moe import MAX_RANK, LoRA, checked_lora

_Layer = TypeVar("_Layer", bound="TunableExperts")


class Adapters(ExactBufferLayer):
    """Holds a `LoRA`, whose factors are its parameters. They stay float32 when the layer is cast."""

    def __init__(self, factors: Sequence[paddle.Tensor], scale: float) -> None:
        super().__init__("float32", exact_parameters=True)
        self.scale = scale
        for name, factor in zip(LoRA._fields, factors, strict=False):
            setattr(self, name, self.create_parameter(factor.shape, dtype="float32", default_initializer=Unallocated()))
            host.share_memory(getattr(self, name), factor)

    @property
    def ranks(self) -> dict[str, int]:
        """By their names in `AXES`."""
        return {"rank1": self.a1.shape[-1], "rank2": self.a2.shape[-1]}

    def factors(self) -> LoRA:
        return LoRA(self.a1, self.b1, self.a2, self.b2, self.scale)

    def extra_repr(self) -> str:
        return f"rank={'/'.join(map(str, dict.fromkeys(self.ranks.values())))}, scale={self.scale:g}"


class TunableExperts(Experts):
    """Adds and removes `lora`, an `Adapters`."""

    _frozen_by_lora: Sequence[str] = ()

    def add_lora(self: _Layer, rank: int, alpha: float | None = None, *, rslora: bool = False) -> _Layer:
        """Give each routed expert low-rank adapters, freeze its own weights and biases, and return the layer.

        The float32 parameters `lora.a1`, `lora.b1`, `lora.a2` and `lora.b2` are as in `LoRA`, and at first change no
        result. Their scale is alpha / rank, or with `rslora` alpha / sqrt(rank). `alpha` is the rank by default.
        """
        scale = lora_scale(rank, alpha, rslora)
        a1, b1, a2, b2 = ([size or int(rank) for size in self._shape_without_rank(name)] for name in FACTORS)
        every_rank_has_a1 = self.sharding is not None and self.sharding.mode == "tensor"
        values = (
            _first_values(a1, self.hidden_size, 0 if every_rank_has_a1 else None),
            np.zeros(b1, np.float32),
            _first_values(a2, self.intermediate_size),
            np.zeros(b2, np.float32),
        )
        self._adopt_lora(values, scale)
        return self

    def set_lora(self, lora: LoRA) -> None:
        """Like `add_lora`, but with copies of these factors. If the layer is sharded, they are its share."""
        *factors, scale = checked_lora(lora)
        for name, factor in zip(FACTORS, factors, strict=True):
            a = factors[0] if name.endswith("1") else factors[2]
            rank = integer(f"the rank of {name}", a.shape[-1] if a.shape else 0, 1, MAX_RANK)
            require_fit(name, factor, [size or rank for size in self._shape_without_rank(name)], "float32", True)
        self._adopt_lora([host.as_array(factor).astype(np.float32) for factor in factors], scale)

    def merge_lora(self: _Layer) -> _Layer:
        """Fold the adapters into w1 and w2, remove them, thaw what they froze, and return the layer."""
        if self.lora is None:
            raise ValueError("the layer has no adapters to merge; call add_lora first")
        if format := self._formats["w1"] or self._formats["w2"]:
            raise ValueError(
                f"the experts are {format}, and rounding to its levels would lose most of an adapter's small update; "
                "keep the adapters, or merge them into the original experts and quantise those"
            )
        a1, b1, a2, b2, scale = self.lora.factors()
        host.fill(self.w1, _merged(self.w1, a1, b1, scale))
        host.fill(self.w2, _merged(self.w2, a2, b2, scale))
        self._drop_graphs()
        for name, parameter in self.named_parameters(include_sublayers=False):
            parameter.stop_gradient &= name not in self._frozen_by_lora
        del self.lora
        self.lora = None
        self._mark_shards()
        return self

    def _shape_without_rank(self, name: str) -> list[int]:
        """Of a factor that is about to be added, with 0 for its rank."""
        if self.lora is not None:
            raise ValueError("the layer already has adapters; train those, or call merge_lora first")
        return self.expert_shape(name)

    def _adopt_lora(self, factors: Sequence[np.ndarray], scale: float) -> None:
        self._drop_graphs()
        del self.lora
        self.lora = Adapters([host.as_tensor(factor, self.w1.place) for factor in factors], scale)
        own = dict(self.named_parameters(include_sublayers=False))
        self._frozen_by_lora = [name for name in AXES if name in own and not own[name].stop_gradient]
        for name in self._frozen_by_lora:
            own[name].stop_gradient = True
        self._mark_shards()


def lora_scale(rank: int, alpha: float | None, rslora: bool) -> float:
    rank = integer("rank", rank, 1, MAX_RANK)
    return (rank if alpha is None else finite("alpha", alpha)) / (math.sqrt(rank) if flag("rslora", rslora) else rank)


def _first_values(shape: list[int], inputs: int, seed: int | None = None) -> np.ndarray:
    """Of an `a`, as PEFT draws them. With no seed they follow `paddle.seed`."""
    generator = np.random.default_rng(paddle.randint(0, 2**31 - 1).item() if seed is None else seed)
    return (generator.random(shape, np.float32) * 2 - 1) * inputs**-0.5


def _merged(weight: paddle.Tensor, a: paddle.Tensor, b: paddle.Tensor, scale: float) -> np.ndarray:
    """weight + scale * a @ b, rounded once."""
    values = host.as_array(weight).copy()
    for expert, left, right in zip(values, host.as_array(a), host.as_array(b), strict=True):
        expert[...] = expert.astype(np.float32) + scale * left @ right
    return values
