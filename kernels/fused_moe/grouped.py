"""What the grouped products on plain weights share: their tiles, which one a program takes, and ragged rows."""

import triton
import triton.language as tl

from kernels.codegen.declaration import Variant, variants
from kernels.common.device_functions import present

POINTERS = dict(TMA=False, FLATTEN=False, BAND=8)
COPY_ENGINE = dict(TMA=True, FLATTEN=True, BAND=8, min_arch=90)
SIXTEEN_BITS = variants(DTYPE=["fp16", "bf16"], ALIGNED=[True])
UNALIGNED = variants(DTYPE=["fp32", "fp16", "bf16"], ALIGNED=[False])


def tile(rows: int, columns: int, depth: int, warps: int, stages: int, loads: Variant = POINTERS) -> Variant:
    return dict(BLOCK_M=rows, BLOCK_N=columns, BLOCK_K=depth, num_warps=warps, num_stages=stages, **loads)


# For float32, which gets no tensor cores, and for sizes that rule out vector loads.
GENERAL_TILES = [
    *variants([tile(16, 64, 32, 4, 3), tile(64, 64, 32, 4, 3)], DTYPE=["fp32"], ALIGNED=[True]),
    *variants([tile(32, 64, 32, 4, 3)], UNALIGNED),
]


def grid(blocks: str) -> str:
    """One program for each tile and block of columns or, with the loops flattened, one for each multiprocessor."""
    return f"FLATTEN ? multiprocessors : max_tiles * {blocks}"


@triton.jit
def tile_range(tile_starts, first_expert, end_expert, pairs):
    """The first tile of these experts, and how many they have. With no sort, each pair is a tile."""
    sorted = present(tile_starts)
    first = tl.load(tile_starts + first_expert, sorted, other=0)
    return first, tl.load(tile_starts + end_expert, sorted, other=pairs) - first


@triton.jit
def tile_and_block(work, tiles, blocks, BAND: tl.constexpr):
    """Programs that run together take BAND tiles of rows by a few blocks of columns, which share their loads in L2."""
    first = work // (BAND * blocks) * BAND
    height = tl.minimum(tiles - first, BAND)
    return first + work % (BAND * blocks) % height, work % (BAND * blocks) // height


@triton.jit
def load_rows(rows_map, first_row, rows, offset, column):
    """A block that starts `offset` rows into a run of rows, with zeros past the run. See RaggedRows in triton.h."""
    block = rows_map.load([first_row + rows, rows_map.shape[1] - rows + offset, column])
    return block.reshape(block.shape[1], block.shape[2])


@triton.jit
def store_rows(rows_map, first_row, rows, column, values):
    block = values.to(rows_map.dtype).reshape(rows_map.block_shape)
    rows_map.store([first_row + rows, rows_map.shape[1] - rows, column], block)


@triton.jit
def dot(a, b, total):
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def split_columns(values):
    """The left and the right half. It moves nothing: each thread of an accumulator holds columns of both."""
    return values.reshape(values.shape[0], 2, values.shape[1] // 2).permute(0, 2, 1).split()
