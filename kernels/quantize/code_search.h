// The code words whose levels are nearest to a group's 64 values. Each vector lane is a column.
//
// Search<kKeepWords>(values, words) returns the squared distance. Comparing steps needs no words, which is faster.
// A search is made with each lane's choice among the format's kMaps maps from words to codes.
#pragma once

#include "kernels/formats/layout.h"
#include "kernels/quantize/lanes.h"

namespace pmo::PMO_ISA {

// wint2's two maps cover a normal distribution best among those of integers with codes in [0, 32767]. Such maps decode
// fastest, and alike whether or not a kernel fuses the multiply and the add.
PMO_LANES Ints CodeScale(Ints map) { return map == 0 ? 120 : 121; }
PMO_LANES Ints CodeZp(Ints map) { return map == 0 ? 1036 : 898; }

PMO_LANES Floats Wint2Level(Ints code, int row) { return ToFloats((code >> (9 - 3 * row) & 63) - 32); }

#ifndef __CUDACC__
// wint2 reaches only 256 of its 2^15 codes, and they have no structure to use: all are tried.
class ByteSearch {
 public:
  static constexpr int kBits = 6, kMaps = 2;

  explicit ByteSearch(Ints map) {
    for (int byte = 0; byte < 256; ++byte) {
      const Ints code = byte * CodeScale(map) + CodeZp(map);
      squares_[byte] = Floats{};
      for (int row = 0; row < 4; ++row) {
        const Floats level = Wint2Level(code, row);
        slopes_[byte][row] = -2 * level;
        squares_[byte] += level * level;
      }
    }
  }

  template <bool kKeepWords>
  Floats Search(const Floats* values, Ints* words) const {
    constexpr int kTogether = kLanes == 16 ? 4 : 2;  // as many words as fit in the registers share each table load
    Floats total{};
    for (int row = 0; row < kGroupRows; ++row) total += values[row] * values[row];
    for (int first = 0; first < kGroupRows / 4; first += kTogether) {
      Floats best[kTogether];
      for (Floats& distance : best) distance = Broadcast(__builtin_inff());
      for (int byte = 0; byte < 256; ++byte) {
        for (int word = 0; word < kTogether; ++word) {
          Floats distance = squares_[byte];
          for (int row = 0; row < 4; ++row) distance += values[4 * (first + word) + row] * slopes_[byte][row];
          // The byte rides in the low bits of its distance, so that one minimum keeps both.
          if (kKeepWords) distance = BitCast<Floats>((BitCast<Ints>(distance) & ~255) | byte);
          best[word] = Min(distance, best[word]);
        }
      }
      for (int word = 0; word < kTogether; ++word) {
        total += best[word];
        if (kKeepWords) words[first + word] = BitCast<Ints>(best[word]) & 255;
      }
    }
    return total;
  }

 private:
  Floats slopes_[256][4], squares_[256];  // |x - level|^2 - |x|^2 = squares + <slopes, x>
};
#endif

// A word's windows overlap, so they form a trellis whose state is the shared bits; Viterbi's search is exact.
template <int kWindowBits, int... kShifts>
class TrellisSearch {
 public:
  static constexpr int kBits = kWindowBits, kMaps = 1;

  PMO_LANES explicit TrellisSearch(Ints) {}

  template <bool kKeepWords>
  PMO_LANES Floats Search(const Floats* values, Ints* words) const {
    constexpr int kRows = sizeof...(kShifts), kFullWords = kGroupRows / kRows;
    Floats total{};
    for (int word = 0; word < kFullWords; ++word) {
      total += SearchWord<kKeepWords, kRows>(values + word * kRows, words + word);
    }
    return total + SearchWord<kKeepWords, kGroupRows % kRows>(values + kFullWords * kRows, words + kFullWords);
  }

  // The word with the least sum of importance(row) * (target(row, the path before it) - level)^2.
  template <int kRows, typename Target, typename Importance>
  static PMO_LANES_INLINE Ints BestPath(Target target, Importance importance, Floats& least) {
    constexpr int kShift[] = {kShifts...}, kMostStates = 4;
    Floats distances[kMostStates] = {};
    Ints codes[kMostStates] = {};
    PMO_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const int new_bits = row == 0 ? kBits : kShift[row - 1] - kShift[row];
      const int states = row + 1 == kRows ? 1 : 1 << (kBits - (kShift[row] - kShift[row + 1]));
      Floats next_distances[kMostStates] = {};
      Ints next_codes[kMostStates] = {};
      PMO_UNROLL
      for (int window = 0; window < 1 << kBits; ++window) {
        const int from = window >> new_bits, to = window % states;
        const Floats miss = target(row, codes[from]) - static_cast<float>(window - (1 << (kBits - 1)));
        const Floats distance = distances[from] + importance(row) * miss * miss;
        const Ints code = codes[from] | window << kShift[row];
        next_codes[to] = window < states ? code : distance < next_distances[to] ? code : next_codes[to];
        next_distances[to] = window < states ? distance : Min(next_distances[to], distance);
      }
      for (int state = 0; state < kMostStates; ++state) {
        distances[state] = next_distances[state];
        codes[state] = next_codes[state];
      }
    }
    least = distances[0];
    return codes[0];
  }

 private:
  template <bool kKeepWords, int kRows>
  static PMO_LANES_INLINE Floats SearchWord(const Floats* values, Ints* word) {
    Floats distance;
    const Ints code = BestPath<kRows>([=](int row, Ints) { return values[row]; }, [](int) { return 1.f; }, distance);
    if (kKeepWords) *word = code;
    return distance;
  }
};

using Wint2_5Search = TrellisSearch<3, 13, 11, 9, 6, 4, 2, 0>;
using Wint2_75Search = TrellisSearch<4, 4, 2, 0>;

}  // namespace pmo::PMO_ISA
