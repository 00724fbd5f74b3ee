"""Triton functions that any kernel may need."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def follow_previous_kernel(HOPPER: tl.constexpr):
    """Wait for the stream's previous kernel, then let the next one start. Every program must, before it writes.

    As all our kernels do this, a kernel that follows one of ours may read anything older than that one beforehand.
    After an `early` shrink_kernel.py, it may read only what that one could.
    """
    if HOPPER:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def present(pointer):
    return pointer.to(tl.int64) != 0


@triton.jit
def prefetch(pointer, size, mask, HOPPER: tl.constexpr):
    """Start bringing `size` bytes, a multiple of 16, into L2."""
    if HOPPER:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.s32 p, $3, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
            "=r,l,r,r",
            [pointer.to(tl.int64), size, mask.to(tl.int32)],
            tl.int32,
            False,
            1,
        )
