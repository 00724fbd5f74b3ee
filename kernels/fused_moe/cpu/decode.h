// Unpacks quantised weights in registers, for *.simd.cc files. A lane is a column.
#pragma once

#include <type_traits>

#include "kernels/common/quantized_layout.h"
#include "kernels/common/simd.h"

namespace pmo::PMO_ISA {

// The weight at position p of a group is (window - kMiddle) * step. Windows are masked but left where they lie in
// their code, 2^Shift(p) times too large: callers fold that into a multiplication that they do anyway.
template <Format kFormat>
struct Windows {
  static constexpr int kBits = kFormat == Format::kWint2 ? 6 : kFormat == Format::kWint2_5 ? 3 : 4;
  static constexpr int kPerCode = kFormat == Format::kWint2 ? 4 : kFormat == Format::kWint2_5 ? 7 : 3;
  static constexpr float kMiddle = 1 << (kBits - 1);

  static constexpr int Shift(int position) {
    const int i = position % kPerCode;
    return kFormat == Format::kWint2 ? 9 - 3 * i : kFormat == Format::kWint2_5 ? 13 - 2 * i - (i > 2) : 4 - 2 * i;
  }
  static constexpr float Unshift(int position) { return 1.f / (1 << Shift(position)); }
};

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

// Reads kLanes neighbouring columns of one expert.
template <Format kFormat, bool kIntegerCodes = false>
class Decoder : public Windows<kFormat> {
 public:
  PMO_INLINE Decoder(const void* expert, int64_t rows, int64_t columns, int64_t column) {
    const QuantizedLayout layout(kFormat, rows, columns);
    const auto* bytes = static_cast<const uint8_t*>(expert);
    const int64_t first_group = column / kStripColumns * layout.groups, lane = column % kStripColumns;
    words_ = bytes + layout.words_offset + lane * 4 * kBundleRecords;
    first_record_ = first_group;
    tails_ = bytes + layout.tails_offset + first_group * kTailBytes + lane * kTailBytes / kStripColumns;
    const float* scales = reinterpret_cast<const float*>(bytes + layout.columns_offset) + column;
    super_scale_ = Load(scales);
    if constexpr (kFormat == Format::kWint2) {
      code_scale_ = Load(scales + layout.strips * kStripColumns);
      code_zp_ = Load(scales + 2 * layout.strips * kStripColumns);
    }
    if constexpr (kIntegerCodes) {
      integer_scale_ = InBothHalves(code_scale_);
      integer_zp_ = InBothHalves(code_zp_);
    }
  }

  PMO_INLINE Floats Step(int64_t group) const {
    if constexpr (kFormat == Format::kWint2) {
      Words nibbles = Words{} + LoadAs<uint32_t>(tails_ + group * kTailBytes);
      if constexpr (kLanes > 8) {
        nibbles = LaneNumbers() < 8 ? nibbles : LoadAs<uint32_t>(tails_ + group * kTailBytes + 4);
      }
      return ToFloats(BitCast<Ints>(nibbles >> (LaneNumbers() % 8 * 4) & 15)) * super_scale_;
    } else {
      const Words scale = kFormat == Format::kWint2_5 ? Word(group, 4) >> 16 & 8191 : Word(group, 5) >> 8 & 15;
      return ToFloats(BitCast<Ints>(scale)) * super_scale_;
    }
  }

  // Calls body(position, window) for the 64 positions of a group, in order, fully unrolled.
  template <typename Body>
  PMO_INLINE void ForEachWindow(int64_t group, Body&& body) const {
    using Base = Windows<kFormat>;
#pragma GCC unroll 22
    for (int first = 0; first < kGroupRows; first += Base::kPerCode) {
      const Words code = Code(group, first / Base::kPerCode);
#pragma GCC unroll 7
      for (int position = first; position < first + Base::kPerCode; ++position) {
        const uint32_t mask = ((1 << Base::kBits) - 1) << Base::Shift(position);
        if (position < kGroupRows) body(position, ToFloats(BitCast<Ints>(code & mask)));
      }
    }
  }

  // A strip's groups are followed by those of the next strip, so `group` may be past the last.
  PMO_INLINE void Prefetch(int64_t group) const {
    const uint8_t* share = Bundle(group) + Member(group) * 4 * kLanes;
    for (int word = 0; word < kWords; ++word) __builtin_prefetch(share + word * kBundleRecords * kWordBytes);
  }

 private:
  typedef uint16_t Halves __attribute__((vector_size(4 * kLanes)));
  static constexpr int kWords = QuantizedLayout(kFormat, 0, 0).words_per_group;
  static constexpr int kTailBytes = QuantizedLayout(kFormat, 0, 0).tail_bytes;
  static constexpr int kWordBytes = 4 * kStripColumns, kGroupBytes = kWords * kWordBytes;

  static PMO_INLINE Halves InBothHalves(Floats integers) {
    const Words words = BitCast<Words>(Truncate(integers));
    return BitCast<Halves>(words << 16 | (words & 0xffff));
  }

  PMO_INLINE const uint8_t* Bundle(int64_t group) const {
    return words_ + ((first_record_ + group) & -kBundleRecords) * kGroupBytes;
  }
  PMO_INLINE int Member(int64_t group) const { return (first_record_ + group) & (kBundleRecords - 1); }

  PMO_INLINE Words Word(int64_t group, int word) const {
    if (word == kWords) return Widen(LoadAs<HalfWords>(tails_ + group * kTailBytes));
    return LoadQuads(Bundle(group) + word * kBundleRecords * kWordBytes + Member(group) * 16);
  }

  // In the low bits; the others are left over.
  PMO_INLINE Words Code(int64_t group, int index) const {
    if constexpr (kFormat == Format::kWint2_5) return Word(group, index / 2) >> index % 2 * 16;
    const Words word = Word(group, index / 4);
    if constexpr (kFormat == Format::kWint2_75) {
      return word >> index % 4 * 8;
    } else if constexpr (kIntegerCodes) {
      const Halves bytes = index % 2 ? BitCast<Halves>(word) >> 8 : BitCast<Halves>(word) & 255;
      return BitCast<Words>(bytes * integer_scale_ + integer_zp_) >> index % 4 / 2 * 16;
    } else {
      const Floats product = Unfused(ToFloats(BitCast<Ints>(word >> index % 4 * 8 & 255)) * code_scale_);
      return BitCast<Words>(Floor(product + code_zp_ + 0.5f));
    }
  }

  const uint8_t *words_, *tails_;
  int64_t first_record_;
  Floats super_scale_, code_scale_, code_zp_;
  Halves integer_scale_, integer_zp_;
};

template <typename T>
struct Tag {
  using Type = T;
};

// Calls body(Tag<the expert's Decoder>, whether its rows are permuted).
template <typename Body>
PMO_INLINE void VisitDecoder(Format format, const void* expert, Body&& body) {
  if (format == Format::kWint2_5) return body(Tag<Decoder<Format::kWint2_5>>{}, false);
  if (format == Format::kWint2_75) return body(Tag<Decoder<Format::kWint2_75>>{}, false);
  const auto header = LoadAs<QuantizedHeader>(expert);
  if (header.code_kind == CodeKind::kInteger) return body(Tag<Decoder<Format::kWint2, true>>{}, header.permuted != 0);
  body(Tag<Decoder<Format::kWint2>>{}, header.permuted != 0);
}

}  // namespace pmo::PMO_ISA
