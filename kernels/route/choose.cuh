// One warp chooses a token's experts, with the logits in registers. Lane l holds those of experts l, l + 32, ...
#pragma once

#include "kernels/route/logits.cuh"
#include "kernels/route/route.h"
#include "kernels/route/top_k.cuh"

namespace pmo::gpu {

struct Choice {
  int expert;
  float weight;
};

// Replaces group_keys[g] by the rank key of group g. Where groups are few, a team of lanes shares each.
__device__ inline void ScoreGroups(const RouteArgs& args, const float* choices, uint32_t* group_keys, int lane) {
  const int size = args.experts / args.num_groups, team_bits = max(__clz(args.num_groups - 1) - 27, 0);
  const int team = 1 << team_bits;
  for (int first = 0; first < args.num_groups; first += kWarpSize) {
    const int group = first + (lane >> team_bits);
    float best = -INFINITY, second = -INFINITY;
    for (int i = lane & (team - 1); i < size && group < args.num_groups; i += team) {
      const float choice = fmaxf(choices[group * size + i], -INFINITY);  // NaN ranks as -inf
      second = fmaxf(second, fminf(best, choice));
      best = fmaxf(best, choice);
    }
    for (int distance = 1; distance < team; distance *= 2) {
      const float other = __shfl_xor_sync(kWholeWarp, best, distance);
      second = fmaxf(fmaxf(second, __shfl_xor_sync(kWholeWarp, second, distance)), fminf(best, other));
      best = fmaxf(best, other);
    }
    if (group < args.num_groups && (lane & (team - 1)) == 0) {
      group_keys[group] = RankKey(size > 1 && args.group_score == GroupScore::kTop2 ? best + second : best);
    }
  }
}

__device__ inline bool AmongBestGroups(const RouteArgs& args, const uint32_t* group_keys, int group) {
  int ahead = 0;
  for (int other = 0; other < args.num_groups; ++other) {
    ahead += group_keys[other] > group_keys[group] || (group_keys[other] == group_keys[group] && other < group);
  }
  return ahead < args.top_groups;
}

// Gives lane j < top_k the j-th choice. Logits beyond the last expert are -inf. `values` and `group_keys` are the
// warp's own shared memory, for 32 * kPerLane values and for each group.
template <int kPerLane>
__device__ Choice ChooseExperts(const RouteArgs& args, const float (&logits)[kPerLane], const float (&biases)[kPerLane],
                                float* values, uint32_t* group_keys) {
  const int lane = threadIdx.x % kWarpSize;
  float scores[kPerLane], largest = -INFINITY, total = 0;
  // Ranking by logit leaves the softmax's division to the chosen few.
  const bool grouped = args.num_groups > 1, ranks_scores = args.bias || grouped;
  if (args.scoring == Scoring::kSoftmax) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) largest = fmaxf(largest, logits[i]);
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

  uint32_t keys[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int expert = i * kWarpSize + lane;
    values[expert] = ranks_scores ? scores[i] + biases[i] : logits[i];
    keys[i] = expert < args.experts ? RankKey(values[expert]) : kNeverChosen;
  }
  if (grouped) {
    __syncwarp();
    ScoreGroups(args, values, group_keys, lane);
    __syncwarp();
    for (int group = lane; group < args.num_groups; group += kWarpSize) {
      values[group] = AmongBestGroups(args, group_keys, group);
    }
    __syncwarp();
    const int size = args.experts / args.num_groups;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (!values[min(i * kWarpSize + lane, args.experts - 1) / size]) keys[i] = kNeverChosen;
    }
    __syncwarp();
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
  return {expert, weight * args.scale};
}

}  // namespace pmo::gpu
