// The CUDA runtime, as host code and .cu files use it.
#pragma once

#include <cuda_runtime.h>

#include "kernels/common/gpu/launch.h"

namespace pmo::gpu {

constexpr int kWarpSize = 32;
constexpr unsigned kWholeWarp = 0xffffffff;

void Check(cudaError_t status, const char* what);

void FillBytes(void* to, int byte, int64_t count, const Device& device);

// The CUfunction of a __global__ function, allowed this much shared memory.
void* FunctionOf(const void* kernel, size_t shared_bytes, const Device& device);

template <Residence kResidence = Residence::kAny, typename... Parameters, typename... Arguments>
void Launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, unsigned shared_bytes, const Device& device,
            Arguments... arguments) {
  ParameterValues values;
  (values.Add<Parameters>(arguments), ...);
  void* const function = FunctionOf(reinterpret_cast<const void*>(kernel), shared_bytes, device);
  Submit({"a kernel", function, {grid.x, grid.y, grid.z}, {block.x, block.y, block.z}, shared_bytes, kResidence},
         values, device);
}

#ifdef __CUDACC__
// Waits for the stream's previous kernel and its writes, then lets the next one start.
__device__ inline void FollowPreviousKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
#endif

}  // namespace pmo::gpu
