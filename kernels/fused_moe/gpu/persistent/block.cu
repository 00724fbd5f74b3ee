#include "kernels/fused_moe/gpu/persistent/block.h"
#include "kernels/fused_moe/gpu/persistent/multiplying.cuh"
#include "kernels/fused_moe/gpu/persistent/routing.cuh"
#include "kernels/fused_moe/plan.h"

namespace pmo::gpu::persistent {
namespace {

// A launch takes more than half of every multiprocessor's shared memory at once, so no two on a device overlap, and all
// can use these without clearing them. The counter reaches the next multiple of kMostBlocks with a launch's last block.
__device__ uint64_t finished_blocks;
__device__ uint64_t logit_parts[kMostTokens][kMostLogitParts];

template <typename T>
struct Room {
  MultiplyingRoom<T> multiplying;
  RoutingRoom routing;
  Hand<T> hand;
};
static_assert(sizeof(Room<__half>) > 114 << 10);

// A warp sums a pack of y: two lanes side by side, and sixteen such pairs over the blocks.
template <typename T>
__device__ void SumBlocks(const Args<T>& args) {
  constexpr int kAtOnce = 9;  // which covers an H100 in one round of loads
  const int lane = threadIdx.x % kWarpSize, blocks = args.busy_blocks, size = args.tokens * args.hidden;
  const int warp_in_grid = threadIdx.x / kWarpSize * gridDim.x + blockIdx.x;
  for (int place = warp_in_grid * kPack + lane % 2 * 4; place < size; place += 2 * kWarps * gridDim.x * kPack) {
    float sums[4] = {};
    for (int first = lane / 2; first < blocks; first += 16 * kAtOnce) {
      float4 parts[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        parts[i] = __ldcg(reinterpret_cast<const float4*>(args.parts + min(first + 16 * i, blocks - 1) * size + place));
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + 16 * i < blocks)
          sums[0] += parts[i].x, sums[1] += parts[i].y, sums[2] += parts[i].z, sums[3] += parts[i].w;
      }
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) sums[i % 4] += __shfl_xor_sync(kWholeWarp, sums[i % 4], 2 << i / 4);
    if (lane < 2) *reinterpret_cast<Pack<T, 4>*>(args.y + place) = Pack<T, 4>::Rounded(sums);
  }
}

template <typename T>
__global__ void __launch_bounds__(2 * kTeam, 1) BlockKernel(const __grid_constant__ Args<T> args) {
#if __CUDA_ARCH__ >= 900
  extern __shared__ uint4 shared_memory[];
  auto& [multiplying, routing, hand] = *reinterpret_cast<Room<T>*>(shared_memory);
  const int column = (blockIdx.x + threadIdx.x * args.busy_blocks) * kSliceWidth;
  if (column < args.shared.width) Place(hand.slices[threadIdx.x], args.shared, 0, column, args.hidden);
  if (threadIdx.x == 0) hand.routed.Expect(kTeam);
  __syncthreads();
  FollowPreviousKernel();

  uint64_t launch = 0;
  if (threadIdx.x < kTeam) {
    MultiplySlices(args, multiplying, hand);
  } else {
    launch = LoadFresh(&finished_blocks) / kMostBlocks + 1;
    Router<T>(args, routing, hand, logit_parts, launch).Run();
  }
  __syncthreads();
  if (threadIdx.x == kTeam) {
    CountAndAwait(&finished_blocks, blockIdx.x ? 1 : kMostBlocks + 1 - gridDim.x, launch * kMostBlocks);
  }
  __syncthreads();
  SumBlocks(args);
#endif
}

template <typename T>
Experts<T> ExpertsOf(const MoeInputs& in) {
  return {static_cast<const T*>(in.w1.data), static_cast<const T*>(in.w2.data), static_cast<int>(in.intermediate())};
}

// One token's slices are known in number. Fewer blocks with equal hands then end sooner than all with unequal ones.
int BusyBlocks(const Block& block, int blocks) {
  const int64_t slices = MostSlices(block);
  return block.routed.tokens == 1 ? CeilDiv(slices, CeilDiv(slices, blocks)) : blocks;
}

template <typename T>
void LaunchBlock(const Block& block, void* y, const BlockResults& results, const Device& device) {
  const MoeInputs& in = block.routed;
  const int blocks = PropertiesOf(device).multiprocessors;
  const Args<T> args{.x = static_cast<const T*>(in.x),
                     .tokens = static_cast<int>(in.tokens),
                     .hidden = static_cast<int>(in.hidden()),
                     .busy_blocks = BusyBlocks(block, blocks),
                     .shared = block.shared ? ExpertsOf<T>(*block.shared) : Experts<T>{},
                     .routed = ExpertsOf<T>(in),
                     .router = *block.router,
                     .gate = block.shared_gate.value_or(RouterInputs{}),
                     .choice = ChoiceOf(block, results),
                     .parts = device.Scratch<float>(blocks * in.tokens * in.hidden()),
                     .y = static_cast<T*>(y)};
  Launch<Residence::kAllAtOnce>(BlockKernel<T>, blocks, 2 * kTeam, sizeof(Room<T>), device, args);
}

}  // namespace

bool TryBlock(const Block& block, void* y, const BlockResults& results, const Device& device) {
  if (results.preactivation || !WorthPersisting(block, PropertiesOf(device))) return false;
  Report(Pass::kForward, {.persistent = true});
  (block.routed.dtype == DType::kFloat16 ? LaunchBlock<__half> : LaunchBlock<__nv_bfloat16>)(block, y, results, device);
  return true;
}

}  // namespace pmo::gpu::persistent
