"""Quantised weights and their formats. A format is its rows in table.py, and the module that they name."""

from paddle_moe_ops.formats.arrays import FLOAT_TYPES, as_floats
from paddle_moe_ops.formats.base import Format
from paddle_moe_ops.formats.layout import K_ORDERS
from paddle_moe_ops.formats.registry import FORMATS, find_format
from paddle_moe_ops.formats.table import GROUP_ROWS
from paddle_moe_ops.formats.weight import QuantizedWeight, assemble

__all__ = [
    "FLOAT_TYPES",
    "FORMATS",
    "GROUP_ROWS",
    "K_ORDERS",
    "Format",
    "QuantizedWeight",
    "as_floats",
    "assemble",
    "find_format",
]
