// For CUDA kernels that are bound by memory: elements move in packs of 16 bytes wherever the addresses allow.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "kernels/common/base/dtype.h"
#include "kernels/common/gpu/runtime.h"

namespace pmo::gpu {

constexpr int kPackBytes = 16;

template <typename T, int kCount>
struct alignas(sizeof(T) * kCount) Pack {
  using Element = T;
  using Sum = std::conditional_t<std::is_same_v<T, double>, double, float>;
  static constexpr int kSize = kCount;

  T values[kCount];

  __device__ Sum operator[](int i) const { return static_cast<Sum>(values[i]); }

  __device__ static Pack Rounded(const Sum (&sums)[kCount]) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kCount; ++i) pack.values[i] = static_cast<T>(sums[i]);
    return pack;
  }
};

// Zeros unless wanted. It goes through whole words because nvcc would otherwise unpack the elements inside a branch,
// which waits for this load before starting the next.
template <typename P>
__device__ P LoadPackIf(bool wanted, const P* from) {
  P pack;
  if constexpr (sizeof(P) == kPackBytes) {
    uint4 words = {};
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
                 : "l"(from), "r"(int{wanted}));
    memcpy(&pack, &words, kPackBytes);
  } else {
    pack = wanted ? *from : P{};
  }
  return pack;
}

template <typename P>
__device__ void StorePack(P* to, const P& pack) {
  if constexpr (sizeof(P) == kPackBytes) {
    uint4 words;
    memcpy(&words, &pack, kPackBytes);
    __stwb(reinterpret_cast<uint4*>(to), words);
  } else {
    *to = pack;
  }
}

__device__ inline int64_t ThreadInGrid() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// The largest power of two, up to a pack, that divides a row's bytes and each of the addresses.
template <typename... Pointers>
int CommonAlignment(int64_t row_bytes, Pointers... pointers) {
  const uintptr_t bits = (uintptr_t(row_bytes | kPackBytes) | ... | reinterpret_cast<uintptr_t>(pointers));
  return bits & -bits;
}

// Calls body(T{}) with a type of 1, 2, 4, 8 or 16 bytes, for kernels that only move data.
template <typename Body>
void VisitBytes(int bytes, Body&& body) {
  if (bytes == 1) return body(uint8_t{});
  if (bytes == 2) return body(uint16_t{});
  if (bytes == 4) return body(uint32_t{});
  if (bytes == 8) return body(uint64_t{});
  return body(uint4{});
}

// Calls body(T{}) with the CUDA type of a dtype.
template <typename Body>
void VisitCudaFloat(DType dtype, Body&& body) {
  if (dtype == DType::kFloat16) return body(__half{});
  if (dtype == DType::kBFloat16) return body(__nv_bfloat16{});
  if (dtype == DType::kFloat32) return body(float{});
  return body(double{});
}

// Calls body(P{}) with a full pack of the dtype, or with a pack of one element if the alignment is less.
template <typename Body>
void VisitPack(DType dtype, int alignment, Body&& body) {
  VisitCudaFloat(dtype, [&](auto element) {
    using T = decltype(element);
    alignment == kPackBytes ? body(Pack<T, kPackBytes / sizeof(T)>{}) : body(Pack<T, 1>{});
  });
}

}  // namespace pmo::gpu
