"""What the grouped products on plain weights share: their tiles, and which one a program takes."""

import triton
import triton.language as tl

from kernels.codegen.declaration import Variant, variants
from kernels.common.gpu.device_functions import present
from kernels.formats.decoders import EIGHT_BITS

SIXTEEN_BITS = variants(DTYPE=["fp16", "bf16"], ALIGNED=[True])
UNALIGNED = variants(DTYPE=["fp32", "fp16", "bf16"], ALIGNED=[False])


def tile(rows: int, columns: int, depth: int, warps: int, stages: int, swap: bool = False) -> Variant:
    """With `swap`, the weights are the left operand, which lets wgmma take fewer than 64 rows."""
    sizes = dict(BLOCK_M=rows, BLOCK_N=columns, BLOCK_K=depth, BAND=8, SWAP=swap)
    return dict(**sizes, PERSISTENT=False, num_warps=warps, num_stages=stages)


def unquantized(tiles: list[Variant]) -> list[Variant]:
    return [{**entry, "FORMAT": 0, "OPERAND": entry["DTYPE"]} for entry in tiles]


def small_tiles(*sizes: tuple[int, int, int, int, int]) -> list[Variant]:
    """Of up to 64 rows, given as on sm_90, where they are swapped.

    Elsewhere Triton would not pipeline the loads of swapped weights, and a stage holds 16 KiB of them, so that three
    or more fit a consumer card's shared memory.
    """
    hopper = [{**tile(*size, swap=True), "only_arch": 90} for size in sizes]
    others = [tile(rows, columns, 8192 // columns, warps, max(stages, 4)) for rows, columns, _, warps, stages in sizes]
    return unquantized(variants([*hopper, *others], SIXTEEN_BITS))


def plain_variants(large: Variant) -> list[Variant]:
    """Besides the `small_tiles`. `large` is the tile of 128 rows on sm_90.

    float32 gets no tensor cores, and odd sizes no vector loads.
    """
    tiles = [
        *variants([large, tile(128, 128, 64, 8, 3)], SIXTEEN_BITS),
        *variants([tile(16, 64, 32, 4, 3), tile(64, 64, 32, 4, 3)], DTYPE=["fp32"], ALIGNED=[True]),
        *variants([tile(32, 64, 32, 4, 3)], UNALIGNED),
    ]
    return unquantized(tiles)


def eight_bit_variants(large: Variant) -> list[Variant]:
    return [
        *variants(EIGHT_BITS, [tile(16, 64, 128, 4, 4, swap=True), large, tile(128, 128, 128, 8, 3)], SIXTEEN_BITS),
        *variants(EIGHT_BITS, [tile(32, 64, 64, 4, 3)], [*UNALIGNED, dict(DTYPE="fp32", ALIGNED=True)]),
    ]


def grid(tiles: str) -> str:
    """One program for each tile of the result or, if it is persistent, at most one for each multiprocessor."""
    return f"PERSISTENT ? std::min({tiles}, multiprocessors) : {tiles}"


@triton.jit
def tile_range(tile_starts, first_expert, end_expert, pairs):
    """The first tile of these experts, and how many they have. With no sort, each pair is a tile."""
    sorted = present(tile_starts)
    first = tl.load(tile_starts + first_expert, sorted, other=0)
    return first, tl.load(tile_starts + end_expert, sorted, other=pairs) - first


@triton.jit
def tile_and_block(work, tiles, blocks, BAND):
    """Programs that run together take BAND tiles of rows by a few blocks of columns, which share their loads in L2."""
    first = work // (BAND * blocks) * BAND
    height = tl.minimum(tiles - first, BAND)
    return first + work % (BAND * blocks) % height, work % (BAND * blocks) // height


@triton.jit
def zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr, operand):
    return tl.zeros((ROWS, COLUMNS), tl.int32 if operand.dtype.element_ty.is_int() else tl.float32)


@triton.jit
def dot(a, b, total):
    # The tensor cores keep only about 14 bits of a sum of fp8 products, so each block's is added up outside them.
    IMPRECISE: tl.constexpr = a.shape[1] if a.dtype.is_fp8() else None
    return tl.dot(a, b, total, input_precision="ieee", max_num_imprecise_acc=IMPRECISE, out_dtype=total.dtype)


@triton.jit
def multiply(a, live, b, stored, k_stride, depth, SWAP: tl.constexpr):
    """The product of the blocks that start at these pointers."""
    BLOCK_K: tl.constexpr = a.shape[1]
    k_range = tl.arange(0, BLOCK_K)
    total = zeros(b.shape[1], a.shape[0], b) if SWAP else zeros(a.shape[0], b.shape[1], b)
    for k in range(0, depth, BLOCK_K):
        inside = k_range < depth - k
        weights = tl.load(b + tl.cast(k, tl.int64) * k_stride, inside[:, None] & stored, other=0.0)
        rows = tl.load(a + k, live & inside[None, :], other=0.0)
        total = dot(weights.T, rows.T, total) if SWAP else dot(rows, weights, total)
    return total.T if SWAP else total


@triton.jit
def split_columns(values):
    """The left and the right half. It moves nothing: each thread of an accumulator holds columns of both."""
    return values.reshape(values.shape[0], 2, values.shape[1] // 2).permute(0, 2, 1).split()
