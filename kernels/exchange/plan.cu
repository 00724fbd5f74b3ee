// Sorts the pairs by destination, as fused_moe sorts them by expert.
#include <algorithm>

#include "kernels/common/gpu/runtime.h"
#include "kernels/exchange/exchange.h"
#include "kernels/pairs/sort.h"

namespace pmo::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kUnusedTileRows = 1 << 16;  // so that there are few tiles to write

__global__ void __launch_bounds__(kThreads) DestinationKernel(const ExchangeArgs args) {
  FollowPreviousKernel();
  const unsigned pair = blockIdx.x * kThreads + threadIdx.x;
  if (pair < args.pairs) args.rows[pair] = args.Destination(pair);
}

__global__ void __launch_bounds__(kThreads) ResultKernel(const ExchangeArgs args, const SortedPairs sorted) {
  FollowPreviousKernel();
  const unsigned index = blockIdx.x * kThreads + threadIdx.x;
  if (index < args.ranks) args.counts[index] = sorted.row_starts[index + 1] - sorted.row_starts[index];
  if (index >= args.pairs) return;
  const int pair = sorted.order[index];
  args.tokens[index] = pair < 0 ? -1 : pair / args.top_k;
  args.rows[index] = sorted.rows[index];
}

}  // namespace

void PlanExchange(const ExchangeArgs& args, const Device& device) {
  Launch(DestinationKernel, CeilDiv(args.pairs, kThreads), kThreads, 0, device, args);
  const SortedPairs sorted = SortByExpert(args.rows, false, args.pairs, args.ranks, kUnusedTileRows, device);
  Launch(ResultKernel, CeilDiv(std::max(args.pairs, args.ranks), kThreads), kThreads, 0, device, args, sorted);
}

}  // namespace pmo::gpu
