// The team that routes. The blocks share the router's matmul, and then each chooses for every token by itself.
#pragma once

#include "kernels/fused_moe/gpu/persistent/work.cuh"
#include "kernels/route/choose.cuh"

namespace pmo::gpu::persistent {

constexpr int kMostLogitParts = 2 * kMostExperts;  // of a token

struct RoutingRoom {
  float values[kMostTokens][kMostExperts];  // in the end, each expert's weight
  uint32_t group_keys[kMostTokens][kMostGroups];
  float sums[kWarps][kPack];
  uint32_t chosen[kMostExperts / kWarpSize];  // a bit for each expert
};

template <typename T>
class Router {
 public:
  // A part of a logit is published in one word with the number of this launch, so it needs no fence or flag.
  using Parts = uint64_t[kMostTokens][kMostLogitParts];

  __device__ Router(const Args<T>& args, RoutingRoom& room, Hand<T>& hand, Parts& parts, uint32_t launch)
      : args_(args), room_(room), hand_(hand), parts_(parts), launch_(launch) {}

  __device__ void Run() {
    if (thread_ < kMostExperts / kWarpSize) room_.chosen[thread_] = 0;
    const int experts = args_.router.experts;
    experts <= 64 ? Choose<2>() : experts <= 128 ? Choose<4>() : experts <= 256 ? Choose<8>() : Choose<16>();
    Meet<kRouting, kTeam>();
    DealRoutedSlices();
    hand_.routed.Signal();
    if (warp_ < args_.tokens) WeightSharedSlices();
    Meet<kBothTeams, 2 * kTeam>();
  }

 private:
  // Of a pack of the router's columns, over one split of its rows. The warps are divided among the tokens.
  template <typename Weight>
  __device__ void PublishLogitParts(int column, int split, int splits) {
    constexpr int kAtOnce = 4, kLoads = sizeof(Weight) / 2, kEach = kPack / kLoads;
    using Weights = Pack<Weight, kEach>;
    const RouterInputs& router = args_.router;
    const int warps_each = kWarps >> (32 - __clz(args_.tokens - 1)), threads = warps_each * kWarpSize;
    const int token = min(warp_ / warps_each, args_.tokens - 1), end = args_.hidden * (split + 1) / splits;
    float sums[kPack] = {};
    for (int first = args_.hidden * split / splits + thread_ % threads; first < end; first += kAtOnce * threads) {
      Weights weights[kAtOnce][kLoads];
      T values[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int row = min(first + i * threads, end - 1);
        const auto* from =
            reinterpret_cast<const Weights*>(static_cast<const Weight*>(router.weight) + row * router.experts + column);
#pragma unroll
        for (int load = 0; load < kLoads; ++load) weights[i][load] = LoadOnce(from + load);
        values[i] = args_.x[token * args_.hidden + row];
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
#pragma unroll
        for (int j = 0; j < kPack; ++j) {
          const float sum = fmaf(values[i], weights[i][j / kEach][j % kEach], sums[j]);
          sums[j] = first + i * threads < end ? sum : sums[j];
        }
      }
    }
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      const float sum = WarpSum(sums[j]);
      if (lane_ == j) room_.sums[warp_][j] = sum;
    }
    Meet<kRouting, kTeam>();
    if (thread_ >= args_.tokens * kPack) return;
    const int owner = thread_ / kPack, expert = column + thread_ % kPack;
    float sum = router.bias && !split ? LoadLogit(router.bias, router.weight_dtype, expert) : 0.0f;
    for (int warp = 0; warp < warps_each; ++warp) sum += room_.sums[owner * warps_each + warp][thread_ % kPack];
    StoreFresh(&parts_[owner][split * router.experts + expert], uint64_t{launch_} << 32 | __float_as_uint(sum));
  }

  template <int kPerLane, int kMostSplits>
  __device__ void AwaitLogits(int splits, float (&logits)[kPerLane]) const {
    const int experts = args_.router.experts;
    for (uint32_t stale = true; __any_sync(kWholeWarp, stale);) {
      uint64_t words[kPerLane][kMostSplits];
#pragma unroll
      for (int i = 0; i < kPerLane * kMostSplits; ++i) {
        const int expert = min(i / kMostSplits * kWarpSize + lane_, experts - 1), split = i % kMostSplits;
        words[i / kMostSplits][split] = LoadFresh(&parts_[warp_][min(split, splits - 1) * experts + expert]);
      }
      stale = false;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        logits[i] = 0;
#pragma unroll
        for (int split = 0; split < kMostSplits; ++split) {
          stale |= words[i][split] >> 32 ^ launch_;
          if (split < splits) logits[i] += __uint_as_float(words[i][split]);
        }
        if (i * kWarpSize + lane_ >= experts) logits[i] = -INFINITY;
      }
    }
  }

  // A warp chooses for a token.
  template <int kPerLane>
  __device__ void Choose() {
    constexpr int kMostSplits = kMostLogitParts / kWarpSize / kPerLane;
    const RouteArgs& choice = args_.choice;
    const int packs = choice.experts / kPack, splits = min(kMostSplits, gridDim.x / packs), token = warp_;
    const int column = blockIdx.x % packs * kPack, split = blockIdx.x / packs;
    if (split >= splits) {
      Meet<kRouting, kTeam>();  // as in the others, after which `chosen` is clear
    } else if (args_.router.weight_dtype == DType::kFloat32) {
      PublishLogitParts<float>(column, split, splits);
    } else {
      PublishLogitParts<T>(column, split, splits);
    }
    if (token >= args_.tokens) return;

    float logits[kPerLane], biases[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      biases[i] = choice.bias ? choice.bias[min(i * kWarpSize + lane_, choice.experts - 1)] : 0.0f;
    }
    AwaitLogits<kPerLane, kMostSplits>(splits, logits);
    float* const weights = room_.values[token];
    const auto [expert, weight] = ChooseExperts(choice, logits, biases, weights, room_.group_keys[token]);
    __syncwarp();
    const bool reports = blockIdx.x == gridDim.x - 1;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int other = i * kWarpSize + lane_;
      weights[other] = 0;
      if (reports && other < choice.experts) {
        StoreLogit(const_cast<void*>(choice.logits), DType::kFloat32, token * choice.experts + other, logits[i]);
      }
    }
    __syncwarp();
    if (lane_ >= choice.top_k) return;
    weights[expert] = weight;
    atomicOr(&room_.chosen[expert / kWarpSize], 1u << expert % kWarpSize);
    if (reports)
      choice.weights[token * choice.top_k + lane_] = weight, choice.ids[token * choice.top_k + lane_] = expert;
  }

  // A thread describes a slice. Its expert is the one with `wanted` chosen ones before it.
  __device__ void DealRoutedSlices() {
    const int shared = args_.shared.width / kSliceWidth, each = args_.routed.width / kSliceWidth;
    const int number = static_cast<int>(blockIdx.x + thread_ * args_.busy_blocks) - shared, wanted = number / each;
    int chosen = 0, expert = 0, skipped = 0;
    uint32_t bits = 0;
#pragma unroll
    for (int word = 0; word < kMostExperts / kWarpSize; ++word) {
      if (chosen <= wanted) bits = room_.chosen[word], expert = word * kWarpSize, skipped = chosen;
      chosen += __popc(room_.chosen[word]);
    }
    if (thread_ == 0) hand_.count = Dealt(shared + chosen * each, args_.busy_blocks);
    if (number < 0 || wanted >= chosen) return;
    for (; skipped < wanted; ++skipped) bits &= bits - 1;
    expert += __ffs(bits) - 1;
    Slice<T>& slice = hand_.slices[thread_];
    Place(slice, args_.routed, expert, number % each * kSliceWidth, args_.hidden);
    for (int token = 0; token < args_.tokens; ++token) slice.weights[token] = room_.values[token][expert];
  }

  // Of this warp's token.
  template <typename Weight>
  __device__ float GateLogit() const {
    const auto* const weights = static_cast<const Weight*>(args_.gate.weight);
    float sum = 0;
#pragma unroll 16
    for (int row = lane_; row < args_.hidden; row += kWarpSize) {
      sum = fmaf(args_.x[warp_ * args_.hidden + row], weights[row], sum);
    }
    return WarpSum(sum);
  }

  __device__ void WeightSharedSlices() {
    const int slices = Dealt(args_.shared.width / kSliceWidth, args_.busy_blocks);
    float weight = 1;
    if (args_.gate.weight && slices) {
      weight = Sigmoid(args_.gate.weight_dtype == DType::kFloat32 ? GateLogit<float>() : GateLogit<T>());
    }
    for (int slice = lane_; slice < slices; slice += kWarpSize) hand_.slices[slice].weights[warp_] = weight;
  }

  const Args<T>& args_;
  RoutingRoom& room_;
  Hand<T>& hand_;
  Parts& parts_;
  const uint32_t launch_;
  const int thread_ = threadIdx.x % kTeam, warp_ = thread_ / kWarpSize, lane_ = thread_ % kWarpSize;
};

}  // namespace pmo::gpu::persistent
