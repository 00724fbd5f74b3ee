// The CPU decoders whose pairs are the levels themselves. One derives from SignedPairs, and adds ForEachPair and Step.
#pragma once

#include "kernels/formats/decoder.h"

namespace pmo::PMO_ISA {

// The two positions of a pair are kApart apart, within runs of twice that.
template <typename Decoder, int kApart>
class SignedPairs {
 public:
  static constexpr int kMiddle = 0;
  static constexpr int Pairs() { return kGroupRows / 2; }
  static constexpr int Position(int pair, int half) { return (pair / kApart * 2 + half) * kApart + pair % kApart; }
  static constexpr float Unshift(int) { return 1; }

  template <typename Body>
  PMO_INLINE void ForEachLevel(int64_t group, Body&& body) const {
    static_cast<const Decoder*>(this)->ForEachPair(group, [&](int pair, Halves levels) __attribute__((always_inline)) {
      body(Position(pair, 0), ToFloats(BitCast<Ints>(BitCast<Words>(levels) << 16) >> 16));
      body(Position(pair, 1), ToFloats(BitCast<Ints>(levels) >> 16));
    });
  }

  template <typename Body>
  PMO_INLINE void ForEachWeight(int64_t group, Body&& body) const {
    Floats steps[Decoder::kSpans];
#pragma GCC unroll 4
    for (int span = 0; span < Decoder::kSpans; ++span)
      steps[span] = static_cast<const Decoder*>(this)->Step(group, span);
    ForEachLevel(group, [&](int position, Floats level) __attribute__((always_inline)) {
      body(position, level * steps[position * Decoder::kSpans / kGroupRows]);
    });
  }
};

}  // namespace pmo::PMO_ISA
