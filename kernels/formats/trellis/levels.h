// LevelsOf(hashes) gives the float16 of each half of a hash, times 2^20, as an integer. A half's bits are
//
//   15 sign   14-12 unused   11-10 exponent   9-4 mantissa   3-0 unused
//
// Within an exponent the level is linear in those bits, so the wider instruction sets look up the line.
#pragma once

#include "kernels/formats/decoder.h"

namespace pmo::PMO_ISA::trellis {

static_assert(kTrellisLevelMask == 0x8FF0);

#if defined(__AVX512F__)

// For the four exponents, in 65536ths.
PMO_INLINE __m512i Slopes(int16_t sign) {
  return _mm512_mullo_epi16(_mm512_set1_epi64(0x4000'2000'1000'1000), _mm512_set1_epi16(sign));
}

PMO_INLINE Shorts LevelsOf(Words hashes) {
  const Shorts halves = BitCast<Shorts>(hashes), subnormal = halves & 0xff0, normal = (halves & 0x3f0) | 0x400;
  const __m512i slopes = _mm512_permutex2var_epi16(Slopes(1), BitCast<__m512i>(halves >> 10), Slopes(-1));
  return BitCast<Shorts>(_mm512_mulhi_epi16(BitCast<__m512i>(subnormal < normal ? subnormal : normal), slopes));
}

#elif defined(__AVX2__)

// The entry of each half's exponent, in its high byte. The low byte gets the first entry or zero.
PMO_INLINE __m256i ByExponent(__m256i bits, int a, int b, int c, int d) {
  return _mm256_shuffle_epi8(BitCast<__m256i>(Ints{a, b, c, d, a, b, c, d} * 0x01010101), bits);
}

PMO_INLINE Shorts LevelsOf(Words hashes) {
  const __m256i bits = BitCast<__m256i>(hashes & 0x0ff00ff0);
  const __m256i significands = _mm256_sub_epi16(bits, ByExponent(bits, 0, 0, 4, 8));
  const __m256i slopes = ByExponent(bits, 16, 16, 32, 64);  // in 256ths; the low byte adds less than 1 to a product
  return BitCast<Shorts>(_mm256_sign_epi16(_mm256_mulhi_epi16(significands, slopes), BitCast<__m256i>(hashes)));
}

#else

// By how much each value exceeds `knee`, or zero. Neither is negative.
PMO_INLINE Shorts Excess(Shorts values, int16_t knee) {
#ifdef __SSE2__
  return __builtin_ia32_psubusw128(values, Shorts{} + knee);
#else
  return (values > knee ? values : knee) - knee;
#endif
}

PMO_INLINE Shorts LevelsOf(Words hashes) {
  const Shorts halves = BitCast<Shorts>(hashes);
  Shorts size = halves >> 4 & 255;
  size += Excess(size, 128);
  size += Excess(size, 256);
  return size * (halves >> 15 | 1);
}

#endif

}  // namespace pmo::PMO_ISA::trellis
