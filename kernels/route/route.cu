// One warp routes one token, with the token's logits in registers.
#include "kernels/common/gpu/runtime.h"
#include "kernels/route/logits.cuh"
#include "kernels/route/route.h"
#include "kernels/route/top_k.cuh"

namespace pmo::gpu {
namespace {

constexpr int kTokensPerBlock = 4;

// Replaces group_keys[g] by the rank key of group g.
__device__ void ScoreGroups(const RouteArgs& args, const float* choices, uint32_t* group_keys, int lane) {
  const int size = args.experts / args.num_groups;
  for (int group = lane; group < args.num_groups; group += kWarpSize) {
    float best = -INFINITY, second = -INFINITY;
    for (int i = 0; i < size; ++i) {
      const float choice = fmaxf(choices[group * size + i], -INFINITY);  // NaN ranks as -inf
      second = fmaxf(second, fminf(best, choice));
      best = fmaxf(best, choice);
    }
    group_keys[group] = RankKey(size > 1 && args.group_score == GroupScore::kTop2 ? best + second : best);
  }
}

__device__ bool AmongBestGroups(const RouteArgs& args, const uint32_t* group_keys, int group) {
  int ahead = 0;
  for (int other = 0; other < args.num_groups; ++other) {
    ahead += group_keys[other] > group_keys[group] || (group_keys[other] == group_keys[group] && other < group);
  }
  return ahead < args.top_groups;
}

template <int kPerLane>
__global__ void __launch_bounds__(kTokensPerBlock* kWarpSize) RouteKernel(const RouteArgs args) {
  constexpr int kWidth = kPerLane * kWarpSize;
  __shared__ float shared_values[kTokensPerBlock][kWidth];
  __shared__ uint32_t shared_group_keys[kTokensPerBlock][kWidth];
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int64_t token = int64_t{blockIdx.x} * kTokensPerBlock + warp;
  FollowPreviousKernel();
  if (token >= args.tokens) return;

  float logits[kPerLane], biases[kPerLane], scores[kPerLane], largest = -INFINITY, total = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int expert = i * kWarpSize + lane;
    logits[i] = expert < args.experts ? LoadLogit(args.logits, args.dtype, token * args.experts + expert) : -INFINITY;
    biases[i] = expert < args.experts && args.bias ? args.bias[expert] : 0.0f;
    largest = fmaxf(largest, logits[i]);
  }
  // Ranking by logit leaves the softmax's division to the chosen few.
  const bool grouped = args.num_groups > 1, ranks_scores = args.bias || grouped;
  if (args.scoring == Scoring::kSoftmax) {
    largest = WarpMax(largest);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) total += scores[i] = expf(logits[i] - largest);
    total = WarpSum(total);
    if (ranks_scores) {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) scores[i] /= total;
    }
  } else {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) scores[i] = args.scoring == Scoring::kSigmoid ? Sigmoid(logits[i]) : logits[i];
  }

  float* values = shared_values[warp];
  uint32_t keys[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int expert = i * kWarpSize + lane;
    values[expert] = ranks_scores ? scores[i] + biases[i] : logits[i];
    keys[i] = expert < args.experts ? RankKey(values[expert]) : kNeverChosen;
  }
  if (grouped) {
    __syncwarp();
    ScoreGroups(args, values, shared_group_keys[warp], lane);
    __syncwarp();
    const int size = args.experts / args.num_groups;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int group = min(i * kWarpSize + lane, args.experts - 1) / size;
      if (!AmongBestGroups(args, shared_group_keys[warp], group)) keys[i] = kNeverChosen;
    }
  }
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) values[i * kWarpSize + lane] = scores[i];
  __syncwarp();

  const int expert = TopK(keys, args.top_k);
  float weight = lane < args.top_k ? values[expert] : 0.0f;
  if (args.scoring == Scoring::kSoftmax && !ranks_scores) weight /= total;
  if (args.renormalize) {
    const float sum = WarpSum(weight);
    weight /= args.scoring == Scoring::kSoftmax ? fmaxf(sum, kSoftmaxSumFloor) : sum + kSumEpsilon;
  }
  if (lane < args.top_k) {
    args.weights[token * args.top_k + lane] = weight * args.scale;
    args.ids[token * args.top_k + lane] = expert;
    if (args.ids_by_slot) args.ids_by_slot[lane * args.tokens + token] = expert;
  }
}

}  // namespace

void Route(const RouteArgs& args, const Device& device) {
  const auto kernel = args.experts <= 64    ? RouteKernel<2>
                      : args.experts <= 128 ? RouteKernel<4>
                      : args.experts <= 384 ? RouteKernel<12>
                                            : RouteKernel<kMaxExperts / kWarpSize>;
  Launch(kernel, CeilDiv(args.tokens, kTokensPerBlock), kTokensPerBlock * kWarpSize, 0, device, args);
}

}  // namespace pmo::gpu
