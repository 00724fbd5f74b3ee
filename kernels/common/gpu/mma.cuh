// A warp's product on the tensor cores.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace pmo::gpu {

// mma.m16n8k16 on float16 or bfloat16, into the four floats at `c`.
template <typename T>
__device__ void Mma(float* c, uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0, uint32_t b1) {
#define PMO_MMA(type)                                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, __half>) {
    PMO_MMA("f16");
  } else {
    PMO_MMA("bf16");
  }
#undef PMO_MMA
}

}  // namespace pmo::gpu
