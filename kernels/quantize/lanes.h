// Lets the encoder's searches compile for both devices. A lane is a column: of a CPU vector, or a whole GPU thread.
#pragma once

#ifdef __CUDACC__
#include <cstdint>
#include <cstring>

#define PMO_ISA gpu
#define PMO_LANES __device__ __forceinline__
#define PMO_LANES_INLINE PMO_LANES
#define PMO_UNROLL _Pragma("unroll")

namespace pmo::gpu {

using Floats = float;
using Ints = int32_t;
using Words = uint32_t;

template <typename To, typename From>
PMO_LANES To BitCast(From value) {
  To result;
  memcpy(&result, &value, sizeof(result));
  return result;
}

PMO_LANES Floats Broadcast(float value) { return value; }
PMO_LANES Floats ToFloats(Ints value) { return value; }
PMO_LANES Ints Truncate(Floats value) { return value; }
PMO_LANES Floats Abs(Floats value) { return fabsf(value); }
PMO_LANES Floats Min(Floats a, Floats b) { return fminf(a, b); }
PMO_LANES Floats Max(Floats a, Floats b) { return fmaxf(a, b); }

}  // namespace pmo::gpu
#else
#include "kernels/common/cpu/simd.h"

#define PMO_LANES inline
#define PMO_LANES_INLINE PMO_INLINE
#define PMO_UNROLL _Pragma("GCC unroll 16")
#endif
