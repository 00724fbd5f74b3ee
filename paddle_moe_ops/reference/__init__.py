"""Plain float64 NumPy statements of every operator, for tests and benchmarks."""

from paddle_moe_ops.reference.combine import moe_combine, moe_combine_grad
from paddle_moe_ops.reference.dot_interaction import dot_interaction, dot_interaction_grad
from paddle_moe_ops.reference.fused_moe import fused_moe
from paddle_moe_ops.reference.gate_dispatch import moe_gate_dispatch, moe_gate_dispatch_grad
from paddle_moe_ops.reference.gradients import fused_moe_grad, route_grad
from paddle_moe_ops.reference.index_fill import index_fill, index_fill_grad
from paddle_moe_ops.reference.local_ids import local_ids
from paddle_moe_ops.reference.losses import load_balancing_loss, router_z_loss
from paddle_moe_ops.reference.route import route
from paddle_moe_ops.reference.sorting import moe_sorting

__all__ = [
    "dot_interaction",
    "dot_interaction_grad",
    "fused_moe",
    "fused_moe_grad",
    "index_fill",
    "index_fill_grad",
    "load_balancing_loss",
    "local_ids",
    "moe_combine",
    "moe_combine_grad",
    "moe_gate_dispatch",
    "moe_gate_dispatch_grad",
    "moe_sorting",
    "route",
    "route_grad",
    "router_z_loss",
]
