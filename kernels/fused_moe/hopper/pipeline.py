"""A persistent program of three warpgroups: one loads, and two each multiply and finish half of a 128 x 256 tile.

The loader runs ahead through a ring of stages, across tiles, so the tensor cores wait for no tile's first loads. A
kernel supplies three functions of its `problem`, which is any tuple:

    describe(problem, work) -> tile                 a tuple that starts with its steps along K and its rows
    load(problem, tile, ring, position)             claims and fills a stage for each step
    finish(problem, tile, HALF, total, staging)     stores the [64, 256] sums
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

STAGES, HALF_M, BLOCK_N, HALF_N = map(gl.constexpr, (4, 64, 256, 128))
HALF_BYTES, WEIGHT_BYTES = gl.constexpr(8192), gl.constexpr(32768)  # of a stage
# 384 threads start with 168 registers each, and trade them.
TILE = dict(BLOCK_M=128, BLOCK_N=256, PERSISTENT=True, num_warps=4, maxnreg=168, min_arch=90)


@gluon.constexpr_function
def swizzled(dtype, rank):
    return gl.NVMMASharedLayout(128, dtype.primitive_bitwidth, rank=rank)


@gluon.jit
def as_block(buffer, tensor_map):
    """The buffer with the leading axes of size 1 that the map's blocks have."""
    return buffer._reinterpret(tensor_map.dtype, tensor_map.block_shape, tensor_map.layout)


@gluon.jit
def claim(ring, position, BYTES: gl.constexpr):
    """Wait until a stage is free. Returns its two left halves, its right operand and the barrier that loads complete."""
    left, right, full, empty = ring
    stage = (position % STAGES).to(gl.int32)
    mbarrier.wait(empty.index(stage), (position // STAGES & 1 ^ 1).to(gl.int32))
    mbarrier.expect(full.index(stage), BYTES)
    return left.index(2 * stage), left.index(2 * stage + 1), right.index(stage), full.index(stage)


@gluon.jit
def load(tensor_map, coordinates, buffer, barrier):
    tma.async_copy_global_to_shared(tensor_map, coordinates, barrier, as_block(buffer, tensor_map))


@gluon.jit
def in_run(rows_map, first_row, rows, offset, column):
    """The coordinates of a block `offset` rows into a run of rows. See RaggedRows in common/triton.h."""
    return first_row + rows, rows_map.shape[1] - rows + offset, column


@gluon.jit
def stage_out(staging, values):
    tma.store_wait(0)
    gl.thread_barrier()
    staging.store(values.to(staging.dtype))


@gluon.jit
def store(tensor_map, coordinates, values, staging):
    stage_out(staging, values)
    hopper.fence_async_shared()
    gl.thread_barrier()
    tma.async_copy_shared_to_global(tensor_map, coordinates, as_block(staging, tensor_map))


@gluon.jit
def _load_tiles(describe: gl.constexpr, load_tile: gl.constexpr, problem, works, ring):
    position = gl.to_tensor(0).to(gl.uint32)
    for work in range(gl.program_id(0), works, gl.num_programs(0)):
        tile = describe(problem, work)
        load_tile(problem, tile, ring, position)
        position += tile[0]


@gluon.jit
def _release(ring, position, wanted):
    gl.thread_barrier()  # one thread speaks for four warps
    mbarrier.arrive(ring[3].index((position % STAGES).to(gl.int32)), pred=wanted)


@gluon.jit
def _multiply_tiles(
    describe: gl.constexpr, finish: gl.constexpr, problem, works, ring, staging,
    HALF: gl.constexpr, FLIP_LEFT: gl.constexpr, FLIP_RIGHT: gl.constexpr,
):  # fmt: skip
    left, right, full, _ = ring
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N, 256 // left.dtype.primitive_bitwidth])
    SUM: gl.constexpr = gl.int32 if left.dtype.is_int() else gl.float32
    position = gl.to_tensor(0).to(gl.uint32)
    tile = describe(problem, gl.program_id(0))
    for work in range(gl.program_id(0), works, gl.num_programs(0)):
        following = gl.minimum(work + gl.num_programs(0), works - 1)
        if tile[1] > HALF * HALF_M:
            total = hopper.warpgroup_mma_init(gl.zeros((HALF_M, BLOCK_N), SUM, LAYOUT))
            for step in range(tile[0]):
                stage = (position % STAGES).to(gl.int32)
                mbarrier.wait(full.index(stage), (position // STAGES & 1).to(gl.int32))
                a, b = left.index(2 * stage + HALF), right.index(stage)
                a, b = a.permute((1, 0)) if FLIP_LEFT else a, b.permute((1, 0)) if FLIP_RIGHT else b
                total = hopper.warpgroup_mma(a, b, total, use_acc=step > 0, is_async=True)
                total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, [total]))
                _release(ring, position - 1, step > 0)
                position += 1
            upcoming = describe(problem, following)  # under the last product
            sums = hopper.warpgroup_mma_wait(0, [total])
            _release(ring, position - 1, True)
            finish(problem, tile, HALF, sums, staging.index(HALF))
        else:  # an expert's last few rows: the other half gets the tensor cores to itself
            for _step in range(tile[0]):
                mbarrier.wait(full.index((position % STAGES).to(gl.int32)), (position // STAGES & 1).to(gl.int32))
                _release(ring, position, True)
                position += 1
            upcoming = describe(problem, following)
        tile = upcoming
    tma.store_wait(0)


@gluon.jit
def run(
    describe: gl.constexpr, load_tile: gl.constexpr, finish: gl.constexpr, problem, works,
    OPERAND: gl.constexpr, RESULT: gl.constexpr, FLIP_LEFT: gl.constexpr, FLIP_RIGHT: gl.constexpr, GATHER: gl.constexpr,
):  # fmt: skip
    """A flipped operand is stored as its transpose. If GATHER, all 128 loading threads arrive at each stage's barrier."""
    BLOCK_K: gl.constexpr = 1024 // OPERAND.primitive_bitwidth
    RIGHT: gl.constexpr = (STAGES, BLOCK_N, BLOCK_K) if FLIP_RIGHT else (STAGES, BLOCK_K, BLOCK_N)
    left = gl.allocate_shared_memory(OPERAND, (2 * STAGES, HALF_M, BLOCK_K), swizzled(OPERAND, 2))
    right = gl.allocate_shared_memory(OPERAND, RIGHT, swizzled(OPERAND, 2))
    staging = gl.allocate_shared_memory(RESULT, (2, HALF_M, HALF_N), swizzled(RESULT, 2))
    full = gl.allocate_shared_memory(gl.int64, (STAGES, 1), mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, (STAGES, 1), mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), 129 if GATHER else 1)
        mbarrier.init(empty.index(stage), 2)
    hopper.fence_async_shared()
    ring = (left, right, full, empty)
    if gl.program_id(0) < works:
        gl.warp_specialize(
            [
                (_multiply_tiles, (describe, finish, problem, works, ring, staging, 0, FLIP_LEFT, FLIP_RIGHT)),
                (_multiply_tiles, (describe, finish, problem, works, ring, staging, 1, FLIP_LEFT, FLIP_RIGHT)),
                (_load_tiles, (describe, load_tile, problem, works, ring)),
            ],
            [4, 4],
            [224, 56],
        )
