#pragma once

#include "kernels/formats/decoder.h"

namespace pmo::PMO_ISA::fp8_block {

constexpr bool Decodes(FormatRow row) {
  const bool tail = row.record_scale_bits ? row.tail_bytes == 4 : row.scale_bits == 32 && row.tail_bytes == 128;
  return row.words == 16 && tail && !row.rotation;
}

class Decoder : public Records<16> {
 public:
  static constexpr int Pairs() { return 0; }
  static constexpr float Unshift(int) { return 1; }

  PMO_INLINE Decoder(Format format, const void* expert, int64_t rows, int64_t columns, int64_t column)
      : Records(expert, {format, rows, columns}, column), by_column_(RowOf(format).scale_bits) {}

  PMO_INLINE Floats Step(int64_t group, int) const { return Scale(group) * kE4m3Unit; }

  template <typename Body>
  PMO_INLINE void ForEachLevel(int64_t group, Body&& body) const {
#pragma GCC unroll 16
    for (int index = 0; index < 16; ++index) {
      const Words word = Word(group, index);
#pragma GCC unroll 4
      for (int byte = 0; byte < 4; ++byte) {
        const Words sign = word << (24 - 8 * byte) & 0x80000000;
        body(4 * index + byte, BitCast<Floats>(BitCast<Words>(E4m3Magnitude(word, byte)) | sign));
      }
    }
  }

  template <typename Body>
  PMO_INLINE void ForEachWeight(int64_t group, Body&& body) const {
    const Floats step = Step(group, 0);
    ForEachLevel(group,
                 [&](int position, Floats level) __attribute__((always_inline)) { body(position, level * step); });
  }

 private:
  PMO_INLINE Floats Scale(int64_t group) const {
    return by_column_ ? LoadAs<Floats>(Tail(group, 32)) : Broadcast(LoadAs<float>(Tail(group, 0)));
  }

  bool by_column_;
};

template <Format, typename Body>
PMO_INLINE void Visit(const void*, Body&& body) {
  body(Tag<Decoder>{}, false);
}

}  // namespace pmo::PMO_ISA::fp8_block
