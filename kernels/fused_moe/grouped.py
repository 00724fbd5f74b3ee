"""What the grouped products on plain weights share: which tile a program takes, and the loop over K."""

import triton
import triton.language as tl

from kernels.codegen.declaration import variants
from kernels.common.device_functions import present

_PLAIN = dict(TMA=False, FLATTEN=False, BAND=8)
TILES = [
    *variants(
        [
            dict(BLOCK_M=16, BLOCK_N=128, BLOCK_K=64, num_warps=4, num_stages=5, **_PLAIN),
            dict(BLOCK_M=64, BLOCK_N=128, BLOCK_K=64, num_warps=4, num_stages=4, **_PLAIN),
            dict(BLOCK_M=128, BLOCK_N=256, BLOCK_K=64, num_warps=8, num_stages=3, TMA=True, FLATTEN=True, BAND=8, min_arch=90),
            dict(BLOCK_M=128, BLOCK_N=128, BLOCK_K=64, num_warps=8, num_stages=3, **_PLAIN),
        ],
        DTYPE=["fp16", "bf16"], ALIGNED=[True],
    ),
    *variants(
        [dict(BLOCK_N=64, BLOCK_K=32, num_warps=4, num_stages=3, **_PLAIN)],
        [
            dict(DTYPE="fp32", ALIGNED=True, BLOCK_M=16), dict(DTYPE="fp32", ALIGNED=True, BLOCK_M=64),
            *variants(DTYPE=["fp32", "fp16", "bf16"], ALIGNED=[False], BLOCK_M=[32]),
        ],
    ),
]  # fmt: skip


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
def load_depth(pointers, k, depth, AXIS: tl.constexpr):
    inside = tl.arange(0, pointers.shape[AXIS]) < depth - k
    return tl.load(pointers, inside.expand_dims(1 - AXIS), other=0.0)


@triton.jit
def dot(a, b, total):
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def split_columns(values):
    """The left and the right half. It moves nothing: each thread of an accumulator holds columns of both."""
    return values.reshape(values.shape[0], 2, values.shape[1] // 2).permute(0, 2, 1).split()
