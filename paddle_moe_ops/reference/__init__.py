"""Plain float64 NumPy statements of every operator, for tests and benchmarks."""

from paddle_moe_ops.reference.fused_moe import fused_moe
from paddle_moe_ops.reference.gradients import fused_moe_grad, route_grad
from paddle_moe_ops.reference.route import route

__all__ = ["fused_moe", "fused_moe_grad", "route", "route_grad"]
