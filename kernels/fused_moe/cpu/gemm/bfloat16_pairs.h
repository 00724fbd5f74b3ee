// The AVX512-BF16 instructions, which only run if HasBFloat16Dot(). They are written as assembly so that the rest of
// the AVX-512 code needs no second compilation. They treat subnormal numbers as zero.
#pragma once

#include "kernels/common/cpu/simd.h"

namespace pmo::PMO_ISA {

#ifdef __AVX512F__
constexpr bool kCanPair = true;

// Each lane of a and b holds two bfloat16.
PMO_INLINE Floats AddPairProducts(Floats a, Floats b, Floats sums) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

// All of `low`, then all of `high`, as bfloat16.
PMO_INLINE Words RoundToHalves(Floats low, Floats high) {
  Words halves;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(halves) : "v"(low), "v"(high));
  return halves;
}

// Each lane of `low` beside the same lane of `high`, as bfloat16.
PMO_INLINE Words RoundToPairs(Floats low, Floats high) {
  const Words order = LaneNumbers() * 0x10001 + (kLanes << 16);
  return BitCast<Words>(_mm512_permutexvar_epi16(BitCast<__m512i>(order), BitCast<__m512i>(RoundToHalves(low, high))));
}
#else
constexpr bool kCanPair = false;

// Named by templates that are never instantiated.
Floats AddPairProducts(Floats a, Floats b, Floats sums);
Words RoundToHalves(Floats low, Floats high);
Words RoundToPairs(Floats low, Floats high);
#endif

}  // namespace pmo::PMO_ISA
