"""Finishes what `up` has left of a first product that has an adapter: adds its second half, and activates."""

import triton
import triton.language as tl

from kernels.activations.activate import ARGUMENTS, activate
from kernels.codegen.declaration import Kernel, variants
from kernels.common.gpu.device_functions import follow_previous_kernel
from kernels.fused_moe.triton.thin import parts


@triton.jit
def adapt(
    lows,  # [sorted rows, rank]
    matrices,  # [experts, rank, width, or twice that if gated]
    sums,  # [sorted rows, as matrices]; it is updated if `keeps`
    hidden,  # [sorted rows, width]
    tiles, ids, wide_ids, experts, tile_rows, rank, keeps, width, gated, activation, parameter_a, parameter_b,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    LAYER: tl.constexpr = hidden.dtype.element_ty
    expert, first_row, rows, column = parts.find_work(tiles, ids, wide_ids, experts, tile_rows, width, BLOCK_M, BLOCK_N)
    if rows <= 0:
        follow_previous_kernel(HOPPER)
        return
    exists, row = tl.arange(0, BLOCK_M)[:, None] < rows, (first_row + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
    column, columns = column[None, :], (1 + gated) * width
    stored = column < width
    sums, lows = sums + row * columns + column, lows + row * rank
    matrices += expert * rank * columns + column
    for_gate = parts.open_matrix(matrices, stored, columns, rank, 16)
    for_up = parts.open_matrix(matrices + width, stored & (gated != 0), columns, rank, 16)
    follow_previous_kernel(HOPPER)
    live = exists & stored
    gate, up = tl.load(sums, live, other=0.0), tl.load(sums + width, live & (gated != 0), other=0.0)
    gate += parts.low_rank_product(lows, exists, for_gate, rank, LAYER)
    up += parts.low_rank_product(lows, exists, for_up, rank, LAYER)
    if keeps:
        tl.store(sums, gate, live)
        tl.store(sums + width, up, live & (gated != 0))
    values = activate((activation, parameter_a, parameter_b), gate, tl.where(gated != 0, up, 1.0))
    tl.store(hidden + row * width + column, values, live)


KERNEL = Kernel(
    adapt,
    arguments=dict(
        lows="*fp32%16?", matrices="*fp32%16?", sums="*DTYPE%16?", hidden="*DTYPE%16", **parts.ROUTING, rank="i32",
        keeps="i32", width="i32%8?", gated="i32", **ARGUMENTS,
    ),
    variants=[
        *variants(DTYPE=["fp32", "fp16", "bf16"], ALIGNED=[True, False], BLOCK_M=[16], BLOCK_N=[32], num_warps=[1]),
        *variants(DTYPE=["fp16", "bf16"], ALIGNED=[True], BLOCK_M=[64], BLOCK_N=[64], num_warps=[4]),
    ],
    options=dict(num_stages=1),
    keys=["DTYPE", "ALIGNED", "BLOCK_M"],
    grid=[parts.grid("width")],
    launch_arguments=["max_tiles"],
)  # fmt: skip
