// Calibrated encoding. Words are fixed in the order of their rows, and each one aims to cancel the error of those
// before it as far as the metric sees it: GPTQ's error feedback, with a code word where that has one weight.
#include "kernels/quantize/carry.h"
#include "kernels/quantize/columns.h"
#include "kernels/quantize/metric_search.h"

namespace pmo::PMO_ISA {
namespace {

constexpr float kHeadroom = 1.2;  // feedback makes targets larger than the weights

// Fixes the word at row `first`, takes its levels off the targets, and returns its cost.
template <int kRows, typename Codes>
PMO_INLINE Floats FixWord(const Codes& codes, const GroupMetric& metric, int first, Floats* targets, Ints& word) {
  word = codes.template Search<kRows>(metric, first, targets + first);
  Floats levels[kRows], cost{};
  PMO_UNROLL
  for (int j = 0; j < kRows; ++j) {
    levels[j] = codes.Level(word, j);
    Floats miss = targets[first + j] - levels[j];
    for (int i = 0; i < j; ++i) miss -= metric[first + i][first + j] * levels[i];
    cost += metric[first + j][first + j] * miss * miss;
  }
  for (int j = first + kRows; j < kGroupRows; ++j) {
    Floats target = targets[j];
    for (int i = 0; i < kRows; ++i) target -= metric[first + i][j] * levels[i];
    targets[j] = target;
  }
  return cost;
}

template <typename Codes>
Floats FixGroup(const Codes& codes, const GroupMetric& metric, const Floats* wanted, Floats scale, Ints* words) {
  constexpr int kRows = Codes::kWordRows, kFullWords = kGroupRows / kRows, kRest = kGroupRows % kRows;
  const Floats inverse = 1 / scale;
  Floats targets[kGroupRows], cost{};
  for (int row = 0; row < kGroupRows; ++row) targets[row] = wanted[row] * inverse;
  for (int word = 0; word < kFullWords; ++word)
    cost += FixWord<kRows>(codes, metric, word * kRows, targets, words[word]);
  if constexpr (kRest > 0) cost += FixWord<kRest>(codes, metric, kFullWords * kRows, targets, words[kFullWords]);
  return cost * scale * scale;
}

// Writes each group's words and then its L to `found`, and returns the cost. Weights and errors are in units of
// super_scale.
template <typename Codes>
Floats EncodeOnce(const QuantizeArgs& args, int64_t first, const Tuning& tuning, Floats super_scale, int map,
                  Floats* errors, Ints* found) {
  constexpr int kWords = CeilDiv(kGroupRows, Codes::kWordRows);
  Floats total{};
  for (int64_t group = 0; group < args.rows / kGroupRows; ++group) {
    const float* const strip = args.metric + group * args.rows * kGroupRows;
    const GroupMetric& metric = *reinterpret_cast<const GroupMetric*>(strip + group * kGroupRows * kGroupRows);
    Floats weights[kGroupRows], corrected[kGroupRows], wanted[kGroupRows];
    LoadGroup(args, group, first, weights);
    CarryErrors(strip, errors, group * kGroupRows, wanted);
    for (int j = 0; j < kGroupRows; ++j) corrected[j] = wanted[j] += weights[j] /= super_scale;
    for (int j = 0; j < kGroupRows; ++j) {
      for (int i = 0; i < j; ++i) wanted[j] += metric[i][j] * weights[i];
    }

    const Codes codes(metric, map);
    const Floats model_scale = Clamp(ModelStep(corrected, tuning), 1, tuning.largest_scale);
    Floats best_scale{}, least_cost{};  // L = 0 is the one to beat
    Ints best_words[kWords] = {}, words[kWords];
    for (int j = 0; j < kGroupRows; ++j) least_cost += metric[j][j] * wanted[j] * wanted[j];
    for (int trial = 0; trial < tuning.trials; ++trial) {
      const Floats scale = TrialScale(model_scale, tuning, trial), cost = FixGroup(codes, metric, wanted, scale, words);
      for (int word = 0; word < kWords; ++word) best_words[word] = cost < least_cost ? words[word] : best_words[word];
      best_scale = cost < least_cost ? scale : best_scale;
      least_cost = Min(least_cost, cost);
    }
    for (int j = 0; j < kGroupRows; ++j) {
      const Floats level = codes.Level(best_words[j / Codes::kWordRows], j % Codes::kWordRows);
      errors[group * kGroupRows + j] = weights[j] - level * best_scale;
    }
    for (const Ints& word : best_words) *found++ = word;
    *found++ = Truncate(best_scale);
    total += least_cost;
  }
  return total;
}

// Feedback changes what later groups must encode, so only whole runs can compare signs and code maps.
template <typename Codes>
void Encode(const QuantizeArgs& args, int64_t first, Tuning tuning, void* scratch) {
  tuning.headroom = kHeadroom;
  const int64_t groups = args.rows / kGroupRows, words = CodeWords(args.format), count = groups * (words + 1);
  Floats* const errors = static_cast<Floats*>(scratch);
  Ints *const found = static_cast<Ints*>(scratch) + args.rows, *const best = found + count;
  const Floats size = SuperScaleSize(LargestStep(args, first, tuning), args.dtype, tuning, Codes::kBits);
  Floats super_scale{}, least_cost{};
  Ints best_map{};
  for (int run = 0; run < 2 * Codes::kMaps; ++run) {
    const Floats scale = run % 2 ? -size : size;
    const Floats cost = EncodeOnce<Codes>(args, first, tuning, scale, run / 2, errors, found);
    const Ints better = run == 0 ? ~Ints{} : cost < least_cost;
    for (int64_t i = 0; i < count; ++i) best[i] = better ? found[i] : best[i];
    super_scale = better ? scale : super_scale;
    best_map = better ? Ints{} + run / 2 : best_map;
    least_cost = better ? cost : least_cost;
  }
  StoreColumnValues(args, first, super_scale, best_map);
  for (int64_t group = 0; group < groups; ++group) {
    StoreGroup(args, group, first, best[group * (words + 1) + words], best + group * (words + 1));
  }
}

}  // namespace

void EncodeColumnsWithFeedback(const QuantizeArgs& args, int64_t first, void* scratch) {
  if (args.format == Format::kWint2) {
    Encode<ByteMetricSearch>(args, first, kWint2, scratch);
  } else if (args.format == Format::kWint2_5) {
    Encode<TrellisMetricSearch<Wint2_5Search>>(args, first, kWint2_5, scratch);
  } else {
    Encode<TrellisMetricSearch<Wint2_75Search>>(args, first, kWint2_75, scratch);
  }
}

}  // namespace pmo::PMO_ISA
