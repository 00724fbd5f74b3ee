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

// The words of kLanes neighbouring columns of one expert.
template <int kWords>
class Records {
 public:
  PMO_INLINE Records(const void* expert, const QuantizedLayout& layout, int64_t column)
      : words_(static_cast<const uint8_t*>(expert) + layout.words_offset + column % kStripColumns * 4 * kBundleRecords),
        first_record_(column / kStripColumns * layout.groups) {}

  // A strip's groups are followed by those of the next strip, so `group` may be past the last.
  PMO_INLINE void Prefetch(int64_t group) const {
    const uint8_t* share = Bundle(group) + Member(group) * 4 * kLanes;
    for (int word = 0; word < kWords; ++word) __builtin_prefetch(share + word * kBundleRecords * kWordBytes);
  }

 protected:
  PMO_INLINE Words StoredWord(int64_t group, int word) const {
    return LoadQuads(Bundle(group) + word * kBundleRecords * kWordBytes + Member(group) * 16);
  }

  // Of the columns' first group.
  static PMO_INLINE const uint8_t* Tails(const void* expert, const QuantizedLayout& layout, int64_t column) {
    return static_cast<const uint8_t*>(expert) + layout.tails_offset +
           column / kStripColumns * layout.groups * layout.tail_bytes +
           column % kStripColumns * layout.tail_bytes / kStripColumns;
  }

  static PMO_INLINE const float* ColumnValues(const void* expert, const QuantizedLayout& layout) {
    return reinterpret_cast<const float*>(static_cast<const uint8_t*>(expert) + layout.columns_offset);
  }

 private:
  static constexpr int kWordBytes = 4 * kStripColumns, kGroupBytes = kWords * kWordBytes;

  PMO_INLINE const uint8_t* Bundle(int64_t group) const {
    return words_ + ((first_record_ + group) & -kBundleRecords) * kGroupBytes;
  }
  PMO_INLINE int Member(int64_t group) const { return (first_record_ + group) & (kBundleRecords - 1); }

  const uint8_t* words_;
  int64_t first_record_;
};

// Reads kLanes neighbouring columns of one expert of the wint2 family.
template <Format kFormat, bool kIntegerCodes = false>
class Decoder : public Windows<kFormat>, public Records<WordsPerGroup(kFormat)> {
 public:
  PMO_INLINE Decoder(Format, const void* expert, int64_t rows, int64_t columns, int64_t column)
      : Records<kWords>(expert, {kFormat, rows, columns}, column) {
    const QuantizedLayout layout(kFormat, rows, columns);
    tails_ = this->Tails(expert, layout, column);
    const float* scales = this->ColumnValues(expert, layout) + column;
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

 private:
  typedef uint16_t Halves __attribute__((vector_size(4 * kLanes)));
  static constexpr int kWords = WordsPerGroup(kFormat), kTailBytes = TailBytes(kFormat);

  static PMO_INLINE Halves InBothHalves(Floats integers) {
    const Words words = BitCast<Words>(Truncate(integers));
    return BitCast<Halves>(words << 16 | (words & 0xffff));
  }

  PMO_INLINE Words Word(int64_t group, int word) const {
    if (word == kWords) return Widen(LoadAs<HalfWords>(tails_ + group * kTailBytes));
    return this->StoredWord(group, word);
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

  const uint8_t* tails_;
  Floats super_scale_, code_scale_, code_zp_;
  Halves integer_scale_, integer_zp_;
};

// The same for wint4 and wint8, whose windows do not overlap.
template <int kBits>
class LevelDecoder : public Records<2 * kBits> {
 public:
  static constexpr float kMiddle = 1 << (kBits - 1);
  // A word's top window is shifted down, since its highest bit would count as a sign.
  static constexpr float Unshift(int position) { return 1.f / (1 << (IsTop(position) ? 0 : Shift(position))); }

  PMO_INLINE LevelDecoder(Format format, const void* expert, int64_t rows, int64_t columns, int64_t column)
      : Records<2 * kBits>(expert, {format, rows, columns}, column), tail_bytes_(TailBytes(format)) {
    const QuantizedLayout layout(format, rows, columns);
    scales_ = tail_bytes_ ? this->Tails(expert, layout, column)
                          : reinterpret_cast<const uint8_t*>(this->ColumnValues(expert, layout) + column);
    float16_ = LoadAs<QuantizedHeader>(expert).super_scale_type == static_cast<int>(DType::kFloat16);
  }

  PMO_INLINE Floats Step(int64_t group) const {
    const uint8_t* scales = scales_ + group * tail_bytes_;
    if (tail_bytes_ != 2 * kStripColumns) return LoadAs<Floats>(scales);
    return float16_ ? Load(reinterpret_cast<const Float16*>(scales)) : Load(reinterpret_cast<const BFloat16*>(scales));
  }

  template <typename Body>
  PMO_INLINE void ForEachWindow(int64_t group, Body&& body) const {
#pragma GCC unroll 16
    for (int first = 0; first < kGroupRows; first += kPerWord) {
      const Words word = this->StoredWord(group, first / kPerWord);
#pragma GCC unroll 8
      for (int p = first; p < first + kPerWord; ++p) {
        body(p, ToFloats(BitCast<Ints>(IsTop(p) ? word >> Shift(p) : word & ((1u << kBits) - 1) << Shift(p))));
      }
    }
  }

 private:
  static constexpr int kPerWord = 32 / kBits;
  static constexpr int Shift(int position) { return position % kPerWord * kBits; }
  static constexpr bool IsTop(int position) { return position % kPerWord == kPerWord - 1; }

  int tail_bytes_;
  const uint8_t* scales_;
  bool float16_;
};

template <typename T>
struct Tag {
  using Type = T;
};

// Calls body(Tag<the expert's Decoder>, whether its rows are permuted).
template <typename Body>
PMO_INLINE void VisitDecoder(Format format, const void* expert, Body&& body) {
  if (IsWint4(format)) return body(Tag<LevelDecoder<4>>{}, false);
  if (IsWint8(format)) return body(Tag<LevelDecoder<8>>{}, false);
  if (format == Format::kWint2_5) return body(Tag<Decoder<Format::kWint2_5>>{}, false);
  if (format == Format::kWint2_75) return body(Tag<Decoder<Format::kWint2_75>>{}, false);
  const auto header = LoadAs<QuantizedHeader>(expert);
  if (header.code_kind == CodeKind::kInteger) return body(Tag<Decoder<Format::kWint2, true>>{}, header.permuted != 0);
  body(Tag<Decoder<Format::kWint2>>{}, header.permuted != 0);
}

}  // namespace pmo::PMO_ISA
