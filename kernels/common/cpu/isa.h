// A file named *.simd.cc is compiled once per instruction set and puts its code in the namespace PMO_ISA.
// Such a file must not instantiate templates that other files share, such as std::vector's: the linker keeps one copy.
#pragma once

namespace pmo {

enum class Isa { kPortable, kAvx2, kAvx512 };

// The best set that this processor has, capped by PADDLE_MOE_OPS_ISA (portable, avx2, avx512 or amx).
Isa BestIsa();

// Whether BestIsa() is AVX-512 and the processor can also multiply pairs of bfloat16.
bool HasBFloat16Dot();

// Likewise for fours of 8-bit integers.
bool HasByteDot();

// Likewise for tiles of bfloat16, if Linux grants their use and PADDLE_MOE_OPS_ISA is unset or amx.
bool HasAmx();

constexpr int kCacheLine = 64;  // bytes

}  // namespace pmo

// clang-format off
#ifdef __x86_64__
#define PMO_DECLARE_FOR_EACH_ISA(...) \
  namespace portable { __VA_ARGS__ } namespace avx2 { __VA_ARGS__ } namespace avx512 { __VA_ARGS__ }
#define PMO_FOR_BEST_ISA(name) \
  (BestIsa() == Isa::kAvx512 ? avx512::name : BestIsa() == Isa::kAvx2 ? avx2::name : portable::name)
#else
#define PMO_DECLARE_FOR_EACH_ISA(...) namespace portable { __VA_ARGS__ }
#define PMO_FOR_BEST_ISA(name) portable::name
#endif
// clang-format on
