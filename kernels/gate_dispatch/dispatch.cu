#include <algorithm>

#include "kernels/common/pack.cuh"
#include "kernels/gate_dispatch/gate_dispatch.h"
#include "kernels/routing/sort.h"

namespace pmo::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kSlotsInFlight = 4;

__global__ void ListInQueueOrder(DispatchArgs args, int32_t* ids) {
  FollowPreviousKernel();
  const int64_t n = ThreadInGrid();
  if (n < args.tokens * args.top_k) ids[n] = args.ids[args.NthPair(n)];
}

__global__ void PlacePairs(DispatchArgs args, SortedPairs sorted) {
  FollowPreviousKernel();
  const int64_t at = ThreadInGrid();
  if (at < args.experts) args.expert_offset[at] = sorted.row_starts[at + 1];
  if (at >= args.tokens * args.top_k) return;
  const int32_t pair = args.NthPair(sorted.order[at]);
  args.Place(pair, at - sorted.row_starts[args.ids[pair]], sorted.row_starts);
}

// The first blocks clear each expert's holes. In the others a thread reads one unit of a token, once for all its rows.
template <typename Unit>
__global__ void __launch_bounds__(kThreads) FillRows(DispatchArgs args, const int32_t* starts, int blocks_per_expert) {
  FollowPreviousKernel();
  const int64_t units = args.row_bytes / sizeof(Unit);
  const int clearing_blocks = args.experts * blocks_per_expert;
  Unit* const y = static_cast<Unit*>(args.y);
  if (blockIdx.x < clearing_blocks) {
    const auto holes = args.HolesOf(blockIdx.x / blocks_per_expert, starts);
    int64_t at = holes.begin * units + blockIdx.x % blocks_per_expert * kThreads + threadIdx.x;
#pragma unroll 1
    for (; at < holes.end * units; at += blocks_per_expert * kThreads) y[at] = Unit{};
    return;
  }
  const int64_t at = ThreadInGrid() - clearing_blocks * kThreads, token = at / units;
  if (token >= args.tokens) return;
  const Unit value = static_cast<const Unit*>(args.x)[at];
  Unit* const column = y + (at - token * units);
#pragma unroll 1
  for (int slot = 0; slot < args.top_k; slot += kSlotsInFlight) {
    int32_t rows[kSlotsInFlight];
#pragma unroll
    for (int i = 0; i < kSlotsInFlight; ++i) {
      rows[i] = slot + i < args.top_k ? args.kept_rows[token * args.top_k + slot + i] : -1;
    }
#pragma unroll
    for (int i = 0; i < kSlotsInFlight; ++i) {
      if (rows[i] >= 0) __stcs(column + rows[i] * units, value);
    }
  }
}

// A warp serves a token. Its ids are distinct, so no two lanes write one gradient.
__global__ void __launch_bounds__(kThreads) ScatterScoreGrads(ScoreGradArgs args) {
  static_assert(kMaxTopK <= 32);
  FollowPreviousKernel();
  const int64_t token = ThreadInGrid() / 32;
  if (token >= args.tokens) return;
  const int lane = threadIdx.x % 32;
  float* const grads = args.scores_grad + token * args.experts;
  for (int expert = lane; expert < args.experts; expert += 32) grads[expert] = 0;
  __syncwarp();
  if (lane >= args.top_k || !args.weights_grad) return;
  const int64_t pair = token * args.top_k + lane;
  grads[args.ids[pair]] = args.kept_rows[pair] >= 0 ? args.weights_grad[pair] : 0;
}

// Enough to keep up with the copying blocks even if one expert has most of the holes.
int ClearingBlocksPerExpert(const DispatchArgs& args) {
  constexpr int64_t kBytesPerBlock = 64 * 1024;
  const int64_t most_bytes = (args.padded ? args.capacity : args.tokens) * args.row_bytes;
  return std::min<int64_t>(CeilDiv(most_bytes, kBytesPerBlock), std::max(16, 1024 / args.experts));
}

}  // namespace

void GateDispatch(const DispatchArgs& args, const Device& device) {
  const int pairs = args.tokens * args.top_k;
  if (pairs == 0) {
    FillBytes(args.expert_offset, 0, args.experts * sizeof(int64_t), device);
    return FillBytes(args.y, 0, args.Rows() * args.row_bytes, device);
  }
  Route(args.Choice(), device);
  int32_t* queue = args.ids;
  if (args.padded && args.top_k > 1) {
    queue = args.scatter_index;  // free until the pairs are placed
    Launch(ListInQueueOrder, CeilDiv(pairs, kThreads), kThreads, 0, device, args, queue);
  }
  constexpr int kOneTilePerExpert = 1 << 30;
  const SortedPairs sorted = SortByExpert(queue, false, pairs, args.experts, kOneTilePerExpert, device);
  Launch(PlacePairs, CeilDiv(std::max(pairs, args.experts), kThreads), kThreads, 0, device, args, sorted);
  VisitBytes(CommonAlignment(args.row_bytes, args.x, args.y), [&](auto unit) {
    const int clearing = ClearingBlocksPerExpert(args);
    const int64_t blocks = args.experts * clearing + CeilDiv(args.tokens * args.row_bytes / sizeof(unit), kThreads);
    Launch(FillRows<decltype(unit)>, blocks, kThreads, 0, device, args, sorted.row_starts, clearing);
  });
}

void ScoreGrad(const ScoreGradArgs& args, const Device& device) {
  Launch(ScatterScoreGrads, CeilDiv(args.tokens * 32, kThreads), kThreads, 0, device, args);
}

}  // namespace pmo::gpu
