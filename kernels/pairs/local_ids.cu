// Each block numbers the marked experts again, with a thread an expert, which is cheaper than a second launch.
#include "kernels/common/base/dtype.h"
#include "kernels/common/gpu/runtime.h"
#include "kernels/pairs/local_ids.h"
#include "kernels/route/route.h"
#include "kernels/route/top_k.cuh"

namespace pmo::gpu {
namespace {

constexpr int kLeastThreads = 128;

__device__ int64_t Element(const void* array, int bytes, int64_t index) {
  if (bytes == 1) return static_cast<const int8_t*>(array)[index];
  return bytes == 4 ? static_cast<const int32_t*>(array)[index] : static_cast<const int64_t*>(array)[index];
}

__global__ void __launch_bounds__(kMaxExperts) LocalIdsKernel(const LocalIdsArgs args) {
  FollowPreviousKernel();
  __shared__ unsigned marks[kMaxExperts / kWarpSize];  // a bit an expert
  const PairFilter& filter = args.filter;
  const int64_t pair = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int64_t id = pair < args.pairs ? Element(args.ids, args.wide_ids ? 8 : 4, pair) : -1;
  const int64_t live_pairs = filter.num_tokens ? int64_t{*filter.num_tokens} * args.top_k : args.pairs;
  const bool marked = threadIdx.x < filter.all_experts &&
                      (!filter.expert_mask || Element(filter.expert_mask, filter.mask_bytes, threadIdx.x));
  const unsigned ballot = __ballot_sync(kWholeWarp, marked);
  if (threadIdx.x % kWarpSize == 0) marks[threadIdx.x / kWarpSize] = ballot;
  __syncthreads();

  int number = -1;
  if (pair < live_pairs && id >= 0 && id < filter.all_experts) {
    const int word = id / kWarpSize, bit = id % kWarpSize;
    int below = __popc(marks[word] & ((1u << bit) - 1));
    for (int earlier = 0; earlier < word; ++earlier) below += __popc(marks[earlier]);
    if (marks[word] >> bit & 1 && below < args.experts) number = below;
  }
  if (pair < args.pairs) args.local_ids[pair] = number;
}

}  // namespace

void LocalIds(const LocalIdsArgs& args, const Device& device) {
  const int threads = RoundUp(args.filter.all_experts, kLeastThreads);
  Launch(LocalIdsKernel, CeilDiv(args.pairs, threads), threads, 0, device, args);
}

}  // namespace pmo::gpu
