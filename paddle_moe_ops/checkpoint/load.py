"""Makes a layer from a checkpoint's tensors."""

from typing import Any, TypeVar

import paddle

from paddle_moe_ops.checkpoint.stored_layer import StoredLayer
from paddle_moe_ops.nn import MoE
from paddle_moe_ops.nn.moe import checked_dtype
from paddle_moe_ops.quant import QuantizedWeight

_Layer = TypeVar("_Layer", bound=MoE)


class _Unallocated(paddle.nn.initializer.Initializer):
    """Random values would cost more time than loading, and more memory than a quantised layer."""

    def forward(self, *arguments: Any, **keywords: Any) -> None:
        pass


def load_layer(kind: type[_Layer], stored: StoredLayer, dtype: Any = None, k_order: str | None = None) -> _Layer:
    """On the current device."""
    dtype = stored.dtype if dtype is None else checked_dtype(dtype)
    layer = kind(**stored.checkpoint.settings, weight_attr=_Unallocated(), dtype=dtype)
    targets = layer.state_dict()
    for key, tensor in stored.read_rest(dtype).items():
        if key == "smooth_scale":
            layer._set_smooth_scale(tensor)
        else:
            _adopt(targets[key], tensor)
    for name in stored.projections:
        weight = stored.read_experts(name, dtype, k_order)
        if isinstance(weight, QuantizedWeight):
            layer._replace({name: weight})
        else:
            _adopt(targets[name], weight)
    return layer


def _adopt(target: paddle.Tensor, source: paddle.Tensor) -> None:
    target.get_tensor()._share_data_with(source.get_tensor())
