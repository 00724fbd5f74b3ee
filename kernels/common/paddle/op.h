// What every op.cc needs from Paddle. No other kernel file includes Paddle's tensors.
#pragma once

#include <vector>

#include "kernels/common/base/device.h"
#include "kernels/common/base/dtype.h"
#include "kernels/common/base/errors.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/ext/tensor_compat.h"

// Runs cpu::call, or gpu::call if the tensor is on a GPU.
#ifdef PADDLE_WITH_CUDA
#define PMO_ON_DEVICE_OF(tensor, call) ((tensor).is_gpu() ? gpu::call : cpu::call)
#else
#define PMO_ON_DEVICE_OF(tensor, call) cpu::call
#endif

namespace pmo {

using paddle::Tensor;
using Shape = std::vector<int64_t>;
using Options = std::vector<int64_t>;  // every op's spare attribute: adding one later would break exported graphs

inline bool Present(const Tensor& tensor) { return tensor.defined() && tensor.numel() > 0; }

// Paddle 2 has no such type.
bool IsFloat8E4m3(paddle::DataType dtype);

// The dispatcher makes an op's inputs contiguous. This is for calls that go round it.
bool IsContiguous(const Tensor& dense);

// An uninitialised tensor that an op may return even if it has no elements.
Tensor NewOutput(const Shape& shape, paddle::DataType dtype, const paddle::Place& place);

// The gradient of an input: uninitialised if a kernel will write it, else zeros.
inline Tensor NewGradient(const Tensor& input, bool written) {
  if (written || !Present(input)) return NewOutput(input.shape(), input.dtype(), input.place());
  return paddle::full(input.shape(), 0, input.dtype(), input.place());
}

// Null for an absent or empty tensor.
template <typename T = void>
T* Data(const Tensor& tensor) {
  return Present(tensor) ? static_cast<T*>(const_cast<void*>(tensor.data())) : nullptr;
}

inline DType FloatType(const Tensor& tensor, const char* name) {
  switch (tensor.dtype()) {
    case paddle::DataType::FLOAT32:
      return DType::kFloat32;
    case paddle::DataType::FLOAT16:
      return DType::kFloat16;
    case paddle::DataType::BFLOAT16:
      return DType::kBFloat16;
    default:
      Require(tensor.dtype() == paddle::DataType::FLOAT64, name, " is ", tensor.dtype(), " but must be floating-point");
      return DType::kFloat64;
  }
}

inline void RequireSamePlace(const Tensor& tensor, const char* name, const Tensor& lead, const char* lead_name) {
  if (!Present(tensor)) return;
  Require(tensor.place() == lead.place(), name, " is on ", tensor.place(), " but must be on ", lead.place(), ", like ",
          lead_name);
}

// A Device's `allocate`. It owns what it hands out.
std::function<void*(int64_t bytes)> ScratchOn(const paddle::Place& place, void* stream);

namespace gpu {
void MakeCurrent(int index);  // in gpu/runtime.cc, whose header would bring CUDA's headers to every op
}

// The device that a tensor lives on. A GPU becomes the current one of this thread, as launches need.
inline Device DeviceOf(const Tensor& tensor, const char* name) {
#ifdef PADDLE_WITH_CUDA
  if (tensor.is_gpu()) {
    const int index = tensor.place().GetDeviceId();
    gpu::MakeCurrent(index);  // first: a tensor gives the stream of the current GPU, not of its own
    void* stream = tensor.stream();
    return {GpuStream(stream), index, ScratchOn(tensor.place(), stream)};
  }
#endif
  Require(tensor.is_cpu(), name, " is on ", tensor.place(), " but must be on the CPU or a CUDA GPU");
  return {GpuStream(), 0, ScratchOn(tensor.place(), nullptr)};
}

}  // namespace pmo
