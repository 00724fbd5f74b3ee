#include "kernels/common/gpu.h"

#include <stdexcept>
#include <string>
#include <vector>

namespace pmo::gpu {
namespace {

constexpr size_t kSharedBytesWithoutAsking = 48 * 1024;

int Attribute(cudaDeviceAttr attribute, int device) {
  int value;
  Check(cudaDeviceGetAttribute(&value, attribute, device), "reading the GPU's properties");
  return value;
}

std::vector<Properties> ReadProperties() {
  int count;
  Check(cudaGetDeviceCount(&count), "counting GPUs");
  std::vector<Properties> all;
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
  if (status == cudaErrorNoKernelImageForDevice) {
    message += "; rebuild paddle_moe_ops with this GPU in PADDLE_CUDA_ARCH_LIST";
  }
  throw std::runtime_error(message);
}

void MakeCurrent(int index) { Check(cudaSetDevice(index), "choosing the GPU"); }

const Properties& PropertiesOf(const Device& device) {
  static const std::vector<Properties> all = ReadProperties();
  return all.at(device.index);
}

void LaunchKernel(const void* kernel, dim3 grid, dim3 block, size_t shared_bytes, const Device& device, void** args) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  const Properties& properties = PropertiesOf(device);
  if (shared_bytes > kSharedBytesWithoutAsking) {
    // Always the most: the limit is shared by all threads that launch this kernel.
    cudaFuncAttributes attributes;
    Check(cudaFuncGetAttributes(&attributes, kernel), "reading a kernel's attributes");
    const int most = properties.shared_bytes - attributes.sharedSizeBytes;
    Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most), "raising shared memory");
  }
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      grid, block, shared_bytes, static_cast<cudaStream_t>(device.stream), &overlap, properties.arch >= 90};
  Check(cudaLaunchKernelExC(&config, kernel, args), "launching a kernel");
}

}  // namespace pmo::gpu
