"""What the thin products share."""

import triton
import triton.language as tl

from kernels.common.gpu.device_functions import present
from kernels.fused_moe.triton.pairs import looked_up, read_tile

# With null `ids` there is no routing: one tile holds all `tile_rows` tokens, and one matrix serves them.
ROUTING = dict(order="*i32", tiles="*i32%16", ids="*i32", wide_ids="i32", experts="i32", tile_rows="i32")
ROW_PROGRAMS = "max_tiles * CeilDiv(tile_rows, BLOCK_M)"
RANK_STEP = tl.constexpr(16)  # the least depth or width of a product on the tensor cores


@triton.jit
def find_rows(tiles, ids, wide_ids, experts, tile_rows, BLOCK_M: tl.constexpr):
    """This program's expert, first sorted row and number of rows, which may be 0 or less."""
    pieces = tl.cdiv(tile_rows, BLOCK_M)
    expert, first_row, rows = tl.zeros_like(pieces), tl.zeros_like(pieces), tile_rows
    if present(ids):
        expert, first_row, rows = read_tile(tiles, tl.program_id(0) // pieces, ids, wide_ids, experts)
    skipped = tl.program_id(0) % pieces * BLOCK_M
    return expert.to(tl.int64), first_row + skipped, rows - skipped


@triton.jit
def source_rows(order, row, top_k):
    """Where these sorted rows lie in a source that has a row for each token or, if top_k is 0, for each of them."""
    return tl.where(top_k > 0, looked_up(order, row) // tl.maximum(top_k, 1), row).to(tl.int64)


@triton.jit
def dot(a, b, total, layer_tensor):
    """As exact as float32. Only a float32 layer goes without the tensor cores, as in its other products."""
    if a.dtype == b.dtype and a.dtype != tl.float32:
        return tl.dot(a, b, total)
    else:
        PRECISION: tl.constexpr = "ieee" if layer_tensor.dtype.element_ty == tl.float32 else "tf32x3"
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision=PRECISION)


@triton.jit
def low_rank_product(lows, live, matrices, stored, rank_stride, rank, layer_tensor):
    """The product of the rows that start at `lows`, a column of pointers, and the columns that start at `matrices`."""
    total = tl.zeros((lows.shape[0], matrices.shape[1]), tl.float32)
    for first in range(0, rank, RANK_STEP):
        step = first + tl.arange(0, RANK_STEP)
        left = tl.load(lows + step[None, :], live & (step < rank)[None, :], other=0.0)
        right = tl.load(matrices + step[:, None] * rank_stride, (step < rank)[:, None] & stored, other=0.0)
        total = dot(left, right, total, layer_tensor)
    return total
