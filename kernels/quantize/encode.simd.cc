// Three passes over a column: the size of super_scale, from a model of each group's error; its sign and the code
// map, by trial; then each L, by trying those near the model's best.
#include <cfloat>

#include "kernels/common/simd.h"
#include "kernels/quantize/code_search.h"
#include "kernels/quantize/quantize.h"

namespace pmo::PMO_ISA {
namespace {

// The model: at step s, a weight w costs noise * s^2 + max(|w| - reach * s, 0)^2. Fitted to normal and Student's t.
struct Tuning {
  float noise, reach;
  float largest_scale;  // of L
  int trials;           // values of L tried for each group
  float spacing;        // between them, as a share of L, if that is more than 1
};

constexpr Tuning kWint2{18, 26, 15, 3, 0};
constexpr Tuning kWint2_5{0.19, 3.2, 8191, 12, 0.04};
constexpr Tuning kWint2_75{0.83, 6.8, 15, 5, 0};
constexpr float kHeadroom = 1.05;  // lets a column's largest group try steps above the model's

PMO_INLINE Floats Clamp(Floats values, float low, float high) {
  return Min(Broadcast(high), Max(Broadcast(low), values));
}

void LoadGroup(const QuantizeArgs& args, int64_t group, int64_t first, Floats* weights) {
  VisitFloat(args.dtype, [&](auto element) {
    const auto* from = static_cast<const decltype(element)*>(args.weights) + group * kGroupRows * args.columns + first;
    for (int row = 0; row < kGroupRows; ++row) weights[row] = Load(from + row * args.columns, args.columns - first);
  });
}

void StoreInts(int32_t* to, Ints values, int64_t count) {
  std::memcpy(to, &values, sizeof(int32_t) * (count < kLanes ? count : kLanes));
}

// The step at which the model's error is least, by Newton's method, which climbs to it from 0.
Floats ModelStep(const Floats* weights, const Tuning& tuning) {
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
Floats SuperScaleSize(const QuantizeArgs& args, int64_t first, const Tuning& tuning, int bits) {
  Floats weights[kGroupRows], largest_step{};
  for (int64_t group = 0; group < args.rows / kGroupRows; ++group) {
    LoadGroup(args, group, first, weights);
    largest_step = Max(largest_step, ModelStep(weights, tuning));
  }
  const float largest_weight = args.dtype == DType::kFloat16 ? 65504.f : 0x1.fep127f;
  const float ceiling = largest_weight / (1 << (bits - 1)) / tuning.largest_scale;
  const Floats scale = Clamp(largest_step * kHeadroom / tuning.largest_scale, FLT_MIN, ceiling);
  return BitCast<Floats>(BitCast<Words>(scale) & 0xffff0000);
}

// A group's weights in units of super_scale.
class Group {
 public:
  Group(const QuantizeArgs& args, int64_t group, int64_t first, Floats super_scale, const Tuning& tuning)
      : tuning_(tuning) {
    LoadGroup(args, group, first, weights_);
    for (Floats& weight : weights_) weight /= super_scale;
    model_scale_ = Clamp(ModelStep(weights_, tuning), 1, tuning.largest_scale);
  }

  template <typename Codes>
  Floats LikelyError(const Codes& codes) const {
    return Error<false>(codes, Nearest(model_scale_), nullptr);
  }

  // Returns L. The true error has several minima in it, so a spread of trials beats a descent.
  template <typename Codes>
  Ints Encode(const Codes& codes, Ints* words) const {
    Floats best_scale{}, least_error{};  // L = 0 is the one to beat
    for (const Floats& weight : weights_) least_error += weight * weight;
    const Floats stride = Max(Broadcast(1), model_scale_ * tuning_.spacing), span = stride * (tuning_.trials - 1.f);
    const Floats lowest = Max(Broadcast(1), Min(model_scale_ - span / 2, tuning_.largest_scale - span));
    for (int trial = 0; trial < tuning_.trials; ++trial) {
      const Floats scale = Nearest(lowest + stride * static_cast<float>(trial));
      const Floats error = Error<false>(codes, scale, nullptr);
      best_scale = error < least_error ? scale : best_scale;
      least_error = Min(least_error, error);
    }
    Error<true>(codes, Max(best_scale, Broadcast(1)), words);
    return Truncate(best_scale);
  }

 private:
  static PMO_INLINE Floats Nearest(Floats positive) { return ToFloats(Truncate(positive + 0.5f)); }

  template <bool kKeepWords, typename Codes>
  Floats Error(const Codes& codes, Floats scale, Ints* words) const {
    const Floats inverse = 1 / scale;
    Floats values[kGroupRows];
    for (int row = 0; row < kGroupRows; ++row) values[row] = weights_[row] * inverse;
    return codes.template Search<kKeepWords>(values, words) * scale * scale;
  }

  const Tuning& tuning_;
  Floats weights_[kGroupRows], model_scale_;
};

// Returns each column's code map.
template <typename Codes>
Ints Encode(const QuantizeArgs& args, int64_t first, const Tuning& tuning) {
  const int64_t groups = args.rows / kGroupRows, count = args.columns - first, code_words = CodeWords(args.format);
  const Floats size = SuperScaleSize(args, first, tuning, Codes::kBits);

  // No set of codes is symmetric, so a negative super_scale offers a second set at no cost in bits.
  Floats super_scale = size, least_error = Broadcast(__builtin_inff());
  Ints best_map{};
  for (int map = 0; map < Codes::kMaps; ++map) {
    const Codes codes(Ints{} + map);
    for (int negative = 0; negative < 2; ++negative) {
      const Floats scale = negative ? -size : size;
      Floats error{};
      for (int64_t group = 0; group < groups; ++group) {
        error += Group(args, group, first, scale, tuning).LikelyError(codes);
      }
      super_scale = error < least_error ? scale : super_scale;
      best_map = error < least_error ? Ints{} + map : best_map;
      least_error = Min(least_error, error);
    }
  }
  Store(args.column_values + first, super_scale, count);

  const Codes codes(best_map);
  for (int64_t group = 0; group < groups; ++group) {
    Ints words[kGroupRows];
    const Ints scale = Group(args, group, first, super_scale, tuning).Encode(codes, words);
    StoreInts(args.group_scales + group * args.columns + first, scale, count);
    for (int word = 0; word < code_words; ++word) {
      StoreInts(args.words + (group * code_words + word) * args.columns + first, words[word], count);
    }
  }
  return best_map;
}

}  // namespace

int EncoderColumns() { return kLanes; }

void EncodeColumns(const QuantizeArgs& args, int64_t first) {
  if (args.format == Format::kWint2) {
    const Ints map = Encode<ByteSearch>(args, first, kWint2);
    Store(args.column_values + args.columns + first, ToFloats(ByteSearch::CodeScale(map)), args.columns - first);
    Store(args.column_values + 2 * args.columns + first, ToFloats(ByteSearch::CodeZp(map)), args.columns - first);
  } else if (args.format == Format::kWint2_5) {
    Encode<TrellisSearch<3, 13, 11, 9, 6, 4, 2, 0>>(args, first, kWint2_5);
  } else {
    Encode<TrellisSearch<4, 4, 2, 0>>(args, first, kWint2_75);
  }
}

}  // namespace pmo::PMO_ISA
