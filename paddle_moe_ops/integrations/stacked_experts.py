"""Experts held as `fused_moe` takes them, which still save and load under the keys and layouts that they came from."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import paddle
from paddle.base.framework import EagerParamBase

from paddle_moe_ops.nn._base import load_in_progress
from paddle_moe_ops.ops.fused_moe import fused_moe


@dataclass(frozen=True)
class Source:
    """Where a tensor of the original state_dict lies in a stacked parameter."""

    parameter: str
    index: tuple[Any, ...] = (...,)
    interleaved: bool = False  # gate and up columns alternate in the original

    def read(self, stacked: paddle.Tensor) -> paddle.Tensor:
        """A view, or else a copy on the host: experts are most of a model, so the device may not hold two sets."""
        part = stacked.detach()[self.index]
        if self.interleaved:
            return paddle.stack(part.chunk(2, -1), -1).flatten(-2).cpu()
        return part if part.is_contiguous() else part.contiguous().cpu()  # safetensors would ignore the strides

    def write(self, stacked: paddle.Tensor, original: paddle.Tensor) -> None:
        with paddle.no_grad():
            stacked[self.index] = halves(original) if self.interleaved else original


def halves(interleaved: paddle.Tensor) -> paddle.Tensor:
    return paddle.concat([interleaved[..., ::2], interleaved[..., 1::2]], -1)


class _Destination:
    """Stands for one original tensor in set_state_dict, which might replace a view's memory rather than fill it."""

    def __init__(self, name: str, stacked: paddle.Tensor, source: Source) -> None:
        self.name, self.stacked, self.source = name, stacked, source
        self.shape = stacked.detach()[source.index].shape

    def set_value(self, value: Any) -> None:
        original = paddle.empty(self.shape, self.stacked.dtype)
        original.set_value(value)  # for its checks and conversions
        self.source.write(self.stacked, original.to(self.stacked.place))


class StackedExperts(paddle.nn.Layer):
    """Its parameters are w1 and w2, and w1_bias and w2_bias where there are any. Trainers look for "bias" in names."""

    def __init__(
        self, stacks: Mapping[str, paddle.Tensor], sources: Mapping[str, Source], activation: str, dense_weights: bool
    ) -> None:
        """With `dense_weights`, forward gets a weight for every expert, not only for the chosen ones."""
        super().__init__()
        self.sources, self.activation, self.dense_weights = dict(sources), activation, dense_weights
        self.w1_bias = self.w2_bias = None
        for name, stack in stacks.items():
            name_of_tensor = paddle.utils.unique_name.generate(f"{self.full_name()}.{name}")
            trainable = not stack.stop_gradient
            setattr(self, name, EagerParamBase.from_tensor(stack.detach(), name=name_of_tensor, trainable=trainable))
            getattr(self, name).stop_gradient = not trainable

    def forward(
        self, hidden_states: paddle.Tensor, router_indices: paddle.Tensor, routing_weights: paddle.Tensor
    ) -> paddle.Tensor:
        if self.dense_weights:
            routing_weights = routing_weights.astype("float32").take_along_axis(router_indices.detach(), -1, False)
        tokens = hidden_states.reshape([-1, hidden_states.shape[-1]])
        biases = {"b1": self.w1_bias, "b2": self.w2_bias}
        y = fused_moe(tokens, self.w1, self.w2, routing_weights, router_indices, activation=self.activation, **biases)
        return y.reshape(hidden_states.shape)

    # A parent layer calls this, never a child's state_dict or set_state_dict.
    def _state_dict_impl(
        self,
        destination: Any = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        include_non_persistable_buffer: bool = False,
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        if include_non_persistable_buffer:  # to_static, which needs the parameters themselves
            return super()._state_dict_impl(
                destination, include_sublayers, structured_name_prefix, True, *arguments, **keywords
            )
        destination = OrderedDict() if destination is None else destination
        loading = load_in_progress() is not None
        for key, source in self.sources.items():
            name, stacked = structured_name_prefix + key, getattr(self, source.parameter)
            destination[name] = _Destination(name, stacked, source) if loading else source.read(stacked)
        return destination
