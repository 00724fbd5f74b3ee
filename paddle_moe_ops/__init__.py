"""Fast Mixture-of-Experts operators for PaddlePaddle."""

from paddle_moe_ops import nn
from paddle_moe_ops._library import cpu_threads
from paddle_moe_ops.ops.fused_moe import fused_moe
from paddle_moe_ops.ops.losses import load_balancing_loss, router_z_loss
from paddle_moe_ops.ops.route import route
from paddle_moe_ops.quant import QuantizedWeight, quantize

__all__ = [
    "QuantizedWeight",
    "cpu_threads",
    "fused_moe",
    "load_balancing_loss",
    "nn",
    "quantize",
    "route",
    "router_z_loss",
]
