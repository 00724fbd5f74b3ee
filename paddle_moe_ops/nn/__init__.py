"""Layers."""

from paddle_moe_ops.nn.moe import MoE, Routing

__all__ = ["MoE", "Routing"]
