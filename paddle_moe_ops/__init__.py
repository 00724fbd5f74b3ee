"""Fast Mixture-of-Experts operators for PaddlePaddle."""

from paddle_moe_ops.quant import QuantizedWeight

__all__ = ["QuantizedWeight"]
