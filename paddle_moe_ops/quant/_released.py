"""Stands for each module that has moved to paddle_moe_ops.formats. Programs and pickles know these names."""

# ruff: noqa: F401
from paddle_moe_ops.formats.arrays import FLOAT_TYPES, as_floats, require_finite
from paddle_moe_ops.formats.base import Format
from paddle_moe_ops.formats.bytes import EightBitFormat
from paddle_moe_ops.formats.integers import WeightOnlyFormat
from paddle_moe_ops.formats.layout import BUNDLE_RECORDS, HEADER_BYTES, K_ORDERS, CodeKind, Header, Layout
from paddle_moe_ops.formats.paddle_order import column_rows, pack_levels, paddle_qweight
from paddle_moe_ops.formats.registry import FORMATS, find_format
from paddle_moe_ops.formats.scaled import ScaledFormat
from paddle_moe_ops.formats.table import GROUP_ROWS, LAYOUT_VERSION, STRIP_COLUMNS
from paddle_moe_ops.formats.weight import QuantizedWeight, assemble
from paddle_moe_ops.formats.wint2 import code_kind, pack_local_scale, unpack_local_scale

MODULES = ("formats", "joining", "layout", "paddle_order", "scaled_layouts", "weight")
EightBitLayout = WeightOnlyLayout = Layout
join_columns, join_rows = Format.join_columns, Format.join_rows
