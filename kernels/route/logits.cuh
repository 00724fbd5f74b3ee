// Reading and writing logits of any float dtype. The branch is uniform and costs less than a kernel per dtype.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/common/base/dtype.h"

namespace pmo::gpu {

__device__ inline float LoadLogit(const void* logits, DType dtype, int64_t index) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(logits)[index];
  const uint16_t bits = static_cast<const uint16_t*>(logits)[index];
  return dtype == DType::kFloat16 ? __half2float(__ushort_as_half(bits)) : __uint_as_float(uint32_t{bits} << 16);
}

__device__ inline void StoreLogit(void* logits, DType dtype, int64_t index, float value) {
  if (dtype == DType::kFloat32) {
    static_cast<float*>(logits)[index] = value;
  } else if (dtype == DType::kFloat16) {
    static_cast<__half*>(logits)[index] = __float2half(value);
  } else {
    static_cast<__nv_bfloat16*>(logits)[index] = __float2bfloat16(value);
  }
}

__device__ inline float Sigmoid(float logit) { return 1.0f / (1.0f + expf(-logit)); }

}  // namespace pmo::gpu
