#include "kernels/common/gpu/runtime.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/common/gpu/driver.h"

namespace pmo::gpu {
namespace {

constexpr size_t kSharedBytesWithoutAsking = 48 * 1024;

int Attribute(cudaDeviceAttr attribute, int device) {
  int value;
  Check(cudaDeviceGetAttribute(&value, attribute, device), "reading the GPU's properties");
  return value;
}

std::vector<GpuProperties> ReadProperties() {
  int count;
  Check(cudaGetDeviceCount(&count), "counting GPUs");
  std::vector<GpuProperties> all;
  for (int gpu = 0; gpu < count; ++gpu) {
    all.push_back(
        {10 * Attribute(cudaDevAttrComputeCapabilityMajor, gpu) + Attribute(cudaDevAttrComputeCapabilityMinor, gpu),
         Attribute(cudaDevAttrMultiProcessorCount, gpu), Attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, gpu)});
  }
  return all;
}

}  // namespace

void Check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not report this error again
  std::string message = std::string(what) + " failed: " + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    message += "; rebuild paddle_moe_ops with this GPU in PADDLE_CUDA_ARCH_LIST";
  }
  throw std::runtime_error(message);
}

void* FindInDriver(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  return driver ? dlsym(driver, name) : nullptr;
}

void MakeCurrent(int index) { Check(cudaSetDevice(index), "choosing the GPU"); }

const GpuProperties& PropertiesOf(const Device& device) {
  static const std::vector<GpuProperties> all = ReadProperties();
  return all.at(device.index);
}

void FillBytes(void* to, int byte, int64_t count, const Device& device) {
  if (count <= 0) return;
  Check(cudaMemsetAsync(to, byte, count, static_cast<cudaStream_t>(AfterHeldLaunches(device.stream))),
        "filling memory");
}

void* FunctionOf(const void* kernel, size_t shared_bytes, const Device& device) {
  cudaFunction_t function;
  Check(cudaGetFuncBySymbol(&function, kernel), "loading a kernel");
  if (shared_bytes > kSharedBytesWithoutAsking) {
    // Always the most: the limit is shared by all threads that launch this kernel.
    cudaFuncAttributes attributes;
    Check(cudaFuncGetAttributes(&attributes, kernel), "reading a kernel's attributes");
    const int most = PropertiesOf(device).shared_bytes - attributes.sharedSizeBytes;
    Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most), "raising shared memory");
  }
  return function;
}

}  // namespace pmo::gpu
