// One warp routes one token.
#include "kernels/common/gpu/runtime.h"
#include "kernels/route/choose.cuh"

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

template <int kPerLane, bool kSumsParts = false>
__global__ void __launch_bounds__(kTokensPerBlock* kWarpSize) RouteKernel(const RouteArgs args) {
  constexpr int kWidth = kPerLane * kWarpSize;
  __shared__ float shared_values[kTokensPerBlock][kWidth];
  __shared__ uint32_t shared_group_keys[kTokensPerBlock][kWidth];
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int64_t token = int64_t{blockIdx.x} * kTokensPerBlock + warp;
  FollowPreviousKernel();
  if (token >= args.tokens) return;

  float logits[kPerLane], biases[kPerLane];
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
  }
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (!kSumsParts || i * kWarpSize + lane >= args.experts) break;
    StoreLogit(const_cast<void*>(args.logits), DType::kFloat32, token * args.experts + i * kWarpSize + lane, logits[i]);
  }
  const auto [expert, weight] = ChooseExperts(args, logits, biases, shared_values[warp], shared_group_keys[warp]);
  if (lane < args.top_k) {
    args.weights[token * args.top_k + lane] = weight;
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
