"""Plain float64 NumPy statements of every operator, for tests and benchmarks."""

from paddle_moe_ops.reference.fused_moe import fused_moe
from paddle_moe_ops.reference.gradients import fused_moe_grad, route_grad
from paddle_moe_ops.reference.losses import load_balancing_loss, router_z_loss
from paddle_moe_ops.reference.route import route

__all__ = ["fused_moe", "fused_moe_grad", "load_balancing_loss", "route", "route_grad", "router_z_loss"]
