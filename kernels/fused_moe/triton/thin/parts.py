"""What the thin products share."""

import triton
import triton.language as tl

from kernels.common.gpu.device_functions import present
from kernels.fused_moe.triton.pairs import looked_up, read_tile

# With null `ids` there is no routing: one tile holds all `tile_rows` tokens, and one matrix serves them.
ROUTING = dict(order="*i32", tiles="*i32%16", ids="*i32", wide_ids="i32", experts="i32", tile_rows="i32")
MAX_LOW_SPLITS = tl.constexpr(8)


def grid(columns: str) -> str:
    return f"max_tiles * CeilDiv(tile_rows, BLOCK_M) * CeilDiv({columns}, BLOCK_N)"


@triton.jit
def find_work(tiles, ids, wide_ids, experts, tile_rows, columns, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """This program's expert, first sorted row, number of rows, which may be 0 or less, and columns."""
    pieces, blocks = tl.cdiv(tile_rows, BLOCK_M), tl.cdiv(columns, BLOCK_N)
    piece, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    expert, first_row, rows = tl.zeros_like(pieces), tl.zeros_like(pieces), tile_rows
    if present(ids):
        expert, first_row, rows = read_tile(tiles, piece // pieces, ids, wide_ids, experts)
    skipped = piece % pieces * BLOCK_M
    return expert.to(tl.int64), first_row + skipped, rows - skipped, block * BLOCK_N + tl.arange(0, BLOCK_N)


@triton.jit
def source_rows(order, row, top_k):
    """Where these sorted rows lie in a source that has a row for each token or, if top_k is 0, for each of them."""
    pair, divisor = looked_up(order, row).to(tl.uint32), tl.maximum(top_k, 1).to(tl.uint32)
    return tl.where(top_k > 0, (pair // divisor).to(tl.int32), row).to(tl.int64)


@triton.jit
def dot(a, b, total, LAYER: tl.constexpr, TERMS: tl.constexpr = 1):
    """In a bfloat16 layer, `b` is rounded to it and `a` is cut into TERMS of it, of which three are exact.

    In the others it is as exact as float32. Only a float32 layer goes without the tensor cores.
    """
    if a.dtype == b.dtype and a.dtype != tl.float32:
        total = tl.dot(a, b, total)
    elif tl.bfloat16 == LAYER:
        part = tl.zeros_like(total) if TERMS == 3 else total  # the tensor cores truncate, which biases a long sum
        for _ in tl.static_range(TERMS - 1):
            term = (a.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
            part, a = tl.dot(term.to(LAYER), b.to(LAYER), part), a - term
        part = tl.dot(a.to(LAYER), b.to(LAYER), part)
        total = total + part if TERMS == 3 else part
    else:
        PRECISION: tl.constexpr = "ieee" if tl.float32 == LAYER else "tf32x3"
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision=PRECISION)
    return total


@triton.jit
def open_matrix(columns, stored, rank_stride, rank, BLOCK_K: tl.constexpr):
    """For `low_rank_product`, given a row of pointers. It starts the first loads, which need not await a kernel."""
    step = tl.arange(0, BLOCK_K)[:, None]
    return (
        columns + step * rank_stride,
        stored,
        rank_stride,
        tl.load(columns + step * rank_stride, (step < rank) & stored, 0.0),
    )


@triton.jit
def _load_lows(places, mask, splits, stride):
    total = tl.load(places, mask, other=0.0)
    if places.shape[0] <= 16 and splits > 1:  # only few rows are split
        for split in tl.static_range(1, MAX_LOW_SPLITS):
            total += tl.load(places + split * stride, mask & (split < splits), other=0.0)
    return total


@triton.jit
def low_rank_product(lows, live, matrix, rank, LAYER: tl.constexpr, splits=1, split_stride=0):
    """The rows that start at `lows`, a column of pointers, times an open matrix."""
    places, stored, rank_stride, right = matrix
    BLOCK_K: tl.constexpr = right.shape[0]
    step, total = tl.arange(0, BLOCK_K), tl.zeros((lows.shape[0], right.shape[1]), tl.float32)
    total = dot(
        _load_lows(lows + step[None, :], live & (step < rank)[None, :], splits, split_stride), right, total, LAYER
    )
    for first in range(BLOCK_K, rank, BLOCK_K):
        inside = step < rank - first
        left = _load_lows(lows + first + step[None, :], live & inside[None, :], splits, split_stride)
        total = dot(left, tl.load(places + first * rank_stride, inside[:, None] & stored, other=0.0), total, LAYER)
    return total
