// Element types, as kernels see them: no Paddle, no CUDA.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>

namespace pmo {

enum class DType { kFloat32, kFloat16, kBFloat16, kFloat64 };

constexpr int SizeOf(DType dtype) { return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2; }

constexpr int64_t CeilDiv(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }
constexpr int64_t RoundUp(int64_t count, int64_t unit) { return CeilDiv(count, unit) * unit; }

// For Python, through ctypes.
#define PMO_EXPORT extern "C" __attribute__((visibility("default")))

// Always inlined, so that a copy compiled for AVX-512 can never be linked into portable code.
#define PMO_INLINE inline __attribute__((always_inline))
#ifdef __CUDACC__
#define PMO_HOST_DEVICE __host__ __device__ inline
#else
#define PMO_HOST_DEVICE PMO_INLINE
#endif

template <typename To, typename From>
PMO_INLINE To BitCast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  std::memcpy(&result, &value, sizeof(result));
  return result;
}

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  PMO_INLINE explicit BFloat16(float value) {
    const uint32_t wide = BitCast<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + ((wide >> 16) & 1)) >> 16;
  }
  PMO_INLINE explicit operator float() const { return BitCast<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits;

  Float16() = default;
  PMO_INLINE explicit Float16(float value) {
    const uint32_t wide = BitCast<uint32_t>(value), magnitude = wide & 0x7fffffff;
    // Adding one half leaves a subnormal's rounded bits at the bottom of the mantissa.
    const uint32_t subnormal = BitCast<uint32_t>(BitCast<float>(magnitude) + 0.5f) - 0x3f000000;
    const uint32_t normal = (magnitude - 0x38000000 + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    const uint32_t special = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
    bits = ((wide >> 16) & 0x8000) | (magnitude >= 0x47800000 ? special : magnitude < 0x38800000 ? subnormal : normal);
  }
  PMO_INLINE explicit operator float() const {
    const uint32_t magnitude = bits & 0x7fff;
    const uint32_t subnormal = BitCast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
    const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 0x70000000 : 0x38000000);
    return BitCast<float>(uint32_t(bits & 0x8000) << 16 | (magnitude < 0x400 ? subnormal : normal));
  }
};

// Calls body(T{}) with the CPU type of a 32- or 16-bit dtype.
template <typename Body>
void VisitFloat(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::kFloat32:
      return body(float{});
    case DType::kFloat16:
      return body(Float16{});
    case DType::kBFloat16:
      return body(BFloat16{});
    default:
      throw std::invalid_argument("this kernel takes float32, float16 or bfloat16");
  }
}

}  // namespace pmo
