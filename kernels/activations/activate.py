"""Chooses an activation's function at run time: a uniform branch is cheaper than a cubin for each."""

import triton
import triton.language as tl

from kernels.activations import functions
from kernels.codegen.tables import activations

_KINDS = list(activations.KINDS.values())
_LAST = tl.constexpr(len(_KINDS) - 1)
# A kernel takes these, and passes them on as one tuple.
ARGUMENTS = dict(activation="i32", parameter_a="fp32", parameter_b="fp32")


@triton.constexpr_function
def _id(place: int) -> int:
    return _KINDS[place].id


@triton.constexpr_function
def _function(place: int):
    return getattr(functions, _KINDS[place].name)


@triton.jit
def _chosen(activation, gate, up, PLACE: tl.constexpr):
    kind, parameters = activation[0], activation[1:]
    if PLACE == _LAST or kind == _id(PLACE):  # the op has checked that it is one of them
        value, gate_slope, up_slope = _function(PLACE)(gate, up, parameters)
    else:
        value, gate_slope, up_slope = _chosen(activation, gate, up, PLACE + 1)
    return value, gate_slope, up_slope


@triton.jit
def activate_with_slopes(activation, gate, up):
    """The value, and its derivatives by the gate and by `up`, which is 1.0 where there is no gate."""
    return _chosen(activation, gate, up, 0)


@triton.jit
def activate(activation, gate, up):
    return _chosen(activation, gate, up, 0)[0]  # the compiler drops the slopes
