#include <algorithm>

#include "kernels/common/gpu/pack.cuh"
#include "kernels/gate_dispatch/gate_dispatch.h"
#include "kernels/pairs/sort.h"

namespace pmo::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kSlotsInFlight = 8;
constexpr int kBlocksPerMultiprocessor = 4;

// How the blocks share out x, which is seen as one run of units.
struct Shares {
  int64_t first_block;      // of this launch
  int64_t units;            // in a token; 1 if there are none, since its pairs must still be placed
  int units_per_thread;     // kThreads apart
  int clearing_per_expert;  // the first experts * this blocks also clear holes
};

// Starts a copy to shared memory. It skips L1, which may be stale before FollowPreviousKernel.
template <typename Unit>
__device__ void StartHolding(Unit* held, const Unit* from) {
  if constexpr (sizeof(Unit) == kPackBytes) {
    const uint32_t address = __cvta_generic_to_shared(held);
    asm volatile(
        "{ .reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once, 1.0;"
        "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, once; }" ::"r"(address),
        "l"(from)
        : "memory");
  } else {
    *held = __ldcg(from);
  }
}

// A block places the pairs of its own tokens, [first, end), and a share of those from `later` on, which are for later
// launches. Blocks that share a token record the same fates for it.
__device__ void PlacePairs(const DispatchArgs& args, const SortedPairs& sorted, int first, int end, int later) {
  const auto place = [&](int32_t pair) {
    args.Place(pair, sorted.rows[args.TurnOf(pair)] - sorted.row_starts[args.ids[pair]], sorted.row_starts);
  };
  for (int32_t pair = first * args.top_k + threadIdx.x; pair < end * args.top_k; pair += kThreads) place(pair);
  const int64_t warp = (kThreads - 1 - threadIdx.x) / kWarpSize;  // counted from the last, which were idle above
  int64_t pair = later * args.top_k + (warp * gridDim.x + blockIdx.x) * kWarpSize + threadIdx.x % kWarpSize;
  for (; pair < args.tokens * args.top_k; pair += int64_t{gridDim.x} * kThreads) place(pair);
}

template <typename Unit>
__device__ void ClearHoles(const DispatchArgs& args, const int32_t* starts, int block, int blocks_per_expert) {
  const int expert = block % args.experts, part = block / args.experts;
  const int64_t units = args.row_bytes / sizeof(Unit);
  const auto holes = args.HolesOf(expert, starts);
  if (part == 0 && threadIdx.x == 0) args.expert_offset[expert] = starts[expert + 1];
  int64_t at = holes.begin * units + part * kThreads + threadIdx.x;
#pragma unroll 1
  for (; at < holes.end * units; at += blocks_per_expert * kThreads) __stcs(static_cast<Unit*>(args.y) + at, Unit{});
}

template <typename Unit>
__device__ void WriteToRows(const DispatchArgs& args, int64_t token, int64_t column, Unit value) {
  char* const in_row_zero = static_cast<char*>(args.y) + column * sizeof(Unit);
#pragma unroll 1
  for (int slot = 0; slot < args.top_k; slot += kSlotsInFlight) {
    int32_t rows[kSlotsInFlight];
#pragma unroll
    for (int i = 0; i < kSlotsInFlight; ++i) {
      rows[i] = slot + i < args.top_k ? args.kept_rows[token * args.top_k + slot + i] : -1;
    }
#pragma unroll
    for (int i = 0; i < kSlotsInFlight; ++i) {
      char* const to = in_row_zero + static_cast<uint32_t>(rows[i]) * static_cast<uint64_t>(args.row_bytes);
      if (rows[i] >= 0) __stcs(reinterpret_cast<Unit*>(to), value);
    }
  }
}

// A block holds its share of x in shared memory, and then writes it to all the rows of those tokens.
template <typename Unit>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    FillRows(DispatchArgs args, SortedPairs sorted, Shares shares) {
  extern __shared__ uint4 room[];
  Unit* const held = reinterpret_cast<Unit*>(room) + threadIdx.x;
  const int64_t block = shares.first_block + blockIdx.x, share = shares.units_per_thread * kThreads;
  const int64_t units = shares.units, total = args.tokens * units;
  const int64_t begin = block * share, end = min(begin + share, total), mine = begin + threadIdx.x;
  const int count = args.row_bytes && mine < end ? CeilDiv(end - mine, kThreads) : 0;
  int64_t token = mine / units, column = mine - token * units;
  const int step_tokens = kThreads / units, step_columns = kThreads % units;
  // The first launch reads during the sort, which has waited for x. The others must not read into a flood of writes.
  const bool first_launch = shares.first_block == 0;
  if (!first_launch) FollowPreviousKernel();
#pragma unroll 4
  for (int i = 0; i < count; ++i) {
    StartHolding(held + i * kThreads, static_cast<const Unit*>(args.x) + mine + i * kThreads);
  }
  if (first_launch) {
    const int first = min(begin, total) / units, after_last = CeilDiv(end, units);
    const int later = CeilDiv(min(gridDim.x * share, total), units);
    FollowPreviousKernel();
    PlacePairs(args, sorted, first, after_last, later);
  }
  if (block < args.experts * shares.clearing_per_expert) {
    ClearHoles<Unit>(args, sorted.row_starts, block, shares.clearing_per_expert);
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    WriteToRows(args, token, column, held[i * kThreads]);
    token += step_tokens, column += step_columns;
    if (column >= units) ++token, column -= units;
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
  return std::clamp<int64_t>(CeilDiv(most_bytes, kBytesPerBlock), 1, std::max(16, 1024 / args.experts));
}

// Memory is slow to turn between reading and writing: a trickle of reads costs a flood of writes a sixth of its rate.
// So where writes dominate, each launch is one wave of blocks that fills all shared memory and then empties it.
// Its blocks ask for kWaveBytes even if they need less, or they would crowd onto some multiprocessors.
template <typename Unit>
void LaunchFillRows(const DispatchArgs& args, const SortedPairs& sorted, const Device& device) {
  constexpr int kWaveBytes = 48 * 1024, kLeastFanOut = 4;
  const bool in_waves =
      sizeof(Unit) == kPackBytes && std::min<int64_t>(args.top_k, args.Rows() / args.tokens) >= kLeastFanOut;
  const int most_per_thread = in_waves ? kWaveBytes / (kThreads * kPackBytes) : 4;
  const GpuProperties& gpu = PropertiesOf(device);
  const int64_t wave = gpu.multiprocessors * std::min(kBlocksPerMultiprocessor, gpu.shared_bytes / kWaveBytes);

  Shares shares{0, std::max<int64_t>(args.row_bytes / sizeof(Unit), 1), 0, ClearingBlocksPerExpert(args)};
  const int64_t total = args.tokens * shares.units, per_thread = CeilDiv(total, wave * kThreads);
  shares.units_per_thread = CeilDiv(per_thread, CeilDiv(per_thread, most_per_thread));  // for waves of equal size
  const int64_t copying = CeilDiv(total, shares.units_per_thread * kThreads);
  if (in_waves) shares.clearing_per_expert = std::max<int64_t>(shares.clearing_per_expert, copying / args.experts);
  const int64_t blocks = std::max<int64_t>(copying, args.experts * shares.clearing_per_expert);
  const size_t shared_bytes = in_waves ? kWaveBytes : shares.units_per_thread * kThreads * sizeof(Unit);
  while (shares.first_block < blocks) {
    const int64_t launched = in_waves && shares.first_block + wave < copying ? wave : blocks - shares.first_block;
    Launch(FillRows<Unit>, launched, kThreads, shared_bytes, device, args, sorted, shares);
    shares.first_block += launched;
  }
}

}  // namespace

void GateDispatch(const DispatchArgs& args, const Device& device) {
  const int pairs = args.tokens * args.top_k;
  if (pairs == 0) {
    FillBytes(args.expert_offset, 0, args.experts * sizeof(int64_t), device);
    return FillBytes(args.y, 0, args.Rows() * args.row_bytes, device);
  }
  RouteArgs choice = args.Choice();
  if (args.padded) choice.ids_by_slot = args.scatter_index;  // free until the pairs are placed
  Route(choice, device);
  const int32_t* queue = args.padded ? choice.ids_by_slot : args.ids;
  constexpr int kOneTilePerExpert = 1 << 30;
  const SortedPairs sorted = SortByExpert(queue, false, pairs, args.experts, kOneTilePerExpert, device);
  VisitBytes(CommonAlignment(args.row_bytes, args.x, args.y),
             [&](auto unit) { LaunchFillRows<decltype(unit)>(args, sorted, device); });
}

void ScoreGrad(const ScoreGradArgs& args, const Device& device) {
  Launch(ScatterScoreGrads, CeilDiv(args.tokens * 32, kThreads), kThreads, 0, device, args);
}

}  // namespace pmo::gpu
