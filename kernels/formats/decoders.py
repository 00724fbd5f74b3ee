"""Finds each format's Triton functions: the unpack.py in the folder that its row names.

A weight-only one gives the following. `column_set` and `four` are a thread's columns, as in fused_moe's decoding.py.

    decodes(row)                               whether it can
    HEADROOM                                   see windows.py
    CODE_KINDS                                 how many the header may name; each gets a loop of its own
    row_in_slot(slot, weights, FORMAT)         the row of its group that a slot of `unpack` holds
    own_tails(tails, column_set, four, FORMAT) a thread's places in a record's tail, as a tuple; `tail` has their values
    load_constants(weights, parameters, thread, four, strips, FORMAT)      what `unpack` needs, whatever the step
    group_scaling(words, tail, constants, groups_left, FORMAT, PTX)        what it needs for a whole group
    unpack(words, tail, constants, scaling, FORMAT, CODES, PTX)            a group as 32 registers of two float16
    dequantize(source, out, live, column, strips, width, FORMAT)           stores a group's exact values

If its row has a `rotation`, `unpack` gives rotated weights, and `dequantize`, of its own kind, turns them back.
One with an 8-bit operand gives only `decodes` and a `dequantize` of its own kind.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

import triton
import triton.language as tl

from kernels.codegen.declaration import Variant
from kernels.formats.layout import ROWS


def find_decoder(row: Any) -> ModuleType:
    module = importlib.import_module(f"kernels.formats.{row.decoder}.unpack")
    if not module.decodes(row):
        raise ValueError(f"{row.decoder} cannot decode {row.key}")
    return module


_MODULES = {id: find_decoder(row).__name__ for id, row in ROWS.items()}  # names: Triton copies the globals that it sees
WEIGHT_ONLY = [id for id, row in ROWS.items() if not row.operand]
EIGHT_BITS: list[Variant] = [
    dict(FORMAT=id, OPERAND=row.operand, min_arch=row.min_arch) for id, row in ROWS.items() if row.operand
]
# Formats that share a `row_in_slot` and a size unpack in one order.
_ORDER_OF = {id: (find_decoder(ROWS[id]).row_in_slot.fn.__module__, ROWS[id].words) for id in WEIGHT_ONLY}
_ORDERS = [[id for id in WEIGHT_ONLY if _ORDER_OF[id] == order] for order in dict.fromkeys(_ORDER_OF.values())]
_LAST_ORDER = tl.constexpr(len(_ORDERS) - 1)


@triton.constexpr_function
def decoder(format: int) -> ModuleType:
    return sys.modules[_MODULES[format]]


@triton.constexpr_function
def is_eight_bit(format: int) -> bool:
    return bool(ROWS[format].operand)


@triton.constexpr_function
def unit(format: int) -> float:
    """What an unpacked weight has been multiplied by."""
    return decoder(format).HEADROOM.value * 2.0**-24


@triton.constexpr_function
def _one_format(order: int) -> int:
    return _ORDERS[order][0]


@triton.constexpr_function
def _format_bits(order: int) -> int:
    return sum(1 << id for id in _ORDERS[order])


@triton.jit
def row_in_slot(slot, weights, format, ORDER: tl.constexpr):
    """For a format that is known only at run time. Start with ORDER 0."""
    if ORDER == _LAST_ORDER or (_format_bits(ORDER) >> format) & 1 != 0:
        row = decoder(_one_format(ORDER)).row_in_slot(slot, weights, _one_format(ORDER))
    else:
        row = row_in_slot(slot, weights, format, ORDER + 1)
    return row
