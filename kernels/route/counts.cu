#include "kernels/common/gpu/runtime.h"
#include "kernels/route/counts.h"

namespace pmo::gpu {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) RouteToOneExpertKernel(float* weights, int32_t* ids, int64_t tokens) {
  const int64_t token = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  FollowPreviousKernel();
  if (token < tokens) weights[token] = 1, ids[token] = 0;
}

// One block, whose counters lie in shared memory. More blocks would need a launch that zeroes the result.
__global__ void __launch_bounds__(kMaxExperts)
    CountPairsKernel(const RouteArgs args, const bool* token_mask, int32_t* counts) {
  __shared__ int32_t found[kMaxExperts];
  found[threadIdx.x] = 0;
  __syncthreads();
  FollowPreviousKernel();
  const unsigned pairs = args.tokens * args.top_k;
#pragma unroll 8
  for (unsigned pair = threadIdx.x; pair < pairs; pair += kMaxExperts) {
    if (!token_mask || token_mask[pair / args.top_k]) atomicAdd(found + args.ids[pair], 1);
  }
  __syncthreads();
  if (threadIdx.x < args.experts) counts[threadIdx.x] = found[threadIdx.x];
}

}  // namespace

void RouteToOneExpert(const RouteArgs& args, const Device& device) {
  Launch(RouteToOneExpertKernel, CeilDiv(args.tokens, kThreads), kThreads, 0, device, args.weights, args.ids,
         args.tokens);
}

void CountPairs(const RouteArgs& args, const bool* token_mask, int32_t* counts, const Device& device) {
  Launch(CountPairsKernel, 1, kMaxExperts, 0, device, args, token_mask, counts);
}

}  // namespace pmo::gpu
