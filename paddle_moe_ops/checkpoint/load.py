"""Makes a layer from a checkpoint's tensors."""

from typing import Any, TypeVar

import paddle

from paddle_moe_ops.checkpoint.stored_layer import WHOLE, Share, StoredLayer
from paddle_moe_ops.distributed.sharding import Sharding
from paddle_moe_ops.nn import MoE
from paddle_moe_ops.nn.moe import checked_dtype

_Layer = TypeVar("_Layer", bound=MoE)


class _Unallocated(paddle.nn.initializer.Initializer):
    """Random values would cost more time than loading, and more memory than a quantised layer."""

    def forward(self, *arguments: Any, **keywords: Any) -> None:
        pass


def load_layer(
    kind: type[_Layer],
    stored: StoredLayer,
    dtype: Any = None,
    k_order: str | None = None,
    group: Any = None,
    mode: str = "expert",
    tokens: str = "split",
) -> _Layer:
    """On the current device; whole if there is no group."""
    dtype = stored.dtype if dtype is None else checked_dtype(dtype)
    settings = dict(stored.checkpoint.settings)
    if router_dtype := stored.router_dtype(dtype):  # left out unless needed: a subclass may not take it
        settings["router_dtype"] = router_dtype
    layer = kind(**settings, weight_attr=_Unallocated(), dtype=dtype)
    sharding = Sharding.of(layer, group, mode, tokens)
    share = Share(*sharding.share) if sharding else WHOLE
    for key, tensor in stored.read_rest(dtype, share).items():
        if key == "smooth_scale":
            layer._set_smooth_scale(tensor)
        else:
            layer._adopt(key, tensor)
    if sharding:
        sharding.check_formats(layer, stored.encodings)
        sharding.attach(layer)
    for name in stored.projections:
        layer._adopt(name, stored.read_experts(name, dtype, k_order, share))
    return layer
