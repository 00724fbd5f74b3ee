// The CUDA runtime, as host code and .cu files use it.
#pragma once

#include <cuda_runtime.h>

#include "kernels/common/device.h"

namespace pmo::gpu {

constexpr int kWarpSize = 32;
constexpr unsigned kWholeWarp = 0xffffffff;

void Check(cudaError_t status, const char* what);

struct Properties {
  int arch;  // 90 for sm_90
  int multiprocessors;
  int shared_bytes;  // the most that one block may ask for
};

const Properties& PropertiesOf(const Device& device);

// On Hopper a kernel may start while the one before it drains, so each must call FollowPreviousKernel first.
void LaunchKernel(const void* kernel, dim3 grid, dim3 block, size_t shared_bytes, const Device& device, void** args);

template <typename... Parameters, typename... Arguments>
void Launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes, const Device& device,
            Arguments... arguments) {
  [&](Parameters... converted) {
    void* pointers[] = {&converted...};
    LaunchKernel(reinterpret_cast<const void*>(kernel), grid, block, shared_bytes, device, pointers);
  }(arguments...);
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
