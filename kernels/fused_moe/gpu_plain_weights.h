// Hands a product its weights as plain matrices, expanding quantised ones a few experts at a time.
#pragma once

#include <algorithm>

#include "kernels/fused_moe/expand_kernel.h"
#include "kernels/fused_moe/gpu_plan.h"
#include "kernels/routing/sort.h"

namespace pmo::gpu {

// The matrices of experts [first_expert, end_expert).
struct PlainWeights {
  triton::TensorView<3> view;
  int first_expert, end_expert;
};

class PlainWeightSource {
 public:
  PlainWeightSource(const MoeInputs& in, const Plan& plan, const Device& device) : in_(in), device_(device) {
    int64_t elements = 0;
    for (const ExpertWeights& w : {in.w1, in.w2}) {
      if (plan.Expands(w)) elements = std::max(elements, ExpandedExperts(in, w) * w.rows * w.columns);
    }
    expanded_ = elements ? device.allocate(elements * SizeOf(in.dtype)) : nullptr;
  }

  // Calls launch(PlainWeights) until every expert has been given once.
  template <typename Launch>
  void ForEachChunk(const ExpertWeights& w, const SortedPairs& sorted, Launch&& launch) const {
    const int chunk = w.quantized() ? ExpandedExperts(in_, w) : in_.experts;
    for (int first = 0; first < in_.experts; first += chunk) {
      const int count = std::min(chunk, in_.experts - first);
      if (w.quantized()) {
        Expand::Launch(device_, {static_cast<int>(w.format), in_.dtype, w.columns % 8 == 0},
                       {.weights = w.data,
                        .out = expanded_,
                        .row_starts = sorted.row_starts,
                        .first_expert = first,
                        .expert_words = w.layout().expert_bytes / 4,
                        .groups = w.layout().groups,
                        .width = w.columns,
                        .chunk_experts = count});
      }
      const void* data = w.quantized() ? expanded_ : w.data;
      launch(PlainWeights{{data, {count, w.rows, w.columns}, {w.rows * w.columns, w.columns, 1}}, first, first + count});
    }
  }

 private:
  const MoeInputs& in_;
  const Device& device_;
  void* expanded_;
};

}  // namespace pmo::gpu
