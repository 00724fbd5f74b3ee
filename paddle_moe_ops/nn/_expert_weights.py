"""The routed experts' weights of a layer, which are parameters when plain and uint8 buffers when quantised."""

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops._paddle.dtypes import dtype_name
from paddle_moe_ops._paddle.tracing import traced_whole
from paddle_moe_ops.formats import FORMATS, QuantizedWeight
from paddle_moe_ops.nn._base import ExactBufferLayer, drop_graphs_holding
from paddle_moe_ops.nn._loading import Array, fill
from paddle_moe_ops.nn._parts import Router, create_matrix
from paddle_moe_ops.quant.metric import finite_floats

if TYPE_CHECKING:
    from paddle_moe_ops.distributed.sharding import Sharding

EXPERT_WEIGHTS = ("w1", "w2")
_Weight: TypeAlias = paddle.Tensor | QuantizedWeight


class ExpertWeightsLayer(ExactBufferLayer):
    """Holds w1 and w2. The router's weight, which is never quantised, tells the layer's device."""

    router: Router
    _traced = False
    _sharding: "Sharding | None" = None

    def _create_expert_weights(
        self, w1_shape: list[int], w2_shape: list[int], attr: paddle.ParamAttr, dtype: str
    ) -> None:
        self._shapes = {"w1": w1_shape, "w2": w2_shape}
        self._formats: dict[str, str | None] = dict.fromkeys(EXPERT_WEIGHTS)
        self._op_attributes: dict[str, list[int]] = {"w1": [], "w2": []}
        self.w1 = create_matrix(self, "w1", w1_shape, attr, dtype)
        self.w2 = create_matrix(self, "w2", w2_shape, attr, dtype)
        self.smooth_scale = None

    @property
    def dtype(self) -> str:
        """The dtype of the tokens, and of every parameter but those of a router with its own `router_dtype`."""
        own = self.parameters(include_sublayers=False)
        return dtype_name(own[0]) if own else host.numpy_type(self._dtype).name

    def expert_weights(self) -> tuple[_Weight, _Weight]:
        """w1 and w2 as `fused_moe` takes them. They share the layer's memory."""
        w1, w2 = (
            QuantizedWeight(format, self._shapes[name], getattr(self, name)) if format else getattr(self, name)
            for name, format in self._formats.items()
        )
        return w1, w2

    def set_expert_weights(self, w1: _Weight, w2: _Weight, smooth_scale: paddle.Tensor | None = None) -> None:
        """Replace w1 and w2 by copies of these, quantised or not. Plain ones must have the layer's dtype.

        `smooth_scale` belongs to its w2, so the layer's earlier one is dropped in any case.
        """
        factors = self._checked_smooth_scale(smooth_scale, getattr(w2, "format", None))
        self._check_weight("w1", w1)
        self._check_weight("w2", w2)
        if w2 is self.w1:  # which is about to be overwritten
            w2 = w2.clone()
        self._set_weight("w1", w1)
        self._set_weight("w2", w2)
        self._set_smooth_scale(factors)

    def _checked_smooth_scale(self, value: Any, w2_format: str | None) -> paddle.Tensor | None:
        """A float32 [E, I] copy on the layer's device."""
        if value is None:
            return None
        host.require_array(value, "smooth_scale")
        if not (w2_format and FORMATS[w2_format].quantizes_activations):
            raise ValueError("smooth_scale is given, so w2 must be quantised to w8a8 or fp8")
        experts, width, _ = self._shapes["w2"]
        if list(value.shape) not in ([experts, width], [experts, 1, width]):
            raise ValueError(f"smooth_scale has shape {list(value.shape)} but must have shape {[experts, width]}")
        factors = finite_floats(value, "smooth_scale").astype(np.float32).reshape(experts, width)
        return host.as_tensor(factors, self.router.weight.place)

    def _set_smooth_scale(self, factors: paddle.Tensor | None) -> None:
        if factors is not None:
            self._set_buffer("smooth_scale", factors)
        elif self.smooth_scale is not None:
            self._drop_graphs()
            del self.smooth_scale
            self.smooth_scale = None

    def _check_weight(self, name: str, weight: _Weight) -> None:
        if not isinstance(weight, paddle.Tensor | QuantizedWeight):
            raise TypeError(f"{name} is a {type(weight).__name__} but must be a paddle.Tensor or a QuantizedWeight")
        if list(weight.shape) != self._shapes[name]:
            raise ValueError(f"{name} has shape {list(weight.shape)} but must have shape {self._shapes[name]}")
        if isinstance(weight, QuantizedWeight):
            weight.check_headers(name)
        elif dtype_name(weight) != self.dtype:
            raise TypeError(f"{name} is {dtype_name(weight)} but must be {self.dtype}, like the layer")

    def _set_weight(self, name: str, weight: Array | QuantizedWeight) -> None:
        """Copy in a weight that has been checked."""
        place, dtype = self.router.weight.place, self.dtype
        if isinstance(weight, QuantizedWeight):
            self._set_buffer(name, host.as_tensor(host.as_array(weight.data), place))
            self._formats[name], self._op_attributes[name] = weight.format, weight.op_attribute
            self._dtype = dtype  # for when no parameter is left to tell it
        else:
            if self._formats[name]:
                self._drop_graphs()
                zeros = paddle.nn.initializer.Constant(0)
                setattr(self, name, self.create_parameter(self._shapes[name], dtype=dtype, default_initializer=zeros))
                self._formats[name], self._op_attributes[name] = None, []
            fill(getattr(self, name), weight)
        if self._sharding:
            self._sharding.mark(self)

    def _set_buffer(self, name: str, tensor: paddle.Tensor) -> None:
        self._drop_graphs()
        super()._set_buffer(name, tensor)

    @traced_whole
    def _note_tracing(self) -> None:
        if not paddle.in_dynamic_mode():
            self._traced = True

    def _drop_graphs(self) -> None:
        """A traced graph would go on running the tensors and formats that it saw."""
        if self._traced:
            drop_graphs_holding(self.router.weight)
            self._traced = False

    def _adopt(self, name: str, value: _Weight) -> None:
        """Make a tensor of the layer take over this one's memory and shape. A parameter keeps its identity."""
        if isinstance(value, QuantizedWeight):
            self._check_weight(name, value)
            self._set_weight(name, value)
            return
        target = self.state_dict()[name]
        if not target.stop_gradient:
            target.clear_gradient(False)
        target.get_tensor()._share_data_with(value.get_tensor())

    # What DataParallel broadcasts. Buffers cannot be marked like parameters: Paddle 2's take no attributes.
    def _obtain_parameters_buffers(
        self, destination: Any = None, include_sublayers: bool = True, structured_name_prefix: str = ""
    ) -> Any:
        tensors = super()._obtain_parameters_buffers(None, include_sublayers, structured_name_prefix)
        for name in (*self._sharding.cut_names, "shard_bounds") if self._sharding else ():
            if name in self._buffers:
                tensors.pop(structured_name_prefix + name, None)
        destination = {} if destination is None else destination
        destination.update(tensors)
        return destination
