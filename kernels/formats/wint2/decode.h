#pragma once

#include "kernels/formats/windows.h"

namespace pmo::PMO_ISA::wint2 {

constexpr bool Decodes(FormatRow row) { return HasWindows(row) && row.words == 4 && row.scale_bits == 4; }

template <bool kIntegerCodes>
class Decoder : public Windows<Decoder<kIntegerCodes>, 6, 8, 9, 6, 3, 0>, public Records<4> {
 public:
  PMO_INLINE Decoder(Format, const void* expert, int64_t rows, int64_t columns, int64_t column)
      : Records(expert, {Format::kWint2, rows, columns}, column) {
    const int64_t width = RoundUp(columns, kStripColumns);
    for (int i = 0; i < 3; ++i) __builtin_prefetch(column_values_ + i * width + kStripColumns);
    super_scale_ = Load(column_values_);
    code_scale_ = Load(column_values_ + width);
    code_zp_ = Load(column_values_ + 2 * width);
    if constexpr (kIntegerCodes) integer_scale_ = InBothHalves(code_scale_), integer_zp_ = InBothHalves(code_zp_);
  }

  PMO_INLINE Floats Step(int64_t group, int) const {
    __builtin_prefetch(Tail(group + kTailsAhead, 4));
    Words nibbles = Words{} + LoadAs<uint32_t>(Tail(group, 4));
    if constexpr (kLanes > 8) nibbles = LaneNumbers() < 8 ? nibbles : LoadAs<uint32_t>(Tail(group, 4) + 4);
    return ToFloats(BitCast<Ints>(nibbles >> (LaneNumbers() % 8 * 4) & 15)) * super_scale_;
  }

  PMO_INLINE Halves TwoCodes(int64_t group, int index) const {
    const Words word = Word(group, index / 2);
    if constexpr (kIntegerCodes) {
      return (index % 2 ? BitCast<Halves>(word) >> 8 : BitCast<Halves>(word) & 255) * integer_scale_ + integer_zp_;
    }
    const Words low = MappedCode(word >> index % 2 * 8), high = MappedCode(word >> (index % 2 * 8 + 16));
    return BitCast<Halves>((low & 0xffff) | high << 16);
  }

 private:
  static PMO_INLINE Halves InBothHalves(Floats integers) {
    const Words words = BitCast<Words>(Truncate(integers));
    return BitCast<Halves>(words << 16 | (words & 0xffff));
  }

  PMO_INLINE Words MappedCode(Words low_byte) const {
    const Floats product = Unfused(ToFloats(BitCast<Ints>(low_byte & 255)) * code_scale_);
    return BitCast<Words>(Floor(product + code_zp_ + 0.5f));
  }

  Floats super_scale_, code_scale_, code_zp_;
  Halves integer_scale_, integer_zp_;
};

template <Format, typename Body>
PMO_INLINE void Visit(const void* expert, Body&& body) {
  const auto header = LoadAs<QuantizedHeader>(expert);
  if (header.code_kind == CodeKind::kInteger) return body(Tag<Decoder<true>>{}, header.permuted != 0);
  body(Tag<Decoder<false>>{}, header.permuted != 0);
}

}  // namespace pmo::PMO_ISA::wint2
