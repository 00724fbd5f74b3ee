// 8-bit levels in registers, for *.simd.cc files.
#pragma once

#include "kernels/common/cpu/simd.h"
#include "kernels/formats/layout.h"

namespace pmo::PMO_ISA {

struct Int8 {
  static constexpr float kLargest = 127, kLoadedUnit = 1;
  int8_t bits;
};

// e4m3fn, other than NaN. Moved into a float16, whose exponent has a larger bias, it is 256 times too small.
struct Fp8 {
  static constexpr float kLargest = 448, kLoadedUnit = 256;
  int8_t bits;
};

typedef int8_t Bytes __attribute__((vector_size(kLanes)));

// Both give levels / kLoadedUnit, which bfloat16 holds exactly.
PMO_INLINE Floats Load(const Int8* from) {
#if defined(__AVX512F__)
  return ToFloats(BitCast<Ints>(_mm512_cvtepi8_epi32(LoadAs<__m128i>(from))));
#elif defined(__AVX2__)
  return ToFloats(BitCast<Ints>(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))));
#else
  return ToFloats(__builtin_convertvector(LoadAs<Bytes>(from), Ints));
#endif
}

PMO_INLINE Floats Load(const Fp8* from) {
#if defined(__AVX512F__)
  const HalfWords halves = BitCast<HalfWords>(_mm256_cvtepi8_epi16(LoadAs<__m128i>(from))) << 7 & 0xbfff;
  return _mm512_cvtph_ps(BitCast<__m256i>(halves));
#elif defined(__AVX2__)
  const HalfWords halves = BitCast<HalfWords>(_mm_cvtepi8_epi16(_mm_loadu_si64(from))) << 7 & 0xbfff;
  return _mm256_cvtph_ps(BitCast<__m128i>(halves));
#else
  const Ints bits = __builtin_convertvector(LoadAs<Bytes>(from), Ints), magnitude = bits & 0x7f;
  const Floats value = magnitude < 8 ? ToFloats(magnitude) * 0x1p-17f : BitCast<Floats>((magnitude + (112 << 3)) << 20);
  return bits < 0 ? -value : value;
#endif
}

// The nearest level, ties to even: adding a large enough number drops the bits below a level's last.
template <typename Level>
PMO_INLINE Floats NearestLevel(Floats ratios) {
  ratios = Min(Max(ratios, Broadcast(-Level::kLargest)), Broadcast(Level::kLargest));
  Floats spacing = Broadcast(1);
  if constexpr (Level::kLargest == Fp8::kLargest) {
    spacing = Max(BitCast<Floats>(BitCast<Words>(ratios) & 0x7f800000), Broadcast(0x1p-6f)) / 8;
  }
  return ratios + spacing * 0x1.8p23f - spacing * 0x1.8p23f;
}

// One expert of a w8a8 or fp8 weight.
template <typename Level>
struct ByteMatrix {
  const Level* levels;  // [columns][rows]
  const float* scales;  // [columns]

  PMO_INLINE ByteMatrix(const void* expert, int64_t rows, int64_t columns) {
    const QuantizedLayout layout(Format::kW8a8, rows, columns);
    levels = static_cast<const Level*>(expert) + layout.words_offset;
    scales = reinterpret_cast<const float*>(static_cast<const char*>(expert) + layout.columns_offset);
  }
};

namespace bytes {

constexpr bool Decodes(FormatRow row) { return row.words == 16 && !row.tail_bytes && !row.rotation; }

template <Format kFormat, typename Body>
PMO_INLINE void Visit(Body&& body) {
  body(std::conditional_t<RowOf(kFormat).operand == Operand8::kI8, Int8, Fp8>{});
}

}  // namespace bytes
}  // namespace pmo::PMO_ISA
