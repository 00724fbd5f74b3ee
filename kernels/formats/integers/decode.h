#pragma once

#include "kernels/formats/signed_pairs.h"
#include "kernels/formats/windows.h"

namespace pmo::PMO_ISA::integers {

constexpr bool Decodes(FormatRow row) {
  const bool scales = row.scale_bits == 16 || row.scale_bits == 32;
  const bool tail = row.zero_point_bits ? row.zero_point_bits == row.words && (scales || row.scale_bits == 64)
                                        : scales || !row.scale_bits;
  return HasPlainFields(row) && (row.words == 8 || row.words == 16) && tail && !row.spare_bits;
}

PMO_INLINE DType ScaleType(const void* expert) {
  return static_cast<DType>(LoadAs<QuantizedHeader>(expert).super_scale_type);
}

// Whatever a damaged header says, so that no load passes its plane.
PMO_INLINE DType SixteenBitType(const void* expert) {
  return ScaleType(expert) == DType::kFloat16 ? DType::kFloat16 : DType::kBFloat16;
}

PMO_INLINE Floats LoadScales(const void* from, DType type) {
  if (type == DType::kFloat32) return LoadAs<Floats>(from);
  return type == DType::kFloat16 ? Load(static_cast<const Float16*>(from)) : Load(static_cast<const BFloat16*>(from));
}

template <typename Decoder, int kBits>
using Fields = std::conditional_t<kBits == 4, Windows<Decoder, 4, 16, 0, 4, 8, 12>, Windows<Decoder, 8, 16, 0, 8>>;

// A scale for each column or group, and no zero points. One class serves every kind of scale, since each makes the
// unrolled products longer to compile.
template <int kBits>
class Decoder : public Fields<Decoder<kBits>, kBits>, public Records<2 * kBits> {
 public:
  PMO_INLINE Decoder(Format format, const void* expert, int64_t rows, int64_t columns, int64_t column)
      : Records<2 * kBits>(expert, {format, rows, columns}, column),
        scale_bits_(RowOf(format).scale_bits),
        type_(scale_bits_ == 16 ? SixteenBitType(expert) : DType::kFloat32) {}

  PMO_INLINE Floats Step(int64_t group, int) const {
    return scale_bits_ ? LoadScales(this->Tail(group, scale_bits_), type_) : Load(this->column_values_);
  }

  PMO_INLINE Halves TwoCodes(int64_t group, int index) const { return BitCast<Halves>(this->Word(group, index)); }

 private:
  int scale_bits_;
  DType type_;
};

// Each half of a group has a scale and a zero point of its own.
template <int kBits>
class HalvesDecoder : public SignedPairs<HalvesDecoder<kBits>, 16 / kBits>, public Records<2 * kBits> {
 public:
  static constexpr int kSpans = 2;

  PMO_INLINE HalvesDecoder(Format format, const void* expert, int64_t rows, int64_t columns, int64_t column)
      : Records<2 * kBits>(expert, {format, rows, columns}, column),
        scale_bits_(RowOf(format).scale_bits),
        has_zero_points_(RowOf(format).zero_point_bits),
        type_(scale_bits_ == 16 ? SixteenBitType(expert) : ScaleType(expert)) {}

  PMO_INLINE Floats Step(int64_t group, int half) const {
    if (scale_bits_ == 16) return LoadScales(this->Tail(group, 16), type_);
    const Words scales = LoadAs<Words>(this->Tail(group, 32, scale_bits_ == 64 ? 32 * half : 0));
    if (type_ == DType::kFloat32) return BitCast<Floats>(scales);
    if (type_ != DType::kFloat16) return BitCast<Floats>(half ? scales & 0xffff0000 : scales << 16);
    const HalfWords own = __builtin_convertvector(scales >> 16 * half, HalfWords);
    return LoadScales(&own, DType::kFloat16);
  }

  template <typename Body>
  PMO_INLINE void ForEachPair(int64_t group, Body&& body) const {
    constexpr int kPerHalfWord = 16 / kBits;
    constexpr uint16_t kMask = (1 << kBits) - 1;
    this->PrefetchTails(group);
    const Words zero_points = ZeroPoints(group);
#pragma GCC unroll 16
    for (int word = 0; word < 2 * kBits; ++word) {
      const Words zero_point = zero_points >> word / kBits * kBits & kMask;
      const Halves codes = BitCast<Halves>(this->Word(group, word)),
                   twice = BitCast<Halves>(zero_point | zero_point << 16);
#pragma GCC unroll 4
      for (int i = 0; i < kPerHalfWord; ++i) body(word * kPerHalfWord + i, (codes >> i * kBits & kMask) - twice);
    }
  }

 private:
  PMO_INLINE Words ZeroPoints(int64_t group) const {
    if (!has_zero_points_) return Words{} + ((1 << kBits | 1) << (kBits - 1));
    const uint8_t* const plane = this->Tail(group, 2 * kBits, scale_bits_);
    return kBits == 8 ? Widen(LoadAs<HalfWords>(plane)) : LoadBytes(plane);
  }

  int scale_bits_;
  bool has_zero_points_;
  DType type_;
};

template <Format kFormat, typename Body>
PMO_INLINE void Visit(const void* expert, Body&& body) {
  constexpr FormatRow kRow = RowOf(kFormat);
  const bool halves = kRow.zero_point_bits || (kRow.scale_bits == 32 && ScaleType(expert) != DType::kFloat32);
  halves ? body(Tag<HalvesDecoder<kRow.words / 2>>{}, false) : body(Tag<Decoder<kRow.words / 2>>{}, false);
}

}  // namespace pmo::PMO_ISA::integers
