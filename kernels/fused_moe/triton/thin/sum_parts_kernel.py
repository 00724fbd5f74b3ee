"""Sums float32 arrays in order, and rounds the result. With one part it is a cast."""

import triton
import triton.language as tl

from kernels.codegen.declaration import Kernel, variants
from kernels.common.gpu.device_functions import follow_previous_kernel

AT_ONCE = tl.constexpr(8)  # parts whose loads are in flight together


@triton.jit
def sum_parts(
    source,  # [parts, size]
    out,  # [size]
    parts, size,
    BLOCK_N: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    place = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    follow_previous_kernel(HOPPER)
    total = tl.load(source + place, place < size)
    for first in range(1, parts, AT_ONCE):
        for i in tl.static_range(AT_ONCE):
            total += tl.load(source + (first + i) * size + place, (place < size) & (first + i < parts), other=0.0)
    tl.store(out + place, total, place < size)


KERNEL = Kernel(
    sum_parts,
    arguments=dict(source="*fp32%16?", out="*DTYPE%16?", parts="i32", size="i64%8?"),
    variants=variants(DTYPE=["fp32", "fp16", "bf16"], ALIGNED=[True, False], BLOCK_N=[1024], num_warps=[4]),
    keys=["DTYPE", "ALIGNED"],
    grid=["CeilDiv(size, BLOCK_N)"],
)
