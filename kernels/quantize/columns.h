// Reads and writes one vector of columns, from `first` on, for *.simd.cc files.
#pragma once

#include "kernels/quantize/code_search.h"
#include "kernels/quantize/group.h"
#include "kernels/quantize/quantize.h"

namespace pmo::PMO_ISA {

inline void LoadGroup(const QuantizeArgs& args, int64_t group, int64_t first, Floats* weights) {
  VisitFloat(args.dtype, [&](auto element) {
    const auto* from = static_cast<const decltype(element)*>(args.weights) + group * kGroupRows * args.columns + first;
    for (int row = 0; row < kGroupRows; ++row) weights[row] = Load(from + row * args.columns, args.columns - first);
  });
}

inline Floats LargestStep(const QuantizeArgs& args, int64_t first, const Tuning& tuning) {
  Floats weights[kGroupRows], largest{};
  for (int64_t group = 0; group < args.rows / kGroupRows; ++group) {
    LoadGroup(args, group, first, weights);
    largest = Max(largest, ModelStep(weights, tuning));
  }
  return largest;
}

inline void StoreGroup(const QuantizeArgs& args, int64_t group, int64_t first, Ints scale, const Ints* words) {
  const int64_t count = args.columns - first, bytes = sizeof(int32_t) * (count < kLanes ? count : kLanes);
  const int code_words = CodeWords(args.format);
  std::memcpy(args.group_scales + group * args.columns + first, &scale, bytes);
  for (int word = 0; word < code_words; ++word) {
    std::memcpy(args.words + (group * code_words + word) * args.columns + first, words + word, bytes);
  }
}

inline void StoreColumnValues(const QuantizeArgs& args, int64_t first, Floats super_scale, Ints map) {
  const Floats values[] = {super_scale, ToFloats(CodeScale(map)), ToFloats(CodeZp(map))};
  for (int i = 0; i < 3; ++i) Store(args.column_values + i * args.columns + first, values[i], args.columns - first);
}

}  // namespace pmo::PMO_ISA
