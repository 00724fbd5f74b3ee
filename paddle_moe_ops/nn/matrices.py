"""What the routed experts and the shared one have in common: a w1 and a w2, each plain or quantised."""

from collections.abc import Callable, Mapping
from functools import partial
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops._paddle.dtypes import dtype_name
from paddle_moe_ops._paddle.layer import ExactBufferLayer
from paddle_moe_ops._paddle.load_hook import guard_companions
from paddle_moe_ops.formats import QuantizedWeight
from paddle_moe_ops.nn.axes import COMPANIONS, QUANTIZABLE
from paddle_moe_ops.nn.row_order import checked_order
from paddle_moe_ops.nn.stored import require_fit, stored_weight
from paddle_moe_ops.ops.activations import Activation

Weight: TypeAlias = paddle.Tensor | QuantizedWeight
Loaders = dict[str, Callable[[], None]]


class ExpertMatrices(ExactBufferLayer):
    """A plain weight is a parameter, which a subclass creates. A quantised one is a uint8 buffer."""

    def __init__(self, activation: str | Activation, dtype: str) -> None:
        super().__init__(dtype=dtype)
        self.activation, self.row_order = activation, None
        self._shapes: dict[str, list[int]] = {}  # of the plain tensors
        self._formats: dict[str, str | None] = dict.fromkeys(QUANTIZABLE)
        self._op_attributes: dict[str, list[int]] = {name: [] for name in QUANTIZABLE}

    @property
    def dtype(self) -> str:
        """The dtype of the tokens, and of every parameter but those of a router with its own `router_dtype`."""
        own = self.parameters(include_sublayers=False)
        return dtype_name(own[0]) if own else host.numpy_type(self._dtype).name

    def expert_weights(self) -> tuple[Weight, Weight]:
        """w1 and w2, as `fused_moe` takes them. They share the layer's memory."""
        return self._weight("w1"), self._weight("w2")

    def op_formats(self) -> tuple[list[int], list[int]]:
        """Those of w1 and w2, as the ops take them. Call it in each forward pass, so that a graph can be dropped."""
        self._note_tracing()
        return self._op_attributes["w1"], self._op_attributes["w2"]

    def expert_loaders(self, state: Mapping[str, Any], prefix: str) -> Loaders:
        """For each tensor in `state` that may change the layer's form, a function that loads it and cannot refuse."""
        loaders: Loaders = {}
        for name in (name for name in QUANTIZABLE if name in state):
            value = state[name]
            if dtype_name(value) == "uint8":
                value = stored_weight(prefix + name, value, self._stack_shape(name))
            else:
                require_fit(f"{prefix}{name} in the state_dict", value, self._shapes[name], self.dtype)
            loaders[name] = partial(self._load_weight, name, value, state)
        if "row_order" in state:
            quantized, shape = self._format_after("w1", state), self._shapes["row_order"]
            order = checked_order(f"{prefix}row_order in the state_dict", state["row_order"], quantized, shape)
            loaders["row_order"] = partial(self._load_companion, "row_order", order)
        return loaders

    def has_room_for(self, name: str, value: host.Array) -> bool:
        """Whether a tensor that may change the layer's form has a shape that it could load."""
        if name not in QUANTIZABLE or dtype_name(value) != "uint8":
            return list(value.shape) == self._shapes[name]
        try:
            return bool(stored_weight(name, value, self._stack_shape(name)))
        except ValueError:
            return False

    def _stack_shape(self, name: str) -> list[int]:
        """A quantised weight has an expert axis, even where the plain one has none."""
        return [1, *self._shapes[name]][-3:]

    def _format_after(self, name: str, state: Mapping[str, Any]) -> str | None:
        """That of the weight once `state`, which has been checked, is loaded."""
        if name not in state:
            return self._formats[name]
        quantized = dtype_name(state[name]) == "uint8"
        return stored_weight(name, state[name], self._stack_shape(name)).format if quantized else None

    def _weight(self, name: str) -> Weight:
        format, tensor = self._formats.get(name), attrgetter(name)(self)
        return QuantizedWeight(format, self._stack_shape(name), tensor) if format else tensor

    def _adopt(self, name: str, weight: Weight) -> None:
        if isinstance(weight, QuantizedWeight):
            self._set_quantized(name, weight, host.contiguous(weight.data).detach())
        else:
            host.share_memory(self._plain(name), weight)

    def _copy_in(self, name: str, weight: host.Array | QuantizedWeight) -> None:
        if isinstance(weight, QuantizedWeight):
            self._set_quantized(name, weight, host.as_tensor(host.as_array(weight.data), self.w1.place))
        else:
            host.fill(self._plain(name), weight)

    def _set_quantized(self, name: str, weight: QuantizedWeight, data: paddle.Tensor) -> None:
        self._dtype = self.dtype  # for when no parameter is left to tell it
        self._set_buffer(name, data)
        self._formats[name], self._op_attributes[name] = weight.format, weight.op_attribute
        guard_companions()

    def _plain(self, name: str) -> paddle.Tensor:
        """The parameter of this name, which replaces any quantised weight."""
        if self._formats.get(name):
            self._drop_graphs()
            zeros = paddle.nn.initializer.Constant(0)
            setattr(self, name, self.create_parameter(self._shapes[name], dtype=self.dtype, default_initializer=zeros))
            self._formats[name], self._op_attributes[name] = None, []
        return attrgetter(name)(self)

    def _set_companion(self, name: str, values: np.ndarray | None) -> None:
        if values is not None or getattr(self, name, None) is not None:
            self._set_buffer(name, None if values is None else host.as_tensor(values, self.w1.place))

    # These two keep a tensor's memory where they can, since a CUDA graph may hold it.
    def _load_weight(self, name: str, value: host.Array | QuantizedWeight, state: Mapping[str, Any]) -> None:
        if isinstance(value, QuantizedWeight) and value.op_attribute == self._op_attributes[name]:
            host.fill(getattr(self, name), value.data)
        else:
            self._copy_in(name, value)
        if COMPANIONS[name] not in state:
            self._set_companion(COMPANIONS[name], None)

    def _load_companion(self, name: str, values: np.ndarray | None) -> None:
        if getattr(self, name) is None:
            self._set_companion(name, values)
        else:
            host.fill(getattr(self, name), values)
