// Choosing the scales of a column and its groups, on the CPU and the GPU.
#pragma once

#include <cfloat>

#include "kernels/formats/layout.h"
#include "kernels/quantize/lanes.h"

namespace pmo::PMO_ISA {

// The model: at step s, a weight w costs noise * s^2 + max(|w| - reach * s, 0)^2. Fitted to normal and Student's t.
struct Tuning {
  float noise, reach;
  float largest_scale;  // of L
  float headroom;       // lets a column's largest group try steps above the model's
  int trials;           // values of L tried for each group
  float spacing;        // between them, as a share of L, if that is more than 1
};

constexpr Tuning kWint2{18, 26, 15, 1.05, 3, 0};
constexpr Tuning kWint2_5{0.19, 3.2, 8191, 1.05, 12, 0.04};
constexpr Tuning kWint2_75{0.83, 6.8, 15, 1.05, 5, 0};

PMO_LANES Floats Clamp(Floats values, float low, float high) {
  return Min(Broadcast(high), Max(Broadcast(low), values));
}

PMO_LANES Floats Nearest(Floats positive) { return ToFloats(Truncate(positive + 0.5f)); }

// The step at which the model's error is least, by Newton's method, which climbs to it from 0.
PMO_LANES Floats ModelStep(const Floats* weights, const Tuning& tuning) {
  Floats peak = Broadcast(FLT_MIN), sizes[kGroupRows], step{};
  for (int row = 0; row < kGroupRows; ++row) peak = Max(peak, Abs(weights[row]));
  for (int row = 0; row < kGroupRows; ++row) sizes[row] = Abs(weights[row]) / peak;  // so that no sum overflows
  for (int round = 0; round < 5; ++round) {
    const Floats edge = step * tuning.reach;
    Floats sum{}, count{};
    for (const Floats& size : sizes) {
      sum = size > edge ? sum + size : sum;
      count = size > edge ? count + 1 : count;
    }
    step = tuning.reach * sum / (kGroupRows * tuning.noise + tuning.reach * tuning.reach * count);
  }
  return step * peak;
}

// A bfloat16, which has the range that float16 lacks. It is never subnormal, and no weight decodes to more than the
// input's type can hold.
PMO_LANES Floats SuperScaleSize(Floats largest_step, DType dtype, const Tuning& tuning, int bits) {
  const float largest_weight = dtype == DType::kFloat16 ? 65504.f : 0x1.fep127f;
  const float ceiling = largest_weight / (1 << (bits - 1)) / tuning.largest_scale;
  const Floats scale = Clamp(largest_step * tuning.headroom / tuning.largest_scale, FLT_MIN, ceiling);
  return BitCast<Floats>(BitCast<Words>(scale) & 0xffff0000);
}

// The trials lie around the model's best L, within its range.
PMO_LANES Floats TrialScale(Floats model_scale, const Tuning& tuning, int trial) {
  const Floats stride = Max(Broadcast(1), model_scale * tuning.spacing), span = stride * (tuning.trials - 1.f);
  const Floats lowest = Max(Broadcast(1), Min(model_scale - span / 2, tuning.largest_scale - span));
  return Nearest(lowest + stride * static_cast<float>(trial));
}

// A group's weights in units of super_scale.
class Group {
 public:
  PMO_LANES Group(const Floats* weights, Floats super_scale, const Tuning& tuning) : tuning_(tuning) {
    for (int row = 0; row < kGroupRows; ++row) weights_[row] = weights[row] / super_scale;
    model_scale_ = Clamp(ModelStep(weights_, tuning), 1, tuning.largest_scale);
  }

  template <typename Codes>
  PMO_LANES Floats LikelyError(const Codes& codes) const {
    return Error<false>(codes, Nearest(model_scale_), nullptr);
  }

  // Returns L. The true error has several minima in it, so a spread of trials beats a descent.
  template <typename Codes>
  PMO_LANES Ints Encode(const Codes& codes, Ints* words) const {
    Floats best_scale{}, least_error{};  // L = 0 is the one to beat
    for (const Floats& weight : weights_) least_error += weight * weight;
    for (int trial = 0; trial < tuning_.trials; ++trial) {
      const Floats scale = TrialScale(model_scale_, tuning_, trial);
      const Floats error = Error<false>(codes, scale, nullptr);
      best_scale = error < least_error ? scale : best_scale;
      least_error = Min(least_error, error);
    }
    Error<true>(codes, Max(best_scale, Broadcast(1)), words);
    return Truncate(best_scale);
  }

 private:
  template <bool kKeepWords, typename Codes>
  PMO_LANES Floats Error(const Codes& codes, Floats scale, Ints* words) const {
    const Floats inverse = 1 / scale;
    Floats values[kGroupRows];
    for (int row = 0; row < kGroupRows; ++row) values[row] = weights_[row] * inverse;
    return codes.template Search<kKeepWords>(values, words) * scale * scale;
  }

  const Tuning tuning_;
  Floats weights_[kGroupRows], model_scale_;
};

}  // namespace pmo::PMO_ISA
