// Vectors of 16-bit integers, for *.simd.cc files.
#pragma once

#include "kernels/common/cpu/simd.h"

#if defined(__AVX512F__)
#define PMO_ON_INTEGERS(name, a, b) _mm512_##name(BitCast<__m512i>(a), BitCast<__m512i>(b))
#define PMO_BYTE_SIZES _mm512_abs_epi8
#elif defined(__AVX2__)
#define PMO_ON_INTEGERS(name, a, b) _mm256_##name(BitCast<__m256i>(a), BitCast<__m256i>(b))
#define PMO_BYTE_SIZES _mm256_abs_epi8
#endif

namespace pmo::PMO_ISA {

constexpr int kShortLanes = 2 * kLanes;
typedef uint16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef int16_t Pairs __attribute__((vector_size(4 * kLanes)));  // each two neighbours belong together

PMO_INLINE Pairs RepeatPair(uint32_t pair) { return BitCast<Pairs>(Words{} + pair); }

template <typename Vector>
PMO_INLINE Vector Lesser(Vector a, Vector b) {
  return a < b ? a : b;
}

PMO_INLINE Words SquaredLengths(Pairs pairs) {
#ifdef __AVX2__
  return BitCast<Words>(PMO_ON_INTEGERS(madd_epi16, pairs, pairs));
#else
  const Ints low = BitCast<Ints>(BitCast<Words>(pairs) << 16) >> 16, high = BitCast<Ints>(pairs) >> 16;
  return BitCast<Words>(low * low + high * high);
#endif
}

// sums + values * fractions / 2^15, rounded and saturated.
PMO_INLINE Pairs AddFractions(Pairs sums, Pairs values, Pairs fractions) {
#ifdef __AVX2__
  return BitCast<Pairs>(PMO_ON_INTEGERS(adds_epi16, sums, PMO_ON_INTEGERS(mulhrs_epi16, values, fractions)));
#else
  for (int i = 0; i < 2 * kLanes; ++i) {
    const int sum = sums[i] + ((values[i] * fractions[i] + (1 << 14)) >> 15);
    sums[i] = sum < INT16_MIN ? INT16_MIN : sum > INT16_MAX ? INT16_MAX : sum;
  }
  return sums;
#endif
}

PMO_INLINE Shorts SaturatedSums(Shorts a, Shorts b) {
#ifdef __AVX2__
  return BitCast<Shorts>(PMO_ON_INTEGERS(adds_epu16, a, b));
#else
  return a + Lesser(b, ~a);
#endif
}

// The squared distances between pairs of int8. Where a difference is beyond 127, it is some number from 127^2 up.
PMO_INLINE Shorts ByteDistances(Shorts a, Shorts b) {
#ifdef __AVX2__
  const auto sizes = PMO_BYTE_SIZES(PMO_ON_INTEGERS(subs_epi8, a, b));  // C++ may not negate -128
  return BitCast<Shorts>(PMO_ON_INTEGERS(maddubs_epi16, sizes, sizes));
#else
  const auto square = [](Shorts a, Shorts b) {
    const Shorts difference = BitCast<Shorts>((BitCast<Pairs>(a) >> 8) - (BitCast<Pairs>(b) >> 8));
    return difference * difference;
  };
  return SaturatedSums(square(a, b), square(a << 8, b << 8));
#endif
}

// Lane i is from[i % kPeriod]. Unless kPeriod is 1, it reads a whole vector.
template <int kPeriod>
PMO_INLINE Shorts LoadRepeating(const uint16_t* from) {
  if constexpr (kPeriod == 1)
    return Shorts{} + *from;
  else if constexpr (kPeriod == 2)
    return BitCast<Shorts>(RepeatPair(LoadAs<uint32_t>(from)));
  else if constexpr (kPeriod >= kShortLanes)
    return LoadAs<Shorts>(from);
  else
    return BitCast<Shorts>(__builtin_shuffle(LoadAs<Words>(from), LaneNumbers() % (kPeriod / 2)));
}

}  // namespace pmo::PMO_ISA

#undef PMO_ON_INTEGERS
#undef PMO_BYTE_SIZES
