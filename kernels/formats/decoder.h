// What the CPU's decoders of weight-only formats share, for *.simd.cc files. A lane is a column.
//
// A format's decode.h gives Decodes(row), and Visit<format>(expert, body), which hands `body` the class that reads
// kLanes neighbouring columns of that expert. The class derives from Records. Its loops over a group are unrolled.
//
//   ForEachWeight(group, body)  body(position, weight): the values of `dequantize`
//
// A few rows are multiplied in the basis that the weights are stored in. There a group is kSpans runs of positions, and
// a weight is its level times Step(group, span).
//
//   Rotate(left)                takes a LeftGroup into that basis
//   ForEachLevel(group, body)   body(position, level / Unshift(position) as a float), a span after another
//   ForEachPair(group, body)    body(pair, two levels + kMiddle as integers), for Pairs() pairs, a span after another.
//                               Position(pair, half) places them, and is kGroupRows or more for a half that holds no
//                               weight. Levels that are no small integers have no pairs.
#pragma once

#include "kernels/common/cpu/isa.h"
#include "kernels/common/cpu/simd.h"
#include "kernels/formats/layout.h"

namespace pmo::PMO_ISA {

typedef uint16_t Halves __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));

// One group of a row of the left operand.
constexpr int kGroupVectors = kGroupRows / kLanes;
using LeftGroup = Floats[kGroupVectors];

// The sum of the products of the signed halves of each lane.
PMO_INLINE Ints MultiplyHalves(Halves a, Words b) {
#if defined(__AVX512F__)
  return BitCast<Ints>(_mm512_madd_epi16(BitCast<__m512i>(a), BitCast<__m512i>(b)));
#elif defined(__AVX2__)
  return BitCast<Ints>(_mm256_madd_epi16(BitCast<__m256i>(a), BitCast<__m256i>(b)));
#elif defined(__SSE2__)
  return __builtin_ia32_pmaddwd128(BitCast<Shorts>(a), BitCast<Shorts>(b));
#else
  const Words words = BitCast<Words>(a);
  return (BitCast<Ints>(words << 16) >> 16) * (BitCast<Ints>(b << 16) >> 16) +
         (BitCast<Ints>(words) >> 16) * (BitCast<Ints>(b) >> 16);
#endif
}

// A byte for each lane.
PMO_INLINE Words LoadBytes(const uint8_t* from) {
#if defined(__AVX512F__)
  return BitCast<Words>(_mm512_cvtepu8_epi32(LoadAs<__m128i>(from)));
#elif defined(__AVX2__)
  return BitCast<Words>(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
#else
  return Words{from[0], from[1], from[2], from[3]};
#endif
}

// The e4m3 float in a byte of each lane, over kE4m3Unit. Subnormal floats would be slow, so a zero exponent is taken as
// any other, and then mended.
constexpr float kE4m3Unit = 256;
PMO_INLINE Floats E4m3Magnitude(Words words, int byte) {
  const Words moved = byte < 3 ? words << (20 - 8 * byte) : words >> 4;
  const Floats normal = BitCast<Floats>((moved & 0x7f << 20) | 112 << 23);
  return Min(normal, MultiplyAdd(normal, Broadcast(2), Broadcast(-0x1p-14f)));
}

// One record's words of neighbouring columns: every fourth 16 bytes.
PMO_INLINE Words LoadQuads(const uint8_t* first) {
#ifdef __AVX2__
  const auto quad = [&](int i) { return LoadAs<__m128i>(first + i * 16 * kBundleRecords); };
#endif
#if defined(__AVX512F__)
  const __m512i half = _mm512_mask_broadcast_i32x4(_mm512_maskz_broadcast_i32x4(0xf, quad(0)), 0xf0, quad(1));
  return BitCast<Words>(
      _mm512_mask_broadcast_i32x4(_mm512_mask_broadcast_i32x4(half, 0xf00, quad(2)), 0xf000, quad(3)));
#elif defined(__AVX2__)
  return BitCast<Words>(_mm256_set_m128i(quad(1), quad(0)));
#else
  static_assert(kLanes == 4);
  return LoadAs<Words>(first);
#endif
}

constexpr int kAnyWords = 0;

// The words of kLanes neighbouring columns of one expert.
template <int kWords>
class Records {
 public:
  PMO_INLINE Records(const void* expert, const QuantizedLayout& layout, int64_t column)
      : column_values_(reinterpret_cast<const float*>(static_cast<const uint8_t*>(expert) + layout.columns_offset) +
                       column),
        words_(static_cast<const uint8_t*>(expert) + layout.words_offset + column % kStripColumns * 4 * kBundleRecords),
        first_record_(column / kStripColumns * layout.groups),
        tails_(static_cast<const uint8_t*>(expert) + layout.tails_offset + first_record_ * layout.tail_bytes),
        word_count_(layout.words_per_group),
        tail_bytes_(layout.tail_bytes),
        first_lane_(column % kStripColumns) {}

  static constexpr int kSpans = 1;
  static PMO_INLINE void Rotate(LeftGroup&) {}

  // A strip's groups are followed by those of the next strip, so `group` may be past the last.
  PMO_INLINE void Prefetch(int64_t group) const {
    const uint8_t* share = Bundle(group) + Member(group) * 4 * kLanes;
    for (int word = 0; word < WordCount(); ++word) __builtin_prefetch(share + word * kBundleRecords * kWordBytes);
  }

 protected:
  static constexpr int kTailsAhead = 32;

  PMO_INLINE int WordCount() const { return kWords == kAnyWords ? word_count_ : kWords; }

  PMO_INLINE Words Word(int64_t group, int word) const {
    return LoadQuads(Bundle(group) + word * kBundleRecords * kWordBytes + Member(group) * 16);
  }

  // These columns' place in a plane of so many `bits` a column, which follows planes of `bits_before`.
  PMO_INLINE const uint8_t* Tail(int64_t group, int bits, int bits_before = 0) const {
    return tails_ + group * tail_bytes_ + (bits_before * kStripColumns + bits * first_lane_) / 8u;
  }

  PMO_INLINE void PrefetchTails(int64_t group) const {
    for (int byte = 0; byte < tail_bytes_; byte += kCacheLine) __builtin_prefetch(Tail(group + kTailsAhead, 0) + byte);
  }

  const float* column_values_;

 private:
  static constexpr int kWordBytes = 4 * kStripColumns;

  PMO_INLINE const uint8_t* Bundle(int64_t group) const {
    return words_ + ((first_record_ + group) & -kBundleRecords) * WordCount() * kWordBytes;
  }
  PMO_INLINE int Member(int64_t group) const { return (first_record_ + group) & (kBundleRecords - 1); }

  const uint8_t* words_;
  int64_t first_record_;
  const uint8_t* tails_;  // of the strip's first group
  int word_count_, tail_bytes_, first_lane_;
};

template <typename T>
struct Tag {
  using Type = T;
};

}  // namespace pmo::PMO_ISA
