// Unpacks quantised weights in registers, for *.simd.cc files. A lane is a column.
#pragma once

#include <type_traits>

#include "kernels/formats/layout.h"
#include "kernels/common/cpu/simd.h"

namespace pmo::PMO_ISA {

typedef uint16_t Halves __attribute__((vector_size(4 * kLanes)));

// The weight at a position of a group is (window - kMiddle) * step, and a window is kBits of a code, at one of kShifts.
// Decoder::TwoCodes(group, index) gives two codes that lie 16 bits apart, in the halves of a word.
template <typename Decoder, int kBits, int kCodeBits, int... kShifts>
class Windows {
 public:
  static constexpr int kMiddle = 1 << (kBits - 1);

  // A pair is the same window of two such codes. kGroupRows or more if that half holds no weight.
  static constexpr int Position(int pair, int half) {
    const int index = pair / kPerCode;
    return (kCodeBits == 16 ? 2 * index + half : index / 2 * 4 + index % 2 + 2 * half) * kPerCode + pair % kPerCode;
  }

  static constexpr int Pairs() {
    int pairs = 0;
    while (Position(pairs, 0) < kGroupRows) ++pairs;
    return pairs;
  }

  // Calls body(pair, windows as integers) for a group, fully unrolled.
  template <typename Body>
  PMO_INLINE void ForEachPair(int64_t group, Body&& body) const {
    constexpr int kPairs = Pairs();
#pragma GCC unroll 16
    for (int first = 0; first < kPairs; first += kPerCode) {
      const Halves codes = static_cast<const Decoder*>(this)->TwoCodes(group, first / kPerCode);
#pragma GCC unroll 7
      for (int i = 0; i < kPerCode; ++i) {
        const Halves windows = codes >> kShift[i];
        if (first + i < kPairs) body(first + i, kShift[i] + kBits == 16 ? windows : windows & kMask);
      }
    }
  }

  // Calls body(position, window as a float) likewise. Windows are masked but left where they lie in their code:
  // callers fold Unshift(position) into a multiplication that they do anyway.
  template <typename Body>
  PMO_INLINE void ForEachWindow(int64_t group, Body&& body) const {
    constexpr int kPairs = Pairs();
#pragma GCC unroll 16
    for (int first = 0; first < kPairs; first += kPerCode) {
      const Words codes = BitCast<Words>(static_cast<const Decoder*>(this)->TwoCodes(group, first / kPerCode));
#pragma GCC unroll 14
      for (int i = 0; i < 2 * kPerCode; ++i) {
        const int half = i / kPerCode, position = Position(first + i % kPerCode, half);
        const Words window = codes >> 16 * half & uint32_t{kMask} << kShift[i % kPerCode];
        if (position < kGroupRows) body(position, ToFloats(BitCast<Ints>(window)));
      }
    }
  }

  static constexpr float Unshift(int position) { return 1.f / (1 << kShift[position % kPerCode]); }

 private:
  static constexpr int kPerCode = sizeof...(kShifts), kShift[] = {kShifts...};
  static constexpr uint16_t kMask = (1 << kBits) - 1;
};

template <typename Decoder, Format kFormat>
using CodeWindows =
    std::conditional_t<kFormat == Format::kWint2, Windows<Decoder, 6, 8, 9, 6, 3, 0>,
                       std::conditional_t<kFormat == Format::kWint2_5, Windows<Decoder, 3, 16, 13, 11, 9, 6, 4, 2, 0>,
                                          Windows<Decoder, 4, 8, 4, 2, 0>>>;

template <typename Decoder, int kBits>
using LevelWindows =
    std::conditional_t<kBits == 4, Windows<Decoder, 4, 16, 0, 4, 8, 12>, Windows<Decoder, 8, 16, 0, 8>>;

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
class Decoder : public CodeWindows<Decoder<kFormat, kIntegerCodes>, kFormat>, public Records<WordsPerGroup(kFormat)> {
 public:
  PMO_INLINE Decoder(Format, const void* expert, int64_t rows, int64_t columns, int64_t column)
      : Records<kWords>(expert, {kFormat, rows, columns}, column) {
    const QuantizedLayout layout(kFormat, rows, columns);
    tails_ = this->Tails(expert, layout, column);
    const float* scales = this->ColumnValues(expert, layout) + column;
    super_scale_ = Load(scales);
    if constexpr (kFormat == Format::kWint2) {
      for (int i = 0; i < 3; ++i) __builtin_prefetch(scales + (i * layout.strips + 1) * kStripColumns);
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
      __builtin_prefetch(tails_ + (group + kTailsAhead) * kTailBytes);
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

  // Each in the low bits of its half; the others are left over.
  PMO_INLINE Halves TwoCodes(int64_t group, int index) const {
    if constexpr (kFormat == Format::kWint2_5) return BitCast<Halves>(Word(group, index));
    const Words word = Word(group, index / 2);
    if constexpr (kFormat == Format::kWint2_75) {
      return BitCast<Halves>(word) >> index % 2 * 8;
    } else if constexpr (kIntegerCodes) {
      return (index % 2 ? BitCast<Halves>(word) >> 8 : BitCast<Halves>(word) & 255) * integer_scale_ + integer_zp_;
    } else {
      return BitCast<Halves>((MappedCode(word >> index % 2 * 8) & 0xffff) | MappedCode(word >> (index % 2 * 8 + 16))
                                                                                << 16);
    }
  }

 private:
  static constexpr int kWords = WordsPerGroup(kFormat), kTailBytes = TailBytes(kFormat), kTailsAhead = 32;

  static PMO_INLINE Halves InBothHalves(Floats integers) {
    const Words words = BitCast<Words>(Truncate(integers));
    return BitCast<Halves>(words << 16 | (words & 0xffff));
  }

  PMO_INLINE Words Word(int64_t group, int word) const {
    if (word == kWords) return Widen(LoadAs<HalfWords>(tails_ + group * kTailBytes));
    return this->StoredWord(group, word);
  }

  PMO_INLINE Words MappedCode(Words low_byte) const {
    const Floats product = Unfused(ToFloats(BitCast<Ints>(low_byte & 255)) * code_scale_);
    return BitCast<Words>(Floor(product + code_zp_ + 0.5f));
  }

  const uint8_t* tails_;
  Floats super_scale_, code_scale_, code_zp_;
  Halves integer_scale_, integer_zp_;
};

// The same for wint4 and wint8, whose windows do not overlap.
template <int kBits>
class LevelDecoder : public LevelWindows<LevelDecoder<kBits>, kBits>, public Records<2 * kBits> {
 public:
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

  PMO_INLINE Halves TwoCodes(int64_t group, int index) const { return BitCast<Halves>(this->StoredWord(group, index)); }

 private:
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
