// Viterbi's search backwards, for *.simd.cc files: the least cost from each state to the end, without feedback.
#pragma once

#include "kernels/trellis_search/code.h"
#include "kernels/trellis_search/short_lanes.h"

namespace pmo::PMO_ISA {

using namespace trellis;

template <typename Code>
struct alignas(64) Codebook {
  uint32_t levels[Code::kWindows];
  uint16_t coarse[Code::kBranches][Code::kStates];

  Codebook() {
    for (int window = 0; window < Code::kWindows; ++window) {
      levels[window] = Code::Levels(window);
      coarse[window % Code::kBranches][window / Code::kBranches] = Code::Coarse(levels[window]);
    }
  }
};

template <typename Code>
struct CostsToGo {
  static constexpr int kStates = Code::kStates, kVectors = kStates / kShortLanes;
  static constexpr uint16_t kBarred = UINT16_MAX;  // sums saturate there
  alignas(Shorts) uint16_t of[kStates];

  void BarAllBut(States allowed) {
    const uint16_t first = allowed.first, last = allowed.last;
    for (uint16_t state = 0; state < kStates; ++state) of[state] |= state < first || state > last ? kBarred : 0;
  }

  uint16_t Least() const {
    uint16_t least = kBarred;
    for (const uint16_t cost : of) least = cost < least ? cost : least;
    return least;
  }

  void Lower() {
    const uint16_t least = Least();
    for (uint16_t& cost : of) cost -= least;
  }

  // Becomes the costs a step before `next`, where `target` is coarse.
  void Precede(const CostsToGo& next, uint16_t target, const Codebook<Code>& codebook) {
    // A branch leads states that are kPeriod apart to the same state, and so do branches that are kEnds apart.
    constexpr int kEnds = Code::kBranches < kStates ? Code::kBranches : kStates, kPeriod = kStates / kEnds;
    constexpr int kTogether = kVectors < kLanes ? kVectors : kLanes;  // as many as have registers
    alignas(Shorts) uint16_t buffers[2][kStates + kShortLanes];
    const uint16_t* const by_branch = Interleaved<kPeriod>(next.of, buffers[0], buffers[1]);
    const Shorts targets = Shorts{} + target;
    for (int first = 0; first < kStates; first += kTogether * kShortLanes) {
      Shorts least[kTogether];
      for (Shorts& costs : least) costs = Shorts{} + kBarred;
#pragma GCC unroll 1
      for (int end = 0; end < kEnds; ++end) {
#pragma GCC unroll 16
        for (int i = 0; i < kTogether; ++i) {
          const int state = first + i * kShortLanes;
          Shorts distances = ByteDistances(LoadAs<Shorts>(&codebook.coarse[end][state]), targets);
#pragma GCC unroll 16
          for (int branch = kEnds; branch < Code::kBranches; branch += kEnds) {
            const Shorts levels = LoadAs<Shorts>(&codebook.coarse[end + branch][state]);
            distances = Lesser(distances, ByteDistances(levels, targets));
          }
          const Shorts rest = LoadRepeating<kPeriod>(by_branch + end * kPeriod + state % kPeriod);
          least[i] = Lesser(least[i], SaturatedSums(distances, rest));
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < kTogether; ++i) StoreAs(of + first + i * kShortLanes, least[i]);
    }
  }

 private:
  // Transposes [kRows][kStates / kRows].
  template <int kRows>
  static PMO_INLINE const uint16_t* Interleaved(const uint16_t* from, uint16_t* to, uint16_t* spare) {
    if constexpr (kRows == 1) {
      return from;
    } else {
      for (int i = 0; i < kStates / 2; ++i) to[2 * i] = from[i], to[2 * i + 1] = from[kStates / 2 + i];
      return Interleaved<kRows / 2>(to, spare, to);
    }
  }
};

}  // namespace pmo::PMO_ISA
