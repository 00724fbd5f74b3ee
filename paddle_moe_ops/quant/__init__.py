"""The encoders and calibration, on arrays."""

import sys

from paddle_moe_ops._paddle import host
from paddle_moe_ops.formats.weight import QuantizedWeight
from paddle_moe_ops.quant import _released
from paddle_moe_ops.quant.encoder import quantize

__all__ = ["QuantizedWeight", "quantize"]

for _name in _released.MODULES:
    sys.modules[f"{__name__}.{_name}"] = globals()[_name] = _released
sys.modules[f"{__name__}.host"] = host
