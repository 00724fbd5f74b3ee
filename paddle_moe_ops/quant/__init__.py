"""Quantised expert weights: their formats, their stored layout and the encoders."""

from paddle_moe_ops.quant.encoder import quantize
from paddle_moe_ops.quant.weight import QuantizedWeight

__all__ = ["QuantizedWeight", "quantize"]
