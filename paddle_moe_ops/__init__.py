"""Fast Mixture-of-Experts operators for PaddlePaddle."""

from paddle_moe_ops import _paddle, compat, distributed, nn  # noqa: F401
from paddle_moe_ops._paddle.library import cpu_threads
from paddle_moe_ops.formats import QuantizedWeight
from paddle_moe_ops.integrations.loading import load_patched
from paddle_moe_ops.integrations.paddleformers import patch
from paddle_moe_ops.model import load
from paddle_moe_ops.ops.activations import Activation
from paddle_moe_ops.ops.combine import moe_combine
from paddle_moe_ops.ops.dot_interaction import dot_interaction
from paddle_moe_ops.ops.fused_moe import LoRA, fused_moe
from paddle_moe_ops.ops.gate_dispatch import moe_gate_dispatch
from paddle_moe_ops.ops.index_fill import index_fill, index_fill_
from paddle_moe_ops.ops.losses import load_balancing_loss, router_z_loss
from paddle_moe_ops.ops.route import route
from paddle_moe_ops.ops.sorting import moe_sorting
from paddle_moe_ops.quant import quantize

__all__ = [
    "Activation",
    "LoRA",
    "QuantizedWeight",
    "compat",
    "cpu_threads",
    "distributed",
    "dot_interaction",
    "fused_moe",
    "index_fill",
    "index_fill_",
    "load",
    "load_balancing_loss",
    "load_patched",
    "moe_combine",
    "moe_gate_dispatch",
    "moe_sorting",
    "nn",
    "patch",
    "quantize",
    "route",
    "router_z_loss",
]
