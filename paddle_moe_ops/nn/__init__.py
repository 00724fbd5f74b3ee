"""Layers."""

from paddle_moe_ops.nn.moe import MoE

__all__ = ["MoE"]
