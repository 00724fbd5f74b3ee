"""The loop of decode_product.py, over the steps along K.

Packed weights arrive through a ring of two steps, in which each thread reads what it fetched itself. Staged rows have a
ring of STAGES buffers, each one of the PARTS of a step.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from kernels.formats.decoders import decoder
from kernels.formats.layout import STRIP, WORD_STRIDE
from kernels.fused_moe.triton import decoding
from kernels.fused_moe.triton.decoding import WARPS

CHUNK = gl.constexpr(64)  # of a staged row: 128 bytes, the width of the swizzle
FEW_ROWS = gl.constexpr(8)  # for these, mma.sync is quicker than wgmma
BY_THREAD = gl.constexpr(gl.BlockedLayout([1, 4], [32, 1], [WARPS.value, 1], [1, 0]))


@gluon.constexpr_function
def sum_layout(rows: int) -> gl.NVMMADistributedLayout:
    if rows == FEW_ROWS.value:
        return gl.NVMMADistributedLayout([2, 0], [WARPS.value, 1], [16, 8])
    return gl.NVMMADistributedLayout([3, 0], [WARPS.value, 1], [16, rows, 16])


@gluon.jit
def _ring(PIECES: gl.constexpr, DTYPE: gl.constexpr, SHAPE: gl.constexpr, LAYOUT: gl.constexpr):
    """Separate allocations: Triton puts a barrier between any two copies into the same one."""
    pieces = ()
    for _ in gl.static_range(PIECES):
        pieces += (gl.allocate_shared_memory(DTYPE, SHAPE, LAYOUT),)
    return pieces


@gluon.jit
def allocate_rings(ROWS: gl.constexpr, WORDS: gl.constexpr, PARTS: gl.constexpr, STAGES: gl.constexpr):
    gl.static_assert(STAGES <= PARTS + 1, "a step's weights are awaited with its first rows, so must not be later")
    x_ring = _ring(4 // PARTS, gl.float16, (STAGES, ROWS, CHUNK), gl.NVMMASharedLayout(128, 16, rank=2))
    return x_ring, _ring(WORDS, gl.int32, (2, WARPS * 32, 4), gl.SwizzledSharedLayout(4, 1, 1, [1, 0]))


@gluon.jit
def fetch_weights(words, ring, slot):
    for i in gl.static_range(len(ring)):
        async_copy.async_copy_global_to_shared(ring[i].index(slot), words + i * WORD_STRIDE, cache_modifier=".cg")


@gluon.jit
def fetch_rows(x, ring, slot, part):
    staged, places, live = x
    pointers = staged + (places + part * (len(ring) * CHUNK))
    mask = live if live.shape[0] <= 32 else None  # a large tile has too few predicates, and repeats its last row
    for i in gl.static_range(len(ring)):
        async_copy.async_copy_global_to_shared(ring[i].index(slot), pointers + i * CHUNK, mask, cache_modifier=".cg")


@gluon.jit
def _refill(x, words, rings, free, step, end_step, PART: gl.constexpr):
    x_ring, w_ring = rings
    PARTS: gl.constexpr = 4 // len(x_ring)
    AHEAD: gl.constexpr = PART + x_ring[0].shape[0] - 1
    if AHEAD < PARTS or step + AHEAD // PARTS < end_step:
        fetch_rows(x, x_ring, free[0], step * PARTS + AHEAD)
    if PART == 0 and step + 1 < end_step:
        fetch_weights(words + (step + 1) * (len(w_ring) * WORD_STRIDE), w_ring, free[1])
    async_copy.commit_group()


@gluon.jit
def _read_words(ring, slot):
    """The compiler drops the words that go unused."""
    packed = ()
    for i in gl.static_range(len(ring)):
        packed += (ring[i].index(slot).load(BY_THREAD),)
    return packed


@gluon.jit
def _left_operand(
    packed, tail, constants, scaling, FIRST: gl.constexpr, COUNT: gl.constexpr, SUMS: gl.constexpr,
    FORMAT: gl.constexpr, CODES: gl.constexpr,
):  # fmt: skip
    """COUNT of a step's registers. The compiler drops the rest of the step, so only these are unpacked."""
    registers = decoder(FORMAT).unpack(packed, tail, constants, scaling, FORMAT, CODES, True)
    left = decoding.operand(registers[FIRST : FIRST + COUNT], True)
    return gl.convert_layout(left, gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True)


@gluon.jit
def multiply(
    x, columns, rings, first_step, end_step, groups, FORMAT: gl.constexpr, CODES: gl.constexpr, BATCH: gl.constexpr
):
    """The sums, as [columns, rows]. Below a BATCH of 8 registers, each is unpacked while the last is multiplied."""
    words, tails, tail, constants = columns
    x_ring, w_ring = rings
    PARTS: gl.constexpr = 4 // len(x_ring)
    STAGES: gl.constexpr = x_ring[0].shape[0]
    ROWS: gl.constexpr = x_ring[0].shape[1]
    SUMS: gl.constexpr = sum_layout(ROWS)
    total = gl.zeros((WARPS * STRIP, ROWS), gl.float32, SUMS)
    x_slot, x_free, w_slot = gl.to_tensor(0), gl.to_tensor(STAGES - 1), gl.to_tensor(0)
    for step in range(first_step, end_step):
        next_tail = decoding.load_tail(tails, gl.minimum(step + 1, end_step - 1), FORMAT)
        sums = total if ROWS == FEW_ROWS else hopper.warpgroup_mma_init(total)
        for part in gl.static_range(PARTS):
            async_copy.wait_group(STAGES - 2)
            gl.thread_barrier()
            if part == 0 or BATCH == 8:
                _refill(x, words, rings, (x_free, 1 - w_slot), step, end_step, part)
            for first in gl.static_range(0, 32 // PARTS, BATCH):
                packed = _read_words(w_ring, w_slot)
                if part == 0 and first == 0:
                    scaling = decoder(FORMAT).group_scaling(packed, tail, constants, groups - 4 * step, FORMAT, True)
                left = _left_operand(
                    packed, tail, constants, scaling, part * (32 // PARTS) + first, BATCH, SUMS, FORMAT, CODES
                )
                right = x_ring[first // 8].index(x_slot)
                if BATCH < 8:
                    right = right.slice(first % 8 * 8, 8 * BATCH, dim=1)
                if ROWS == FEW_ROWS:
                    sums = hopper.mma_v2(left, right.permute((1, 0)).load(gl.DotOperandLayout(1, SUMS, 2)), sums)
                else:
                    sums = hopper.warpgroup_mma(left, right.permute((1, 0)), sums, is_async=True)
                    sums = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1 if BATCH < 8 else 0, [sums]))
                if part > 0 and first == 0 and BATCH < 8:  # only now have the tensor cores let go of the part before
                    gl.thread_barrier()
                    _refill(x, words, rings, (x_free, 1 - w_slot), step, end_step, part)
            x_free, x_slot = x_slot, 1 - x_slot if STAGES == 2 else gl.where(x_slot == STAGES - 1, 0, x_slot + 1)
        # If a product were still running when the loop turns, ptxas would make every one wait for the last.
        total = sums if ROWS == FEW_ROWS else hopper.warpgroup_mma_wait(0, [sums])
        w_slot, tail = 1 - w_slot, next_tail
    return total
