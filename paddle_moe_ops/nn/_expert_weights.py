"""The routed experts' weights of a layer, which are parameters when plain and uint8 buffers when quantised."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import paddle

from paddle_moe_ops.nn._base import ExactBufferLayer
from paddle_moe_ops.nn._parts import Router, create_matrix
from paddle_moe_ops.ops._arguments import dtype_name
from paddle_moe_ops.quant import QuantizedWeight, host
from paddle_moe_ops.quant.formats import FORMATS, EightBitFormat
from paddle_moe_ops.quant.metric import finite_floats

if TYPE_CHECKING:
    from paddle_moe_ops.distributed.sharding import Sharding

_EXPERT_WEIGHTS = ("w1", "w2")
_Weight: TypeAlias = paddle.Tensor | QuantizedWeight


class ExpertWeightsLayer(ExactBufferLayer):
    """Holds w1 and w2. The router's weight, which is never quantised, tells the layer's device."""

    router: Router
    _sharding: "Sharding | None" = None

    def _create_expert_weights(
        self, w1_shape: list[int], w2_shape: list[int], attr: paddle.ParamAttr, dtype: str
    ) -> None:
        self._shapes = {"w1": w1_shape, "w2": w2_shape}
        self._formats: dict[str, str | None] = dict.fromkeys(_EXPERT_WEIGHTS)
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
        self._replace({"w1": w1, "w2": w2})
        self._set_smooth_scale(factors)

    def _checked_smooth_scale(self, value: Any, w2_format: str | None) -> paddle.Tensor | None:
        """A float32 [E, I] copy on the layer's device."""
        if value is None:
            return None
        host.require_array(value, "smooth_scale")
        if not isinstance(FORMATS.get(w2_format or ""), EightBitFormat):
            raise ValueError("smooth_scale is given, so w2 must be quantised to w8a8 or fp8")
        experts, width, _ = self._shapes["w2"]
        if list(value.shape) not in ([experts, width], [experts, 1, width]):
            raise ValueError(f"smooth_scale has shape {list(value.shape)} but must have shape {[experts, width]}")
        factors = finite_floats(value, "smooth_scale").astype(np.float32).reshape(experts, width)
        return host.as_tensor(factors, self.router.weight.place)

    def _set_smooth_scale(self, factors: paddle.Tensor | None) -> None:
        if factors is None:
            del self.smooth_scale
            self.smooth_scale = None
        else:
            self._set_buffer("smooth_scale", factors)

    def _replace(self, weights: dict[str, _Weight]) -> None:
        place, dtype = self.router.weight.place, self.dtype
        for name, weight in weights.items():
            if not isinstance(weight, paddle.Tensor | QuantizedWeight):
                raise TypeError(f"{name} is a {type(weight).__name__} but must be a paddle.Tensor or a QuantizedWeight")
            if list(weight.shape) != self._shapes[name]:
                raise ValueError(f"{name} has shape {list(weight.shape)} but must have shape {self._shapes[name]}")
            if isinstance(weight, paddle.Tensor) and dtype_name(weight) != dtype:
                raise TypeError(f"{name} is {dtype_name(weight)} but must be {dtype}, like the layer")
        for name, weight in weights.items():
            if isinstance(weight, QuantizedWeight):
                self._set_buffer(name, host.as_tensor(host.as_array(weight.data), place))
                self._formats[name], self._op_attributes[name] = weight.format, weight.op_attribute
                continue
            if self._formats[name]:
                zeros = paddle.nn.initializer.Constant(0)
                setattr(self, name, self.create_parameter(weight.shape, dtype=dtype, default_initializer=zeros))
                self._formats[name], self._op_attributes[name] = None, []
            with paddle.no_grad():
                getattr(self, name).copy_(host.as_tensor(host.as_array(weight), place), True)
        if self._sharding:
            self._sharding.mark(self)

    def _adopt(self, name: str, value: _Weight) -> None:
        """Make a tensor of the layer take over this one's memory and shape. A parameter keeps its identity."""
        if isinstance(value, QuantizedWeight):
            self._replace({name: value})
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

    def _require_same_share(self, find: Callable[[str], Any]) -> None:
        """Paddle would load another rank's experts without a word, and skip a whole layer's with a warning."""
        incoming, own = find("shard_bounds"), self._sharding and self._sharding.share.bounds
        incoming = None if incoming is None else host.as_array(incoming).tolist()
        if incoming != own and any(find(name) is not None for name in _EXPERT_WEIGHTS):
            theirs, ours = (f"the shard {bounds}" if bounds else "a whole layer" for bounds in (incoming, own))
            raise ValueError(
                f"the state_dict holds {theirs} but this is {ours}; load it with distributed.set_state_dicts"
            )

    def _before_loading(self, find: Callable[[str], Any]) -> None:
        """Take the form of the incoming weights, so that a quantised model loads without being quantised again."""
        self._require_same_share(find)
        changed: dict[str, _Weight] = {}
        for name in _EXPERT_WEIGHTS:
            value = find(name)
            if isinstance(value, np.ndarray) and (value.dtype == np.uint8 or self._formats[name]):
                value = host.as_tensor(value, paddle.CPUPlace())
            if not isinstance(value, paddle.Tensor):
                continue
            if dtype_name(value) == "uint8":
                weight = stored_weight(name, value, self._shapes[name])
                if weight.op_attribute != self._op_attributes[name]:
                    changed[name] = weight
            elif self._formats[name]:
                changed[name] = value
        w2_format = getattr(changed["w2"], "format", None) if "w2" in changed else self._formats["w2"]
        factors = self._checked_smooth_scale(find("smooth_scale"), w2_format)
        self._replace(changed)
        # One that stays keeps its memory, which a traced graph may hold.
        if (factors is None) != (self.smooth_scale is None) and (factors is not None or find("w2") is not None):
            self._set_smooth_scale(factors)


def stored_weight(name: str, data: paddle.Tensor, shape: list[int]) -> QuantizedWeight:
    """The weight whose bytes a state_dict holds; their header names the format."""
    for format in FORMATS:
        try:
            weight = QuantizedWeight(format, shape, data)
            if weight.k_order:  # reads and checks the header
                return weight
        except ValueError:
            continue
    raise ValueError(
        f"{name} in the state_dict is uint8 of shape {list(data.shape)} but must be a quantised weight of shape "
        f"{shape}, in a format and layout that this version of paddle_moe_ops reads"
    )
