// The CPU decoders whose weights are fields of bits, times a scale. One derives from Windows, and adds TwoCodes and
// Step.
#pragma once

#include <type_traits>

#include "kernels/formats/decoder.h"

namespace pmo::PMO_ISA {

// Whether a weight is a field of bits times a scale of its own column.
constexpr bool HasPlainFields(FormatRow row) { return !row.record_scale_bits && !row.rotation && !row.window_bits; }
// And of those, whether Windows can decode it.
constexpr bool HasWindows(FormatRow row) { return HasPlainFields(row) && !row.zero_point_bits; }

// A window is kBits of a code, at one of kShifts.
// Decoder::TwoCodes(group, index) gives two codes that lie 16 bits apart, in the halves of a word.
template <typename Decoder, int kBits, int kCodeBits, int... kShifts>
class Windows {
 public:
  static constexpr int kMiddle = 1 << (kBits - 1);

  // A pair is the same window of two such codes.
  static constexpr int Position(int pair, int half) {
    const int index = pair / kPerCode;
    return (kCodeBits == 16 ? 2 * index + half : index / 2 * 4 + index % 2 + 2 * half) * kPerCode + pair % kPerCode;
  }

  static constexpr int Pairs() {
    int pairs = 0;
    while (Position(pairs, 0) < kGroupRows) ++pairs;
    return pairs;
  }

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

  // Callers fold Unshift(position) into a multiplication that they do anyway.
  template <typename Body>
  PMO_INLINE void ForEachLevel(int64_t group, Body&& body) const {
    ForEachWindow(group, [&](int position, Floats window) __attribute__((always_inline)) {
      // Not once from the sum: beside an outlier, that would cancel the other terms' digits.
      body(position, window - kMiddle / Unshift(position));
    });
  }

  static constexpr float Unshift(int position) { return 1.f / (1 << kShift[position % kPerCode]); }

  template <typename Body>
  PMO_INLINE void ForEachWeight(int64_t group, Body&& body) const {
    const Floats step = static_cast<const Decoder*>(this)->Step(group, 0);
    ForEachWindow(group, [&](int position, Floats window) __attribute__((always_inline)) {
      body(position, (window * Unshift(position) - float{kMiddle}) * step);
    });
  }

 private:
  // Masked, but left where they lie in their code.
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

  static constexpr int kPerCode = sizeof...(kShifts), kShift[] = {kShifts...};
  static constexpr uint16_t kMask = (1 << kBits) - 1;
};

}  // namespace pmo::PMO_ISA
