#pragma once

#include "kernels/formats/windows.h"

namespace pmo::PMO_ISA::integers {

constexpr bool Decodes(FormatRow row) {
  return HasIntegerLevels(row) && (row.words == 8 || row.words == 16) && row.scale_bits % 16 == 0 && !row.spare_bits;
}

template <typename Decoder, int kBits>
using Fields = std::conditional_t<kBits == 4, Windows<Decoder, 4, 16, 0, 4, 8, 12>, Windows<Decoder, 8, 16, 0, 8>>;

// One class serves every kind of scale, since each makes the unrolled products longer to compile.
template <int kBits>
class Decoder : public Fields<Decoder<kBits>, kBits>, public Records<2 * kBits> {
 public:
  PMO_INLINE Decoder(Format format, const void* expert, int64_t rows, int64_t columns, int64_t column)
      : Records<2 * kBits>(expert, {format, rows, columns}, column),
        tail_bytes_(RowOf(format).tail_bytes),
        scales_(tail_bytes_ ? this->tails_ : reinterpret_cast<const uint8_t*>(this->column_values_)),
        float16_(LoadAs<QuantizedHeader>(expert).super_scale_type == static_cast<int>(DType::kFloat16)) {}

  PMO_INLINE Floats Step(int64_t group) const {
    const uint8_t* scales = scales_ + group * tail_bytes_;
    if (tail_bytes_ != 2 * kStripColumns) return LoadAs<Floats>(scales);
    return float16_ ? Load(reinterpret_cast<const Float16*>(scales)) : Load(reinterpret_cast<const BFloat16*>(scales));
  }

  PMO_INLINE Halves TwoCodes(int64_t group, int index) const { return BitCast<Halves>(this->Word(group, index)); }

 private:
  int tail_bytes_;
  const uint8_t* scales_;
  bool float16_;
};

template <Format kFormat, typename Body>
PMO_INLINE void Visit(const void*, Body&& body) {
  body(Tag<Decoder<RowOf(kFormat).words / 2>>{}, false);
}

}  // namespace pmo::PMO_ISA::integers
