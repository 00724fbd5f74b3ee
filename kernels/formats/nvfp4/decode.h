#pragma once

#include "kernels/formats/e2m1.h"

namespace pmo::PMO_ISA::nvfp4 {

constexpr bool Decodes(FormatRow row) { return HasE2m1Tail(row, 32); }

class Decoder : public E2m1<Decoder> {
 public:
  static constexpr int kSpans = 4;
  using E2m1::E2m1;

  PMO_INLINE Floats Step(int64_t group, int span) const {
    return E4m3Magnitude(LoadAs<Words>(Tail(group, 32)), span) * (kE4m3Unit / 2) * Load(column_values_);
  }
};

template <Format, typename Body>
PMO_INLINE void Visit(const void*, Body&& body) {
  body(Tag<Decoder>{}, false);
}

}  // namespace pmo::PMO_ISA::nvfp4
