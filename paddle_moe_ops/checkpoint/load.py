"""Makes a layer from a checkpoint's tensors."""

import warnings
from typing import Any, TypeVar

from paddle_moe_ops.checkpoint.stored_layer import WHOLE, Share, StoredLayer
from paddle_moe_ops.distributed.sharding import Sharding
from paddle_moe_ops.nn import MoE, axes
from paddle_moe_ops.nn.moe import checked_dtype

_Layer = TypeVar("_Layer", bound=MoE)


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
    whole = axes.Share(range(settings["num_experts"]), range(settings["intermediate_size"]))
    sharding = Sharding.of(whole, group, mode, tokens)
    share = Share(*sharding.share) if sharding else WHOLE
    if sharding:
        sharding.check_formats(whole, stored.routed.formats.values())
    for kind_of_expert, pair in (("routed", stored.routed), ("shared", stored.shared)):
        for reason in set(pair.obstacles.values()) if pair else ():
            expanded = f"some quantised weights of the {kind_of_expert} experts are expanded to {dtype}"
            warnings.warn(f"{stored.checkpoint.source.folder}: {expanded}, since {reason}", stacklevel=1)
    weights = stored.read_rest(dtype, share) | stored.read_shared(dtype)
    weights |= {name: stored.read_experts(name, dtype, k_order, share) for name in stored.projections}
    return kind.from_weights(weights, **settings, dtype=dtype, sharding=sharding)
