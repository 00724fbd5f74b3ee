// A warp a strip, so that the usual call, which finds nothing changed, is one short wave of blocks.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/common/gpu/runtime.h"
#include "kernels/shuffle/shuffle.h"

namespace pmo::gpu {
namespace {

constexpr int kWarps = 8;

template <typename Scale>
__global__ void __launch_bounds__(kWarps* kStripColumns) ShuffleKernel(const ShuffleArgs args) {
#if __CUDA_ARCH__ >= 900
  // Not FollowPreviousKernel: the next kernel may take weights for constants, so it must not start early.
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  const int64_t number = int64_t{blockIdx.x} * kWarps + threadIdx.y;
  if (number * kStripColumns >= args.columns) return;
  const ShuffledStrip<Scale> strip(args, blockIdx.y, number);
  if (!args.refresh || __any_sync(~0u, strip.Changed(threadIdx.x))) strip.Write(threadIdx.x, kStripColumns);
}

}  // namespace

void Shuffle(const ShuffleArgs& args, const Device& device) {
  const auto kernel = args.scale_type == DType::kFloat32   ? ShuffleKernel<float>
                      : args.scale_type == DType::kFloat16 ? ShuffleKernel<__half>
                                                           : ShuffleKernel<__nv_bfloat16>;
  const dim3 grid(CeilDiv(args.columns, kWarps * kStripColumns), args.experts);
  Launch(kernel, grid, dim3(kStripColumns, kWarps), 0, device, args);
}

}  // namespace pmo::gpu
