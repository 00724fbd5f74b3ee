#pragma once

#include "kernels/formats/windows.h"

namespace pmo::PMO_ISA::wint2_5 {

constexpr bool Decodes(FormatRow row) { return HasWindows(row) && row.words == 5 && !row.tail_bytes; }

class Decoder : public Windows<Decoder, 3, 16, 13, 11, 9, 6, 4, 2, 0>, public Records<5> {
 public:
  PMO_INLINE Decoder(Format, const void* expert, int64_t rows, int64_t columns, int64_t column)
      : Records(expert, {Format::kWint2_5, rows, columns}, column), super_scale_(Load(column_values_)) {}

  PMO_INLINE Floats Step(int64_t group, int) const {
    return ToFloats(BitCast<Ints>(Word(group, 4) >> 16 & 8191)) * super_scale_;
  }

  PMO_INLINE Halves TwoCodes(int64_t group, int index) const { return BitCast<Halves>(Word(group, index)); }

 private:
  Floats super_scale_;
};

template <Format, typename Body>
PMO_INLINE void Visit(const void*, Body&& body) {
  body(Tag<Decoder>{}, false);
}

}  // namespace pmo::PMO_ISA::wint2_5
