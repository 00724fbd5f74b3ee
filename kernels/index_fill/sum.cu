#include <algorithm>

#include "kernels/common/gpu/pack.cuh"
#include "kernels/index_fill/cursor.cuh"
#include "kernels/index_fill/index_fill.h"

namespace pmo::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kMostBlocks = 1024;
constexpr int kInFlight = 4;

// Complex numbers are read as pairs of floats. Every stride is even, so a thread sees only real or imaginary parts,
// and threads 0 to parts - 1 end with the block's sums.
template <typename Sum>
__device__ Sum SumOverBlock(Sum sum, int parts) {
  __shared__ Sum sums[kThreads];
  sums[threadIdx.x] = sum;
  for (int half = kThreads / 2; half >= parts; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) sums[threadIdx.x] = sum += sums[threadIdx.x + half];
  }
  return sum;
}

template <typename T, typename Sum>
__global__ void __launch_bounds__(kThreads)
    SumPerBlock(Slices slices, Cursor step, const uint8_t* marks, const T* x, int parts, Sum* block_sums) {
  FollowPreviousKernel();
  const int64_t threads = int64_t{gridDim.x} * kThreads, elements = slices.Elements();
  Cursor cursor = Cursor::At(ThreadInGrid(), slices.length, slices.inner);
  Sum sum = 0;
#pragma unroll 1
  for (int64_t at = ThreadInGrid(); at < elements;) {
    T values[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i, at += threads, cursor.Advance(step, slices.length, slices.inner)) {
      values[i] = marks[cursor.slice] && at < elements ? x[at] : T{};
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) sum += static_cast<Sum>(values[i]);
  }
  sum = SumOverBlock(sum, parts);
  if (threadIdx.x < parts) block_sums[blockIdx.x * parts + threadIdx.x] = sum;
}

template <typename T, typename Sum>
__global__ void __launch_bounds__(kThreads) SumBlocks(const Sum* block_sums, int blocks, int parts, T* total) {
  FollowPreviousKernel();
  Sum sum = 0;
  for (int i = threadIdx.x; i < blocks * parts; i += kThreads) sum += block_sums[i];
  sum = SumOverBlock(sum, parts);
  if (threadIdx.x < parts) total[threadIdx.x] = static_cast<T>(sum);
}

template <typename T, typename Sum>
void SumAs(Slices slices, const void* x, int parts, void* total, const Device& device) {
  slices.inner *= parts;
  const int blocks = std::min<int64_t>(CeilDiv(slices.Elements(), kThreads * kInFlight), kMostBlocks);
  Sum* block_sums = device.Scratch<Sum>(blocks * parts);
  if (blocks > 0) {
    Launch(SumPerBlock<T, Sum>, blocks, kThreads, 0, device, slices,
           Cursor::At(blocks * kThreads, slices.length, slices.inner), MarkSlices(slices, device),
           static_cast<const T*>(x), parts, block_sums);
  }
  Launch(SumBlocks<T, Sum>, 1, kThreads, 0, device, block_sums, blocks, parts, static_cast<T*>(total));
}

}  // namespace

void SumSlices(const Slices& slices, const void* x, Arithmetic arithmetic, void* sum, const Device& device) {
  if (arithmetic.kind == Arithmetic::Kind::kBool) return SumAs<bool, uint64_t>(slices, x, 1, sum, device);
  if (arithmetic.kind == Arithmetic::Kind::kInteger) {
    return VisitBytes(slices.element_bytes, [&](auto element) {
      using T = decltype(element);
      if constexpr (std::is_integral_v<T>) SumAs<T, uint64_t>(slices, x, 1, sum, device);
    });
  }
  VisitCudaFloat(arithmetic.dtype,
                 [&](auto element) { SumAs<decltype(element), double>(slices, x, arithmetic.parts, sum, device); });
}

}  // namespace pmo::gpu
