"""Finding a program's work in the routing. See pairs/sort.h for `order` and `tiles`."""

import triton
import triton.language as tl

from kernels.common.gpu.device_functions import present


@triton.jit
def expert_of(ids, pair, mask, wide_ids, experts):
    """Each pair's expert, or -1. An int64 id is read as two words, which saves a variant per dtype."""
    word = pair.to(tl.int64) << wide_ids
    low = tl.load(ids + word, mask, other=-1)
    high = tl.load(ids + word + 1, mask & (wide_ids != 0), other=0)
    return tl.where((low >= 0) & (low < experts) & (high == 0), low, -1)


@triton.jit
def read_tile(tiles, tile, ids, wide_ids, experts):
    """A tile's expert, first row and row count. With no sort (null `tiles`), each pair is a tile of one row."""
    if present(tiles):
        expert, first_row, rows = (
            tl.load(tiles + 4 * tile),
            tl.load(tiles + 4 * tile + 1),
            tl.load(tiles + 4 * tile + 2),
        )
    else:
        expert = expert_of(ids, tile, tile >= 0, wide_ids, experts)
        first_row, rows = tile, (expert >= 0).to(tl.int32)
    return expert, first_row, rows


@triton.jit
def looked_up(table, index):
    """In `order` or `rows`. With no sort they are null, and rows are pairs."""
    return tl.where(present(table), tl.load(table + index, present(table), other=0), index)


@triton.jit
def weight_of(topk_weights, pair, mask):
    """Each pair's routing weight, or 1 if `topk_weights` is null."""
    return tl.load(topk_weights + pair, mask & present(topk_weights), other=1.0)
