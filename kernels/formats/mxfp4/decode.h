#pragma once

#include "kernels/formats/e2m1.h"

namespace pmo::PMO_ISA::mxfp4 {

constexpr bool Decodes(FormatRow row) { return HasE2m1Tail(row, 16); }

class Decoder : public E2m1<Decoder> {
 public:
  static constexpr int kSpans = 2;
  using E2m1::E2m1;

  // Half the scale, which is subnormal for the two smallest bytes.
  PMO_INLINE Floats Step(int64_t group, int span) const {
    const Ints byte = BitCast<Ints>(Widen(LoadAs<HalfWords>(Tail(group, 16))) >> 8 * span & 255);
    return BitCast<Floats>(byte < 2 ? (byte + 1) << 21 : (byte - 1) << 23);
  }
};

template <Format, typename Body>
PMO_INLINE void Visit(const void*, Body&& body) {
  body(Tag<Decoder>{}, false);
}

}  // namespace pmo::PMO_ISA::mxfp4
