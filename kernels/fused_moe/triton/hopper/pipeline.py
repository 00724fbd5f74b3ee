"""A persistent program of three warpgroups: one loads, and two each multiply and finish half of a 128 x 256 tile.

The loader runs ahead through a ring of stages, across tiles, so the tensor cores wait for no tile's first loads. It
takes tiles from a shared counter: that evens out unequal tiles, and keeps those in flight together, to share L2.
A tile is stored in parts between the next one's steps, so the tensor cores do not wait for that either.
A kernel supplies these functions of its `problem`, which is any tuple:

    describe(problem, work) -> tile                           FIELDS integers: first its steps along K, then its rows
    load(problem, tile, ring, position)                       claims and fills a stage for each step
    finish(problem, tile, HALF, halves, staging) -> held      packs the sums, two float32 [64, 128], into 64 registers
    resume(problem, tile, HALF, held, part, staging) -> held  does one of the PARTS of what remains
    blank(half) -> held                                       any value of that type, given a half in the result's dtype
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from kernels.fused_moe.triton.grouped import split_columns

STAGES, HALF_M, BLOCK_N, HALF_N, FIELDS = map(gl.constexpr, (4, 64, 256, 128, 8))
LEFT_BYTES, RIGHT_BYTES, STAGE_BYTES = map(gl.constexpr, (16384, 32768, 49152))
EVERY_THREAD = gl.constexpr(gl.BlockedLayout([FIELDS.value], [32], [4], [0]))
ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))  # of a warpgroup's threads
# 384 threads start with 168 registers each, and trade them.
TILE = dict(BLOCK_M=128, BLOCK_N=256, BAND=20, PERSISTENT=True, num_warps=4, maxnreg=168, only_arch=90)


@gluon.constexpr_function
def _swizzled(dtype: gl.dtype) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(128, dtype.primitive_bitwidth, rank=2)


@gluon.jit
def _as_block(buffer, tensor_map):
    """The buffer with the leading axes of size 1 that the map's blocks have."""
    return buffer._reinterpret(tensor_map.dtype, tensor_map.block_shape, tensor_map.layout)


@gluon.jit
def _await(barriers, position, LAP: gl.constexpr):
    stage = position & (STAGES - 1)
    mbarrier.wait(barriers.index(stage), (position >> 2) + LAP & 1)
    return stage


@gluon.jit
def await_stage(ring, position):
    return _await(ring[3], position, 0)


@gluon.jit
def claim(ring, position, BYTES: gl.constexpr):
    """Wait until a stage is free. Returns its left operand's halves, its right one, and the barrier for their loads."""
    left, right, _, full, empty = ring
    stage = _await(empty, position, 1)
    gl.thread_barrier()  # so that no warp falls a lap behind
    mbarrier.expect(full.index(stage), BYTES)
    return left.index(2 * stage), left.index(2 * stage + 1), right.index(stage), full.index(stage)


@gluon.jit
def load(tensor_map, coordinates, buffer, barrier):
    tma.async_copy_global_to_shared(tensor_map, coordinates, barrier, _as_block(buffer, tensor_map))


@gluon.jit
def in_run(first_row, rows, offset, column):
    """The coordinates of a block `offset` rows into a run of rows. See RaggedRows in common/gpu/triton.h."""
    return 1 << 30, first_row + rows, (1 << 30) - rows + offset, column


@gluon.jit
def store(tensor_map, coordinates, values, staging):
    values = values.to(staging.dtype)
    tma.store_wait(0)
    gl.thread_barrier()
    staging.store(values)
    hopper.fence_async_shared()
    gl.thread_barrier()
    tma.async_copy_shared_to_global(tensor_map, coordinates, _as_block(staging, tensor_map))


@gluon.jit
def rounded(problem, tile, HALF: gl.constexpr, halves, staging):
    """A `finish` that holds the sums as they will be stored."""
    return halves[0].to(staging.dtype), halves[1].to(staging.dtype)


@gluon.jit
def _two_halves(half):
    return half, half


@gluon.jit
def _announce(ring, position, tile):
    """Leave a tile's description with its first stage."""
    field = gl.arange(0, FIELDS, EVERY_THREAD)
    note = gl.zeros_like(field)
    for i in gl.static_range(len(tile)):
        note = gl.where(field == i, tile[i], note)
    ring[2].index(_await(ring[4], position, 1)).store(note)


@gluon.jit
def next_tile(ring, position):
    note = ring[2].index(await_stage(ring, position)).load(EVERY_THREAD)
    tile = ()
    for i in gl.static_range(FIELDS):
        tile += (gl.sum(gl.where(gl.arange(0, FIELDS, EVERY_THREAD) == i, note, 0)),)
    return tile


@gluon.jit
def load_tiles(describe: gl.constexpr, load_tile: gl.constexpr, problem, works, counter, ring, GATHER: gl.constexpr):
    position, work = gl.to_tensor(0), gl.program_id(0)
    while work < works:
        tile = describe(problem, work)
        _announce(ring, position, tile)
        load_tile(problem, tile, ring, position)
        position += tile[0]
        ticket = gl.atomic_add(counter, 1, sem="relaxed")
        gl.store(counter, 0, ticket == works - 1)  # each tile takes one, so that was the last
        work = gl.num_programs(0) + ticket
    _announce(ring, position, ())  # no steps: the end
    barrier = claim(ring, position, 0)[3]
    if GATHER:
        hopper.async_copy.mbarrier_arrive(barrier, increment_count=False)


@gluon.jit
def release(ring, position, wanted):
    gl.thread_barrier()  # one thread speaks for four warps
    mbarrier.arrive(ring[4].index(position & (STAGES - 1)), pred=wanted)


@gluon.constexpr_function
def _sum_layout(dtype: gl.dtype, columns: int) -> gl.NVMMADistributedLayout:
    widest = HALF_N.value if dtype.is_int() else columns  # Triton has no integer product 256 wide
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, widest, 256 // dtype.primitive_bitwidth])


@gluon.jit
def _multiply(
    ring, position, steps, resume: gl.constexpr, problem, last, HALF: gl.constexpr, FLIP_LEFT: gl.constexpr,
    FLIP_RIGHT: gl.constexpr,
):  # fmt: skip
    """A tile's sums. Between its steps, this resumes the `last` one."""
    left, right = ring[:2]
    tile, held, parts, staging = last
    total = gl.zeros(
        (HALF_M, BLOCK_N), gl.int32 if left.dtype.is_int() else gl.float32, _sum_layout(left.dtype, BLOCK_N)
    )
    total, part = hopper.warpgroup_mma_init(total), gl.to_tensor(0)
    for step in range(steps):
        stage = await_stage(ring, position + step)
        a, b = left.index(2 * stage + HALF), right.index(stage)
        a, b = a.permute((1, 0)) if FLIP_LEFT else a, b.permute((1, 0)) if FLIP_RIGHT else b
        total = hopper.warpgroup_mma(a, b, total, is_async=True)
        total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, [total]))
        release(ring, position + step - 1, step > 0)
        while part * steps < (step + 1) * parts:  # spread evenly over the steps
            held = resume(problem, tile, HALF, held, part, staging)
            part += 1
    sums = hopper.warpgroup_mma_wait(0, [total])
    release(ring, position + steps - 1, True)
    return split_columns(sums.to(gl.float32))


@gluon.jit
def _multiply_fp8(ring, position, steps, HALF: gl.constexpr):
    """The tensor cores keep only about 14 bits of a sum of fp8 products, so each stage's is added up outside them."""
    left, right = ring[:2]
    part = gl.zeros((HALF_M, HALF_N), gl.float32, _sum_layout(left.dtype, HALF_N))
    first, second = part, part
    for step in range(steps):
        stage = await_stage(ring, position + step)
        a, b = left.index(2 * stage + HALF), right.index(stage)
        b = b._reinterpret(b.dtype, (2, HALF_N, b.shape[1]), b.layout)
        part = hopper.warpgroup_mma(a, b.index(0).permute((1, 0)), part, use_acc=False)
        first += part
        part = hopper.warpgroup_mma(a, b.index(1).permute((1, 0)), part, use_acc=False)
        release(ring, position + step, True)
        second += part
    return first, second


@gluon.jit
def _multiply_tiles(
    finish: gl.constexpr, resume: gl.constexpr, blank: gl.constexpr, problem, ring, staging, HALF: gl.constexpr,
    PARTS: gl.constexpr, FLIP_LEFT: gl.constexpr, FLIP_RIGHT: gl.constexpr,
):  # fmt: skip
    position, parts, staging = gl.to_tensor(0), gl.to_tensor(0), staging.index(HALF)
    tile = next_tile(ring, position)
    last = [gl.to_tensor(0) for _ in tile]  # not `tile` itself, which Triton would take to be unchanged by the loop
    held = blank(split_columns(gl.zeros((HALF_M, BLOCK_N), staging.dtype, _sum_layout(ring[0].dtype, BLOCK_N)))[0])
    while tile[0] > 0:
        if tile[1] > HALF * HALF_M:
            if ring[0].dtype.is_fp8():  # which has no registers to hold anything
                now = finish(problem, tile, HALF, _multiply_fp8(ring, position, tile[0], HALF), staging)
                for part in gl.static_range(PARTS):
                    now = resume(problem, tile, HALF, now, part, staging)
            else:
                sums = _multiply(
                    ring, position, tile[0], resume, problem, (last, held, parts, staging), HALF, FLIP_LEFT, FLIP_RIGHT
                )
                held = finish(problem, tile, HALF, sums, staging)
                last, parts = tile, gl.to_tensor(PARTS)
        else:  # an expert with few rows: the other half gets the tensor cores to itself
            for step in range(tile[0]):
                await_stage(ring, position + step)
                release(ring, position + step, True)
        position += tile[0]
        tile = next_tile(ring, position)
    for part in range(parts):
        held = resume(problem, last, HALF, held, part, staging)
    tma.store_wait(0)


@gluon.jit
def open_ring(OPERAND: gl.constexpr, FLIP_RIGHT: gl.constexpr, GATHER: gl.constexpr):
    BLOCK_K: gl.constexpr = 1024 // OPERAND.primitive_bitwidth
    RIGHT: gl.constexpr = (STAGES, BLOCK_N, BLOCK_K) if FLIP_RIGHT else (STAGES, BLOCK_K, BLOCK_N)
    left = gl.allocate_shared_memory(OPERAND, (2 * STAGES, HALF_M, BLOCK_K), _swizzled(OPERAND))
    right = gl.allocate_shared_memory(OPERAND, RIGHT, _swizzled(OPERAND))
    notes = gl.allocate_shared_memory(gl.int32, (STAGES, FIELDS), gl.SwizzledSharedLayout(1, 1, 1, [0]))
    full = gl.allocate_shared_memory(gl.int64, (STAGES, 1), mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, (STAGES, 1), mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), 129 if GATHER else 1)
        mbarrier.init(empty.index(stage), 2)
    hopper.fence_async_shared()
    return left, right, notes, full, empty


@gluon.jit
def run(
    describe: gl.constexpr, load_tile: gl.constexpr, finish: gl.constexpr, resume: gl.constexpr, problem, works,
    counter,  # zero, and left so
    OPERAND: gl.constexpr, RESULT: gl.constexpr, FLIP_LEFT: gl.constexpr, FLIP_RIGHT: gl.constexpr,
    GATHER: gl.constexpr, PARTS: gl.constexpr = 2, blank: gl.constexpr = _two_halves,
):  # fmt: skip
    """A flipped operand is stored as its transpose. If GATHER, all 128 loading threads arrive at a stage's barrier."""
    ring = open_ring(OPERAND, FLIP_RIGHT, GATHER)
    staging = gl.allocate_shared_memory(RESULT, (2, HALF_M, HALF_N), _swizzled(RESULT))
    gl.warp_specialize(
        [
            (_multiply_tiles, (finish, resume, blank, problem, ring, staging, 0, PARTS, FLIP_LEFT, FLIP_RIGHT)),
            (_multiply_tiles, (finish, resume, blank, problem, ring, staging, 1, PARTS, FLIP_LEFT, FLIP_RIGHT)),
            (load_tiles, (describe, load_tile, problem, works, counter, ring, GATHER)),
        ],
        [4, 4],
        [224, 56] if GATHER else [232, 40],
    )
