"""What follows the first GEMM, whichever kernel made its sums: the bias, keeping the pre-activation, the activation."""

import triton
import triton.language as tl

from kernels.activations.activate import activate
from kernels.common.gpu.device_functions import present

MAX_SPLITS = tl.constexpr(4)


@triton.jit
def sum_splits(parts, split_stride, splits, mask):
    total = tl.load(parts, mask, other=0.0).to(tl.float32)
    if parts.dtype.element_ty == tl.float32:  # 16-bit sums are never split
        for split in tl.static_range(1, MAX_SPLITS):  # unrolled, so that all the loads are in flight together
            total += tl.load(parts + split * split_stride, mask & (split < splits), other=0.0)
    return total


@triton.jit
def keep_by_pointer(layer, place, column, gate, up):
    """A `keep` whose place is the sorted rows, and which elements exist."""
    _, preactivation, width, gated, _ = layer
    row, live = place
    kept = preactivation + row * (1 + gated) * width + column
    tl.store(kept, gate, live)
    if gated:
        tl.store(kept + width, up, live)


@triton.jit
def epilogue(layer, expert, column, gate, up, keep: tl.constexpr, place):
    """Gives the activation, and `up` with its bias. Without a gate, `up` may be anything of the gate's type.

    `layer` is (bias, preactivation, width, gated, activation), where either pointer may be null.
    keep(layer, place, column, gate, up) stores the pre-activation.
    """
    bias, preactivation, width, gated, activation = layer
    if present(bias):
        bias_row = bias + expert.to(tl.int64) * (1 + gated) * width + column
        gate += tl.load(bias_row, column < width, other=0.0).to(tl.float32)
        if gated:
            up += tl.load(bias_row + width, column < width, other=0.0).to(tl.float32)
    if present(preactivation):
        keep(layer, place, column, gate, up)
    return activate(activation, gate, tl.where(gated != 0, up, 1.0)), up
