// A block of moe_sorting is a tile of fused_moe's sort, so each entry finds its pair through its tile.
#include "kernels/common/gpu/runtime.h"
#include "kernels/pairs/sort.h"
#include "kernels/sorting/sorting.h"

namespace pmo::gpu {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) PadKernel(const SortingArgs args, const SortedPairs sorted) {
  FollowPreviousKernel();
  const unsigned entry = blockIdx.x * kThreads + threadIdx.x;
  if (entry == 0) *args.used_entries = sorted.max_tiles ? sorted.tile_starts[args.experts] * args.block_m : 0;
  if (entry >= args.entries) return;
  const int block = entry / args.block_m, row = entry % args.block_m;
  const Tile tile = block < sorted.max_tiles ? sorted.tiles[block] : Tile{};
  args.Store(entry, row < tile.rows ? sorted.order[tile.first_row + row] : -1);
  if (row == 0) args.block_experts[block] = tile.rows ? tile.expert : -1;
}

}  // namespace

void Sorting(const SortingArgs& args, const Device& device) {
  const SortedPairs sorted =
      args.pairs() ? SortByExpert(args.ids, args.wide_ids, args.pairs(), args.experts, args.block_m, device)
                   : SortedPairs{};
  Launch(PadKernel, args.entries / kThreads + 1, kThreads, 0, device, args, sorted);
}

}  // namespace pmo::gpu
