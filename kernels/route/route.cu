// One warp routes one token, with the token's logits in registers.
#include "kernels/common/gpu/runtime.h"
#include "kernels/route/logits.cuh"
#include "kernels/route/route.h"
#include "kernels/route/top_k.cuh"

namespace pmo::gpu {
namespace {

constexpr int kTokensPerBlock = 4;

// Only small batches have parts.
__device__ float SumParts(const RouteArgs& args, int place) {
  const int stride = args.tokens * args.experts, last = args.parts.count - 1;
  float parts[LogitParts::kMost], sum = 0;
#pragma unroll
  for (int i = 0; i < LogitParts::kMost; ++i) parts[i] = __ldcg(args.parts.values + (min(i, last) * stride + place));
#pragma unroll
  for (int i = 0; i < LogitParts::kMost; ++i) sum += i <= last ? parts[i] : 0.0f;
  return sum;
}

// Replaces group_keys[g] by the rank key of group g. Where groups are few, a team of lanes shares each.
__device__ void ScoreGroups(const RouteArgs& args, const float* choices, uint32_t* group_keys, int lane) {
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

__device__ bool AmongBestGroups(const RouteArgs& args, const uint32_t* group_keys, int group) {
  int ahead = 0;
  for (int other = 0; other < args.num_groups; ++other) {
    ahead += group_keys[other] > group_keys[group] || (group_keys[other] == group_keys[group] && other < group);
  }
  return ahead < args.top_groups;
}

template <int kPerLane, bool kSumsParts = false>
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
    const int64_t place = token * args.experts + expert;
    if constexpr (kSumsParts) {
      logits[i] = SumParts(args, place - expert + min(expert, args.experts - 1));  // with no branch, all loads overlap
      if (expert >= args.experts) logits[i] = -INFINITY;
    } else {
      logits[i] = expert < args.experts ? LoadLogit(args.logits, args.dtype, place) : -INFINITY;
    }
    biases[i] = expert < args.experts && args.bias ? args.bias[expert] : 0.0f;
    largest = fmaxf(largest, logits[i]);
  }
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (!kSumsParts || i * kWarpSize + lane >= args.experts) break;
    StoreLogit(const_cast<void*>(args.logits), DType::kFloat32, token * args.experts + i * kWarpSize + lane, logits[i]);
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
    for (int group = lane; group < args.num_groups; group += kWarpSize) {
      values[group] = AmongBestGroups(args, shared_group_keys[warp], group);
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
  if (lane < args.top_k) {
    args.weights[token * args.top_k + lane] = weight * args.scale;
    args.ids[token * args.top_k + lane] = expert;
    if (args.ids_by_slot) args.ids_by_slot[lane * args.tokens + token] = expert;
  }
}

auto KernelFor(const RouteArgs& args) {
  if (args.parts.values)
    return args.experts <= 64 ? RouteKernel<2, true> : RouteKernel<LogitParts::kMostExperts / kWarpSize, true>;
  return args.experts <= 64    ? RouteKernel<2>
         : args.experts <= 128 ? RouteKernel<4>
         : args.experts <= 256 ? RouteKernel<8>
         : args.experts <= 512 ? RouteKernel<16>
                               : RouteKernel<kMaxExperts / kWarpSize>;
}

}  // namespace

void Route(const RouteArgs& args, const Device& device) {
  Launch(KernelFor(args), CeilDiv(args.tokens, kTokensPerBlock), kTokensPerBlock * kWarpSize, 0, device, args);
}

}  // namespace pmo::gpu
