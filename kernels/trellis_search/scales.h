// Chooses a column's scale and its groups' gains from their mean squares, on the CPU and the GPU.
#pragma once

#include <cfloat>
#include <cmath>

#include "kernels/quantize/lanes.h"
#include "kernels/trellis_search/code.h"

namespace pmo::PMO_ISA {

constexpr int kSilent = -1;  // in place of a count of leading zeros: a stream of zeros, which decodes to zeros

// `suited` is the mean square of the weights that a column's scale suits best at a gain of 1.
template <typename Code>
struct Scales {
  // The root mean square of such weights in levels, and their relative error.
  static constexpr float kSpread = Code::kStepBits == 4   ? 218
                                   : Code::kStepBits == 5 ? 205
                                   : Code::kStepBits == 6 ? 192
                                                          : 171;
  static constexpr float kError = 1.35f / Code::kBranches;

  // A model of a group's error at the best gain, whose leading zeros it also gives.
  static PMO_LANES Floats Error(Floats square, Floats suited, Floats& best_zeros) {
    const Floats ratio = square / suited;
    Floats least = ratio;
    best_zeros = Broadcast(kSilent);
    PMO_UNROLL
    for (int zeros = 0; zeros < kTrellisGains; ++zeros) {
      if (zeros > 0 && TrellisGain(zeros) == TrellisGain(zeros - 1)) continue;
      const float size = TrellisGain(zeros) * TrellisGain(zeros), lost_bits = zeros ? zeros + 1 : 0.2f;
      const Floats load = ratio * (1 / size);
      const Floats error = kError * (1 + kBitCost * lost_bits) * size / 3 * (2 + load * load * load);
      best_zeros = error < least ? Broadcast(zeros) : best_zeros;
      least = Min(least, error);
    }
    // However large a group is, the greatest gain is better than silence.
    best_zeros = ratio > kLargestSize ? Broadcast(kTrellisGains - 1) : best_zeros;
    return least * suited;
  }

  // Trials go down from where the largest group has the least gain.
  static constexpr int kTrials = 64;
  static PMO_LANES Floats Trial(Floats largest_square, int trial) {
    return largest_square * (exp2f(-0.11f * trial) / (TrellisGain(0) * TrellisGain(0))) + kLeastSuited;
  }

  static PMO_LANES float Scale(float suited) { return sqrtf(suited) / kSpread; }

 private:
  static constexpr float kBitCost = 0.022f;  // of the error, for each bit that a gain takes from the search
  static constexpr float kLargestSize = TrellisGain(kTrellisGains - 1) * TrellisGain(kTrellisGains - 1);
  static constexpr float kLeastSuited = 1e-24f;
};

// No weight may decode to more than the input's type can hold. `decoded_peak` is the largest at a scale of 1.
PMO_LANES float StoredScale(float scale, float decoded_peak, DType dtype) {
  const float largest_weight = dtype == DType::kFloat16 ? 65504.f : 0x1.fep127f;
  return decoded_peak > 0 ? fminf(scale, largest_weight / decoded_peak) : 0;
}

PMO_LANES int RoundWithin(float value, float limit) {
  value = value < limit ? value : limit;
  return static_cast<int>(rintf(value > -limit ? value : -limit));
}

PMO_LANES uint32_t TargetPair(float even, float odd) {
  constexpr float kLimit = trellis::kLargestTarget;
  return (RoundWithin(even, kLimit) & 0xffff) | static_cast<uint32_t>(RoundWithin(odd, kLimit)) << 16;
}

PMO_LANES int16_t FeedbackShare(float share) { return RoundWithin(share * trellis::kFeedbackOne, INT16_MAX); }

}  // namespace pmo::PMO_ISA
