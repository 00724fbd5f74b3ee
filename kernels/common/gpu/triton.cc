#include "kernels/common/gpu/triton.h"

#include <mutex>
#include <stdexcept>
#include <string>

#include "kernels/common/base/errors.h"
#include "kernels/common/gpu/driver.h"

namespace pmo::gpu::triton {
namespace {

CUfunction Load(Cubin& cubin, int device) {
  std::atomic<void*>& slot = cubin.functions[device];
  if (void* loaded = slot.load(std::memory_order_acquire)) return static_cast<CUfunction>(loaded);
  static std::mutex loading;
  const std::lock_guard lock(loading);
  if (!slot.load()) {
    CUmodule module;
    CUfunction function;
    CheckDriver(PMO_DRIVER(cuModuleLoadData)(&module, cubin.image), "loading", cubin.name);
    CheckDriver(PMO_DRIVER(cuModuleGetFunction)(&function, module, cubin.name), "finding", cubin.name);
    CheckDriver(
        PMO_DRIVER(cuFuncSetAttribute)(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, cubin.shared_bytes),
        "reserving shared memory for", cubin.name);
    slot.store(function, std::memory_order_release);
  }
  return static_cast<CUfunction>(slot.load());
}

}  // namespace

void Parameters::AddTensorMap(const void* data, int rank, const int64_t* shape, const int64_t* strides,
                              const TensorMapFormat& format) {
  // The driver lists axes innermost first, and leaves out the innermost stride.
  cuuint64_t sizes[kMaxRank], byte_strides[kMaxRank];
  cuuint32_t block[kMaxRank], steps[kMaxRank];
  for (int axis = 0; axis < rank; ++axis) {
    sizes[axis] = shape[rank - 1 - axis];
    byte_strides[axis] = strides[rank - 1 - axis] * format.element_bytes;
    block[axis] = format.block[rank - 1 - axis];
    steps[axis] = 1;
  }
  auto* map = static_cast<CUtensorMap*>(Reserve(sizeof(CUtensorMap), kMaxAlignment));
  CheckDriver(
      PMO_DRIVER(cuTensorMapEncodeTiled)(map, static_cast<CUtensorMapDataType>(format.dtype), rank,
                                         const_cast<void*>(data), sizes, byte_strides + 1, block, steps,
                                         CU_TENSOR_MAP_INTERLEAVE_NONE, static_cast<CUtensorMapSwizzle>(format.swizzle),
                                         CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
      "describing a tensor for", kernel_);
  for (int axis = 0; axis < rank; ++axis) AddInteger<int32_t>("a tensor's size", shape[axis], 1);
  for (int axis = 0; axis < rank; ++axis) Add(strides[axis]);
}

void Parameters::ThrowUnfit(const char* name, int64_t value) const {
  throw std::invalid_argument(std::string(name) + " is " + std::to_string(value) + ", too large or not aligned for " +
                              kernel_);
}

void Cubin::Launch(const Device& device, Grid grid, Parameters& parameters) {
  Require(grid.x <= INT32_MAX && grid.y <= UINT16_MAX && grid.z <= UINT16_MAX, "the inputs are too large for ", name);
  Require(device.index < kMaxDevices, "GPU ", device.index, " is beyond the first ", kMaxDevices);
  // Triton appends two scratch pointers, which these kernels do not use.
  parameters.Add<void*>(nullptr);
  parameters.Add<void*>(nullptr);
  Submit({name,
          Load(*this, device.index),
          {unsigned(grid.x), unsigned(grid.y), unsigned(grid.z)},
          {unsigned(threads)},
          unsigned(shared_bytes)},
         parameters, device);
}

void ThrowNoCubin(const char* kernel, int arch) {
  throw std::runtime_error(std::string("this build has no ") + kernel + " for sm_" + std::to_string(arch) +
                           "; rebuild paddle_moe_ops with this GPU in PADDLE_CUDA_ARCH_LIST");
}

}  // namespace pmo::gpu::triton
