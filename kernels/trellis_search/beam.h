// The search for one group of one column, for *.simd.cc files. A few paths go forward, each with targets of its own
// that make up for its errors so far. They are ranked by their cost so far plus their state's cost to go.
#pragma once

#include "kernels/trellis_search/costs_to_go.h"

namespace pmo::PMO_ISA {

// [i][j], for i < j: the share of row i's error that row j's target takes on, in kFeedbackOne.
using GroupFeedback = int16_t[kGroupRows][kGroupRows];

template <typename Code>
class Beam {
 public:
  explicit Beam(const Codebook<Code>& codebook) : codebook_(codebook) {}

  // Finds the words for pairs of weights in kUnit. `feedback` may be null.
  void Search(const uint32_t* weights, const GroupFeedback* feedback, States seams, uint32_t* words) {
    uint16_t coarse[kSteps];
    for (int step = 0; step < kSteps; ++step) coarse[step] = Code::Coarse(weights[step]);
    const uint32_t seam = ChooseSeam(weights, coarse, seams);
    to_go_[kSteps] = {};
    to_go_[kSteps].BarAllBut({seam, seam});
    GoBack(kSteps, 1, coarse);

    uint32_t trail[kSteps][kPaths];  // a path's parent << 16 | its last window
    uint32_t states[kPaths] = {seam}, costs[kPaths] = {}, ranks[kPaths];
    std::memcpy(targets_[0][0], weights, sizeof(targets_[0][0]));
    for (int step = 0; step < kSteps; ++step) {
      Ranks best;
      for (int path = 0; path < (step ? kPaths : 1); ++path) {
        const uint32_t target = feedback ? targets_[step % 2][path][step] : weights[step];
        Extend(states[path], costs[path] + path, target, to_go_[step + 1], best);
      }
      std::memcpy(ranks, best.of, sizeof(ranks));
      const uint32_t least = Least(ranks) & ~kTagMask;
      for (int path = 0; path < kPaths; ++path) {
        const uint32_t parent = ranks[path] % kPaths, branch = (ranks[path] & kTagMask) - parent + path;
        trail[step][path] = parent << 16 | states[parent] * Code::kBranches | branch;
      }
      for (int path = 0; path < kPaths; ++path) {
        states[path] = trail[step][path] % Code::kStates;
        const uint32_t spent = static_cast<uint16_t>(~to_go_[step + 1].of[states[path]]) << Code::kCoarseShift;
        costs[path] = Lesser((ranks[path] & ~kTagMask) - least, kWidestLead) + spent;
      }
      if (feedback) FeedBack(step, weights[step], trail[step], *feedback);
    }

    uint32_t windows[kSteps];
    for (int step = kSteps - 1, path = PathOf(ranks); step >= 0; path = trail[step--][path] >> 16) {
      windows[step] = trail[step][path] & 0xffff;
    }
    for (int word = 0; word < Code::kStepBits; ++word) words[word] = Code::Word(windows, word);
  }

 private:
  // For each value of a branch's last four bits, the least rank. Its tag is the other bits, plus the parent path.
  struct Ranks {
    Words of[kPaths / kLanes];
    Ranks() {
      for (Words& ranks : of) ranks = ~Words{};
    }
  };

  static PMO_INLINE uint32_t Least(const uint32_t* ranks) {
    uint32_t least = ~0u;
#pragma GCC unroll 1
    for (int path = 0; path < kPaths; ++path) least = Lesser(least, ranks[path]);
    return least;
  }

  static PMO_INLINE int PathOf(const uint32_t* ranks) {
    uint32_t numbered[kPaths];
    for (int path = 0; path < kPaths; ++path) numbered[path] = (ranks[path] & -kPaths) + path;
    return Least(numbered) % kPaths;
  }

  void GoBack(int from, int to, const uint16_t* coarse) {
    for (int step = from - 1; step >= to; --step) {
      to_go_[step].Precede(to_go_[step + 1], coarse[step], codebook_);
      if (step % 4 == 0) to_go_[step].Lower();
    }
  }

  // Where the best path from a little before the seam to a little after it crosses.
  uint32_t ChooseSeam(const uint32_t* weights, const uint16_t* coarse, States seams) {
    to_go_[kSeamSteps] = {};
    GoBack(kSeamSteps, 0, coarse);
    to_go_[kSteps] = to_go_[0];
    to_go_[kSteps].BarAllBut(seams);
    const int first = kSteps - kSeamSteps;
    GoBack(kSteps, first, coarse);
    uint32_t state = ~0u, ranks[kPaths];
    for (uint32_t i = 0; i < Code::kStates; ++i) state = Lesser(state, uint32_t{to_go_[first].of[i]} << 16 | i);
    state %= Code::kStates;
    for (int step = first; step < kSteps; ++step) {
      Ranks best;
      Extend(state, 0, weights[step], to_go_[step + 1], best);
      std::memcpy(ranks, best.of, sizeof(ranks));
      const int path = PathOf(ranks);
      state = (state * Code::kBranches + (ranks[path] & kTagMask) + path) % Code::kStates;
    }
    return state < seams.first ? seams.first : Lesser(state, seams.last);  // in case all costs were saturated
  }

  PMO_INLINE void Extend(uint32_t state, uint32_t cost, uint32_t target, const CostsToGo<Code>& to_go, Ranks& best) {
    Pairs targets = Lesser(RepeatPair(target), Pairs{} + kLargestTarget);
    targets = targets < int16_t{-kLargestTarget} ? Pairs{} - kLargestTarget : targets;
    targets = (targets + int16_t{kUnit / 2}) & int16_t{-kUnit};
    const uint32_t* const levels = codebook_.levels + state * Code::kBranches;
    const uint16_t* const rests = to_go.of + state * Code::kBranches % Code::kStates;
    const Words costs = Words{} + cost;
#pragma GCC unroll 16
    for (uint32_t branch = 0; branch < Code::kBranches; branch += kLanes) {
      const Words rest = (Widen(LoadAs<HalfWords>(rests + branch % Code::kStates)) << Code::kCoarseShift) + costs;
      Words& ranks = best.of[branch % kPaths / kLanes];
      ranks = Lesser(ranks, SquaredLengths(LoadAs<Pairs>(levels + branch) - targets) + rest + (branch & -kPaths));
    }
  }

  // Only the vectors with rows still to come are kept up.
  template <int kFirst = 0>
  PMO_INLINE void FeedBack(int step, uint32_t weights, const uint32_t* links, const GroupFeedback& feedback) {
    constexpr int kVectors = kSteps / kLanes;
    if constexpr (kFirst + 1 < kVectors) {
      if (step + 1 >= (kFirst + 1) * kLanes) return FeedBack<kFirst + 1>(step, weights, links, feedback);
    }
    const Pairs even = Pairs{} + static_cast<int16_t>(weights), odd = Pairs{} + static_cast<int16_t>(weights >> 16);
    for (int path = 0; path < kPaths; ++path) {
      const uint32_t* const from = targets_[step % 2][links[path] >> 16];
      const char* const levels = reinterpret_cast<const char*>(codebook_.levels + (links[path] & 0xffff));
      const Pairs errors[] = {even - LoadAs<int16_t>(levels), odd - LoadAs<int16_t>(levels + 2)};
      for (int i = kFirst; i < kVectors; ++i) {
        Pairs targets = LoadAs<Pairs>(from + i * kLanes);
        for (int row = 0; row < 2; ++row) {
          targets = AddFractions(targets, errors[row], LoadAs<Pairs>(feedback[2 * step + row] + i * kShortLanes));
        }
        StoreAs(targets_[1 - step % 2][path] + i * kLanes, targets);
      }
    }
  }

  CostsToGo<Code> to_go_[kSteps + 1];  // after so many steps
  alignas(Words) uint32_t targets_[2][kPaths][kSteps];
  const Codebook<Code>& codebook_;
};

}  // namespace pmo::PMO_ISA
