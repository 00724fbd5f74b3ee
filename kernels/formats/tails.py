"""Reads a record's tail. It is a tuple, with a value for each of the row's `planes`."""

import triton
import triton.language as tl

from kernels.formats.layout import ROWS, STRIP


@triton.constexpr_function
def plane_count(format: int) -> int:
    return len(ROWS[format].planes)


@triton.constexpr_function
def _element(format: int, plane: int) -> tl.dtype:
    return {8: tl.uint8, 16: tl.uint16, 32: tl.int32}[ROWS[format].planes[plane]]


@triton.constexpr_function
def _first_word(format: int, plane: int) -> int:
    return sum(ROWS[format].planes[:plane]) * STRIP.value // 32


@triton.jit
def _places(tails, column, FORMAT: tl.constexpr):
    places = ()
    for i in tl.static_range(plane_count(FORMAT)):
        places += ((tails + _first_word(FORMAT, i)).to(tl.pointer_type(_element(FORMAT, i))) + column,)
    return places


@triton.jit
def own_planes(tails, column_set, four, FORMAT: tl.constexpr):
    return _places(tails, column_set * 4 + four, FORMAT)


@triton.jit
def load_planes(tails, column, live, FORMAT: tl.constexpr):
    return [tl.load(place, live).to(tl.int32) for place in _places(tails, column % STRIP, FORMAT)]


@triton.jit
def load_normaliser(weights, parameters, thread, four, strips, FORMAT: tl.constexpr):
    """The `load_constants` of formats whose column float bounds the scales."""
    return 1.0 / tl.load(parameters), thread & 3


@triton.jit
def normalised(scale, normaliser, groups_left):
    """At most 1 in magnitude. Past a strip's last group lies another strip's scale, which might overflow."""
    inverse, group = normaliser
    return tl.where(group < groups_left, scale * inverse, 0.0)
