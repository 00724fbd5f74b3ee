// The search of beam.h and costs_to_go.h, by a whole block and in floats. A level is its float16 itself.
#pragma once

#include <cuda_fp16.h>

#include "kernels/common/gpu/runtime.h"
#include "kernels/quantize/lanes.h"
#include "kernels/trellis_search/code.h"

namespace pmo::gpu {

using namespace trellis;

constexpr int kBeamThreads = kPaths * kPaths;
constexpr float kLevel = 0x1p-20f;

template <typename Code>
struct BeamMemory {
  static constexpr int kPaddedRows = kGroupRows + 4;  // spreads the paths over the banks
  alignas(16) float to_go[kSteps + 1][Code::kStates];
  alignas(16) float targets[2][kPaths][kPaddedRows];
  alignas(16) float weights[kGroupRows];  // the search's input
  float costs[2][kPaths];
  uint32_t trail[kSteps + 1][kPaths];  // after so many steps: a path's parent << 16 | its last window
  uint32_t windows[kSteps];            // its output
  uint32_t seam;
};

template <typename Code>
class Beam {
 public:
  static PMO_LANES float2 Levels(uint32_t window) {
    return __half22float2(BitCast<__half2>(window * Code::kMultiplier & kTrellisLevelMask * 0x10001));
  }

  PMO_LANES explicit Beam(BeamMemory<Code>& memory) : at_(memory) {
#pragma unroll
    for (int i = 0; i < kOwnWindows; ++i) levels_[i] = Levels(OwnWindow(i));
  }

  // All threads call it, after a barrier, and it ends with one. `feedback` is null, or the group's own [64, 64] of the
  // metric.
  PMO_LANES void Search(const float* feedback, States seams) {
    GoBack(kSeamSteps, 0, {0, Code::kStates - 1}, nullptr);
    GoBack(kSteps, kSteps - kSeamSteps, seams, at_.to_go[0]);
    if (threadIdx.x < kWarpSize) ChooseSeam();
    __syncthreads();

    const uint32_t seam = at_.seam;
    if (threadIdx.x < kPaths) at_.trail[0][threadIdx.x] = seam, at_.costs[0][threadIdx.x] = 0;
    Four(at_.targets[0][threadIdx.x / kPaths], threadIdx.x % kPaths) = Four(at_.weights, threadIdx.x % kPaths);
    GoBack(kSteps, 1, {seam, seam}, nullptr);
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) GoForward(step, feedback);
    if (threadIdx.x == 0) TraceBack();
    __syncthreads();
  }

 private:
  static constexpr int kOwnWindows = Code::kWindows / kBeamThreads, kStateThreads = kBeamThreads / Code::kStates;

  // A thread's windows leave one state. Their fours are in an order that spreads the threads over the banks.
  static PMO_LANES uint32_t OwnWindow(int i) { return threadIdx.x * kOwnWindows + (i ^ threadIdx.x / 2 % 4 * 4); }

  static PMO_LANES float4& Four(float* values, int i) { return reinterpret_cast<float4*>(values)[i]; }
  static PMO_LANES float2 Pair(const float* values, int i) { return reinterpret_cast<const float2*>(values)[i]; }

  static PMO_LANES float PlusDistance(float cost, float2 a, float2 b) {
    return fmaf(a.x - b.x, a.x - b.x, fmaf(a.y - b.y, a.y - b.y, cost));
  }

  // Costs are not negative, so their bits order as they do. The tag takes the place of the last eight.
  static PMO_LANES uint32_t Rank(float cost, uint32_t tag) { return (BitCast<uint32_t>(cost) & ~kTagMask) | tag; }

  template <int kThreads>
  static PMO_LANES uint32_t LeastOf(uint32_t value) {
#pragma unroll
    for (int span = 1; span < kThreads; span *= 2) value = min(value, __shfl_xor_sync(kWholeWarp, value, span));
    return value;
  }

  // From the states `ends`, which cost nothing unless there are `end_costs`.
  PMO_LANES void GoBack(int from, int to, States ends, const float* end_costs) {
    if (const uint32_t state = threadIdx.x; state < Code::kStates) {
      at_.to_go[from][state] = state < ends.first || state > ends.last ? INFINITY : end_costs ? end_costs[state] : 0;
    }
    __syncthreads();
#pragma unroll 1
    for (int step = from - 1; step >= to; --step) {
      const float2 target = Pair(at_.weights, step);
      float least = INFINITY;
#pragma unroll
      for (int i = 0; i < kOwnWindows; i += 4) {
        const float4 rest = Four(at_.to_go[step + 1], OwnWindow(i) % Code::kStates / 4);
        least =
            fminf(least, fminf(PlusDistance(rest.x, levels_[i], target), PlusDistance(rest.y, levels_[i + 1], target)));
        least = fminf(
            least, fminf(PlusDistance(rest.z, levels_[i + 2], target), PlusDistance(rest.w, levels_[i + 3], target)));
      }
      least = BitCast<float>(LeastOf<kStateThreads>(BitCast<uint32_t>(least)));
      if (threadIdx.x % kStateThreads == 0) at_.to_go[step][threadIdx.x / kStateThreads] = least;
      __syncthreads();
    }
  }

  // By the first warp.
  PMO_LANES void ChooseSeam() {
    constexpr int kFirst = kSteps - kSeamSteps;
    uint32_t best = ~0u;
    for (uint32_t i = threadIdx.x; i < Code::kStates; i += kWarpSize) best = min(best, Rank(at_.to_go[kFirst][i], i));
    uint32_t state = LeastOf<kWarpSize>(best) & kTagMask;
#pragma unroll 1
    for (int step = kFirst; step < kSteps; ++step) {
      best = ~0u;
      for (uint32_t branch = threadIdx.x; branch < Code::kBranches; branch += kWarpSize) {
        const uint32_t window = state * Code::kBranches + branch, next = window % Code::kStates;
        best = min(best, Rank(PlusDistance(at_.to_go[step + 1][next], Levels(window), Pair(at_.weights, step)), next));
      }
      state = LeastOf<kWarpSize>(best) & kTagMask;
    }
    if (threadIdx.x == 0) at_.seam = state;
  }

  // Half a warp makes each new path. Its threads try a parent each, and then update four targets each.
  PMO_LANES void GoForward(int step, const float* feedback) {
    const int path = threadIdx.x / kPaths, part = threadIdx.x % kPaths, now = step % 2;
    const float4* const rows = reinterpret_cast<const float4*>(feedback);
    const float4 even = feedback ? __ldg(rows + 2 * step * kPaths + part) : float4{};
    const float4 odd = feedback ? __ldg(rows + (2 * step + 1) * kPaths + part) : float4{};

    const uint32_t first = at_.trail[step][part] % Code::kStates * Code::kBranches + path;
    const float2 target = Pair(at_.targets[now][part], step);
    const float cost = at_.costs[now][part];
    uint32_t best = ~0u;
#pragma unroll
    for (int high = 0; high < Code::kBranches; high += kPaths) {
      const float rest = at_.to_go[step + 1][(first + high) % Code::kStates];
      best = min(best, Rank(PlusDistance(cost + rest, Levels(first + high), target), high + part));
    }
    best = LeastOf<kPaths>(best) & kTagMask;

    const uint32_t parent = best % kPaths;
    const uint32_t window = at_.trail[step][parent] % Code::kStates * Code::kBranches + best - parent + path;
    const float2 levels = Levels(window), weights = Pair(at_.weights, step);
    const float x = weights.x - levels.x, y = weights.y - levels.y;
    const float4 old = Four(at_.targets[now][parent], part);
    Four(at_.targets[1 - now][path], part) = {old.x + x * even.x + y * odd.x, old.y + x * even.y + y * odd.y,
                                              old.z + x * even.z + y * odd.z, old.w + x * even.w + y * odd.w};
    if (part == 0) {
      at_.trail[step + 1][path] = parent << 16 | window;
      at_.costs[1 - now][path] = PlusDistance(at_.costs[now][parent], levels, Pair(at_.targets[now][parent], step));
    }
    __syncthreads();
  }

  // Only the path that the seam's last four bits name can end there.
  PMO_LANES void TraceBack() {
#pragma unroll 1
    for (int step = kSteps, path = at_.seam % kPaths; step > 0; path = at_.trail[step--][path] >> 16) {
      at_.windows[step - 1] = at_.trail[step][path] & 0xffff;
    }
  }

  BeamMemory<Code>& at_;
  float2 levels_[kOwnWindows];
};

}  // namespace pmo::gpu
