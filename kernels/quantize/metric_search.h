// The code word that is nearest to a few targets in the metric of QuantizeArgs, for *.simd.cc files. For levels l,
// a word costs the sum over its rows j of F[j][j] * (targets[j] - l[j] - sum over its rows i < j of F[i][j] * l[i])^2.
//
// Search<kRows>(metric, first, targets) takes the word that starts at row `first` of a group.
#pragma once

#include "kernels/quantize/code_search.h"

namespace pmo::PMO_ISA {

using GroupMetric = float[kGroupRows][kGroupRows];

// Tries all 256 bytes of one map.
class ByteMetricSearch {
 public:
  static constexpr int kBits = 6, kWordRows = 4, kMaps = ByteSearch::kMaps;
  PMO_INLINE Floats Level(Ints byte, int row) const { return Wint2Level(byte * code_scale_ + code_zp_, row); }

  ByteMetricSearch(const GroupMetric& metric, int map)
      : code_scale_(CodeScale(Ints{} + map)), code_zp_(CodeZp(Ints{} + map)) {
    for (int byte = 0; byte < 256; byte += kLanes) {
      Floats levels[kWordRows];
      for (int row = 0; row < kWordRows; ++row) {
        Store(&levels_[row][byte], levels[row] = Level(BitCast<Ints>(LaneNumbers()) + byte, row));
      }
      for (int first = 0; first < kGroupRows; first += kWordRows) {
        Floats square{};
        for (int j = 0; j < kWordRows; ++j) {
          Floats seen = levels[j];
          for (int i = 0; i < j; ++i) seen += metric[first + i][first + j] * levels[i];
          square += metric[first + j][first + j] * seen * seen;
        }
        Store(&squares_[first / kWordRows][byte], square);
      }
    }
  }

  template <int kRows>
  PMO_INLINE Ints Search(const GroupMetric& metric, int first, const Floats* targets) const {
    // The cost, less what is the same for every byte, is square + <slopes, levels>.
    Floats slopes[kRows];
    for (int j = 0; j < kRows; ++j) {
      slopes[j] = -2 * metric[first + j][first + j] * targets[j];
      for (int i = 0; i < j; ++i) slopes[i] += metric[first + i][first + j] * slopes[j];
    }
    constexpr int kChains = 4;
    Floats best[kChains];
    for (Floats& cost : best) cost = Broadcast(__builtin_inff());
    for (int byte = 0; byte < 256; byte += kChains) {
      for (int chain = 0; chain < kChains; ++chain) {
        Floats cost = Broadcast(squares_[first / kRows][byte + chain]);
        for (int row = 0; row < kRows; ++row) cost += slopes[row] * levels_[row][byte + chain];
        // The byte rides in the low bits of its cost, so that one minimum keeps both.
        best[chain] = Min(best[chain], BitCast<Floats>((BitCast<Ints>(cost) & ~255) | (byte + chain)));
      }
    }
    return BitCast<Ints>(Min(Min(best[0], best[1]), Min(best[2], best[3]))) & 255;
  }

 private:
  Ints code_scale_, code_zp_;
  float levels_[kWordRows][256], squares_[kGroupRows / kWordRows][256];
};

// Viterbi's search, in which each state's target allows for the levels on the best path to that state.
template <typename Plain>
class TrellisMetricSearch;

template <int kWindowBits, int... kShifts>
class TrellisMetricSearch<TrellisSearch<kWindowBits, kShifts...>> {
 public:
  static constexpr int kBits = kWindowBits, kWordRows = sizeof...(kShifts), kMaps = 1;
  static PMO_INLINE Floats Level(Ints word, int row) {
    return ToFloats((word >> kShift[row] & ((1 << kBits) - 1)) - (1 << (kBits - 1)));
  }

  TrellisMetricSearch(const GroupMetric&, int) {}

  template <int kRows>
  PMO_INLINE Ints Search(const GroupMetric& metric, int first, const Floats* targets) const {
    Floats cost;
    return TrellisSearch<kBits, kShifts...>::template BestPath<kRows>(
        [&](int row, Ints path) __attribute__((always_inline)) {
          Floats target = targets[row];
          PMO_UNROLL
          for (int i = 0; i < row; ++i) target -= metric[first + i][first + row] * Level(path, i);
          return target;
        },
        [&](int row) { return metric[first + row][first + row]; }, cost);
  }

 private:
  static constexpr int kShift[] = {kShifts...};
};

}  // namespace pmo::PMO_ISA
