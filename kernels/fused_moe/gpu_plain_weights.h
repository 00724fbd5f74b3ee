// Hands a product its weights as plain matrices, expanding quantised ones a few experts at a time.
#pragma once

#include <algorithm>

#include "kernels/fused_moe/expand_kernel.h"
#include "kernels/fused_moe/gpu_plan.h"
#include "kernels/fused_moe/product_kernel.h"
#include "kernels/routing/sort.h"

namespace pmo::gpu {

// The matrices of experts [first_expert, end_expert).
struct PlainWeights {
  triton::TensorView<3> view;
  int first_expert, end_expert;
};

inline triton::TensorView<3> Matrices(const void* data, int count, const ExpertWeights& w) {
  return {data, {count, w.rows, w.columns}, {w.rows * w.columns, w.columns, 1}};
}

class PlainWeightSource {
 public:
  PlainWeightSource(const MoeInputs& in, const Plan& plan, const Device& device)
      : in_(in), plan_(plan), device_(device) {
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
      launch(PlainWeights{Matrices(data, count, w), first, first + count});
    }
  }

  // Multiplies each sorted row by its expert's matrix.
  void Multiply(const void* rows, const ExpertWeights& w, bool transposed, void* out, const SortedPairs& sorted) const {
    const int64_t depth = transposed ? w.columns : w.rows, width = transposed ? w.rows : w.columns;
    ForEachChunk(w, sorted, [&](const PlainWeights& plain) {
      Product::Launch(device_, {in_.dtype, transposed, plan_.aligned, plan_.plain_block_m},
                      {.source = rows,
                       .source_map = triton::RaggedRows(rows, in_.dtype, in_.pairs(), depth),
                       .w = plain.view.data,
                       .w_map = plain.view,
                       .out = out,
                       .out_map = triton::RaggedRows(out, in_.dtype, in_.pairs(), width),
                       .tiles = sorted.tiles,
                       .tile_starts = sorted.tile_starts,
                       .ids = in_.topk_ids,
                       .wide_ids = in_.wide_ids,
                       .experts = in_.experts,
                       .first_expert = plain.first_expert,
                       .end_expert = plain.end_expert,
                       .pairs = in_.pairs(),
                       .depth = depth,
                       .width = width,
                       .max_tiles = sorted.max_tiles});
    });
  }

 private:
  const MoeInputs& in_;
  const Plan& plan_;
  const Device& device_;
  void* expanded_;
};

}  // namespace pmo::gpu
