// A counting sort. Each warp owns one run of pairs and keeps its own counts, so the order never depends on timing.
#include <algorithm>

#include "kernels/common/base/dtype.h"
#include "kernels/common/gpu/runtime.h"
#include "kernels/pairs/sort.h"
#include "kernels/route/top_k.cuh"

namespace pmo::gpu {
namespace {

constexpr int kMaxWarps = 32;
constexpr int kMaxCounters = 8192;  // warps * experts, in shared memory
constexpr int kOneBlockRounds = 4;  // up to this many pairs a thread, a second launch costs more than it saves

struct SortArgs {
  const void* ids;
  bool wide_ids;
  int pairs, experts, tile_rows;
  int pairs_per_warp;
  int32_t* block_counts;  // [blocks, experts]; null if there is one block
  SortedPairs out;
};

__device__ int ExpertOf(const SortArgs& args, int pair) {
  if (pair >= args.pairs) return -1;
  const int64_t id =
      args.wide_ids ? static_cast<const int64_t*>(args.ids)[pair] : static_cast<const int32_t*>(args.ids)[pair];
  return id >= 0 && id < args.experts ? id : -1;
}

__device__ int FirstPairOfLane(const SortArgs& args) {
  const int thread = blockIdx.x * blockDim.x + threadIdx.x;
  return thread / kWarpSize * args.pairs_per_warp + thread % kWarpSize;
}

// Fills counts[warp, expert]. It is the first thing that a kernel does.
__device__ void CountByWarp(const SortArgs& args, int* counts) {
  int* mine = counts + threadIdx.x / kWarpSize * args.experts;
  for (int expert = threadIdx.x % kWarpSize; expert < args.experts; expert += kWarpSize) mine[expert] = 0;
  __syncwarp();
  FollowPreviousKernel();
#pragma unroll 4
  for (int offset = 0; offset < args.pairs_per_warp; offset += kWarpSize) {
    const int expert = ExpertOf(args, FirstPairOfLane(args) + offset);
    if (expert >= 0) atomicAdd(mine + expert, 1);
  }
  __syncthreads();
}

// One warp turns values[0, count) into their exclusive running sums, with the total in values[count].
__device__ void ScanByWarp(int* values, int count) {
  const int lane = threadIdx.x % kWarpSize;
  int carried = 0;
  for (int base = 0; base < count; base += kWarpSize) {
    const int value = base + lane < count ? values[base + lane] : 0;
    int sum = value;
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int below = __shfl_up_sync(kWholeWarp, sum, distance);
      if (lane >= distance) sum += below;
    }
    if (base + lane < count) values[base + lane] = carried + sum - value;
    carried += __shfl_sync(kWholeWarp, sum, kWarpSize - 1);
  }
  if (lane == 0) values[count] = carried;
}

__device__ Tile FindTile(const SortArgs& args, const int* row_starts, const int* tile_starts, int tile) {
  if (tile >= tile_starts[args.experts]) return {};
  int expert = 0;
  for (int end = args.experts; end - expert > 1;) {
    const int middle = (expert + end) / 2;
    (tile_starts[middle] <= tile ? expert : end) = middle;
  }
  const int first_row = row_starts[expert] + (tile - tile_starts[expert]) * args.tile_rows;
  return {expert, first_row, min(args.tile_rows, row_starts[expert + 1] - first_row), 0};
}

__global__ void __launch_bounds__(kMaxWarps* kWarpSize) CountKernel(const SortArgs args) {
  extern __shared__ int counts[];
  CountByWarp(args, counts);
  for (int expert = threadIdx.x; expert < args.experts; expert += blockDim.x) {
    int total = 0;
    for (int warp = 0; warp < blockDim.x / kWarpSize; ++warp) total += counts[warp * args.experts + expert];
    args.block_counts[blockIdx.x * args.experts + expert] = total;
  }
}

__global__ void __launch_bounds__(kMaxWarps* kWarpSize) PlaceKernel(const SortArgs args) {
  extern __shared__ int counts[];
  const int warps = blockDim.x / kWarpSize, warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  int* row_starts = counts + warps * args.experts;
  int* tile_starts = row_starts + args.experts + 1;
  CountByWarp(args, counts);

  // counts[warp, expert] becomes the number of that expert's pairs before the warp's run.
  for (int expert = threadIdx.x; expert < args.experts; expert += blockDim.x) {
    int before = 0, total = 0;
    if (args.block_counts) {
#pragma unroll 16
      for (int block = 0; block < gridDim.x; ++block) {
        const int count = args.block_counts[block * args.experts + expert];
        total += count;
        before += block < blockIdx.x ? count : 0;
      }
    }
    for (int other = 0; other < warps; ++other) {
      const int count = counts[other * args.experts + expert];
      counts[other * args.experts + expert] = before;
      before += count;
    }
    row_starts[expert] = args.block_counts ? total : before;
    tile_starts[expert] = (row_starts[expert] + args.tile_rows - 1) / args.tile_rows;
  }
  __syncthreads();
  if (warp < 2) ScanByWarp(warp == 0 ? row_starts : tile_starts, args.experts);
  __syncthreads();

  int* placed = counts + warp * args.experts;
  for (int offset = 0; offset < args.pairs_per_warp; offset += kWarpSize) {
    const int pair = FirstPairOfLane(args) + offset, expert = ExpertOf(args, pair);
    const unsigned peers = __match_any_sync(kWholeWarp, expert);
    const int rank = __popc(peers & ((1u << lane) - 1));
    const int row = expert >= 0 ? row_starts[expert] + placed[expert] + rank : -1;
    if (expert >= 0) args.out.order[row] = pair;
    if (pair < args.pairs) args.out.rows[pair] = row;
    if (pair < args.pairs && pair >= row_starts[args.experts]) args.out.order[pair] = -1;
    __syncwarp();
    if (expert >= 0 && rank == 0) placed[expert] += __popc(peers);
    __syncwarp();
  }

  const int thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  for (int tile = thread; tile < args.out.max_tiles; tile += threads) {
    args.out.tiles[tile] = FindTile(args, row_starts, tile_starts, tile);
  }
  if (thread == 0) *args.out.counter = 0;
  for (int expert = thread; expert <= args.experts; expert += threads) {
    args.out.row_starts[expert] = row_starts[expert];
    args.out.tile_starts[expert] = tile_starts[expert];
  }
}

}  // namespace

SortedPairs SortByExpert(const void* ids, bool wide_ids, int pairs, int experts, int tile_rows, const Device& device,
                         void* scratch) {
  const int warps = std::clamp<int>(CeilDiv(pairs, kWarpSize), 4, std::min(kMaxWarps, kMaxCounters / experts));
  const int rounds = CeilDiv(pairs, warps * kWarpSize);
  const int blocks = rounds <= kOneBlockRounds ? 1 : std::min(rounds, kMaxSortBlocks);

  SortArgs args{ids, wide_ids, pairs, experts, tile_rows, static_cast<int>(CeilDiv(rounds, blocks) * kWarpSize)};
  args.out =
      LayOutSort(scratch ? scratch : device.allocate(SortBytes(pairs, experts, tile_rows)), pairs, experts, tile_rows);

  const size_t shared_bytes = (warps * experts + 2 * (experts + 1)) * sizeof(int);
  if (blocks > 1) {
    args.block_counts = args.out.counter + 1;
    Launch(CountKernel, blocks, warps * kWarpSize, shared_bytes, device, args);
  }
  Launch(PlaceKernel, blocks, warps * kWarpSize, shared_bytes, device, args);
  return args.out;
}

}  // namespace pmo::gpu
