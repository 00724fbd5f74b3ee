#pragma once

#include "kernels/formats/windows.h"

namespace pmo::PMO_ISA::wint2_75 {

constexpr bool Decodes(FormatRow row) { return HasWindows(row) && row.words == 5 && row.spare_bits == 16; }

class Decoder : public Windows<Decoder, 4, 8, 4, 2, 0>, public Records<5> {
 public:
  PMO_INLINE Decoder(Format, const void* expert, int64_t rows, int64_t columns, int64_t column)
      : Records(expert, {Format::kWint2_75, rows, columns}, column), super_scale_(Load(column_values_)) {}

  PMO_INLINE Floats Step(int64_t group, int) const {
    return ToFloats(BitCast<Ints>(Spare(group) >> 8 & 15)) * super_scale_;
  }

  PMO_INLINE Halves TwoCodes(int64_t group, int index) const {
    return BitCast<Halves>(index < 10 ? Word(group, index / 2) : Spare(group)) >> index % 2 * 8;
  }

 private:
  PMO_INLINE Words Spare(int64_t group) const { return Widen(LoadAs<HalfWords>(Tail(group, 16))); }

  Floats super_scale_;
};

template <Format, typename Body>
PMO_INLINE void Visit(const void*, Body&& body) {
  body(Tag<Decoder>{}, false);
}

}  // namespace pmo::PMO_ISA::wint2_75
