// The CPU decoders of 4-bit floats. One derives from E2m1, and adds Step. Levels are doubled, to make them integers.
#pragma once

#include "kernels/formats/signed_pairs.h"

namespace pmo::PMO_ISA {

constexpr bool HasE2m1Tail(FormatRow row, int scale_bits) {
  return row.words == 8 && row.scale_bits == scale_bits && row.tail_bytes == 4 * scale_bits && !row.rotation;
}

// The levels of the four codes in each half word.
PMO_INLINE void E2m1Levels(Words word, Halves (&levels)[4]) {
  const Halves codes = BitCast<Halves>(word);
#if defined(__AVX512F__)
  constexpr Shorts kLevels = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12,   // twice, because the index has
                              0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};  // a fifth bit
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    levels[i] = BitCast<Halves>(_mm512_permutexvar_epi16(BitCast<__m512i>(codes >> 4 * i), BitCast<__m512i>(kLevels)));
  }
#elif defined(__AVX2__)
  const __m256i table =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12));
#pragma GCC unroll 2
  for (int i = 0; i < 2; ++i) {
    const Halves bytes = BitCast<Halves>(_mm256_shuffle_epi8(table, BitCast<__m256i>(codes >> 4 * i & 0x0f0f)));
    levels[i] = BitCast<Halves>(BitCast<Shorts>(bytes << 8) >> 8);
    levels[i + 2] = BitCast<Halves>(BitCast<Shorts>(bytes) >> 8);
  }
#else
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    const Shorts code = BitCast<Shorts>(codes >> 4 * i), low = code & 7, negative = (code & 8) > 0;
    const Shorts magnitude = low + ((low - 4) & (low > 4)) + (2 & (low > 6));
    levels[i] = BitCast<Halves>((magnitude ^ negative) - negative);
  }
#endif
}

template <typename Decoder>
class E2m1 : public SignedPairs<Decoder, 4>, public Records<8> {
 public:
  PMO_INLINE E2m1(Format format, const void* expert, int64_t rows, int64_t columns, int64_t column)
      : Records(expert, {format, rows, columns}, column) {}

  template <typename Body>
  PMO_INLINE void ForEachPair(int64_t group, Body&& body) const {
    PrefetchTails(group);
#pragma GCC unroll 8
    for (int word = 0; word < 8; ++word) {
      Halves levels[4];
      E2m1Levels(Word(group, word), levels);
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) body(4 * word + i, levels[i]);
    }
  }
};

}  // namespace pmo::PMO_ISA
