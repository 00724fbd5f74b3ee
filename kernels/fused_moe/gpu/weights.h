// Hands a product its weights as matrices: plain and 8-bit ones as they are, others expanded a few experts at a time.
#pragma once

#include <algorithm>

#include "kernels/fused_moe/plan.h"
#include "kernels/fused_moe/triton/expand_kernel.h"
#include "kernels/fused_moe/triton/hopper/decode_transposed_kernel.h"
#include "kernels/fused_moe/triton/product_kernel.h"
#include "kernels/pairs/sort.h"

namespace pmo::gpu {

// A product's rows, in the layer's dtype or, with a scale each, in 8 bits.
struct Rows {
  const void* values;
  const float* scales = nullptr;
};

// The matrices of experts [first_expert, end_expert). 8-bit ones are stored transposed, and have scales.
struct Matrices {
  int format;  // kPlain, kW8a8 or kFp8
  triton::TensorView<3> view;
  const void* scales;
  int first_expert, end_expert;
};

// Where a product goes.
struct Results {
  void* rounded;                        // in the layer's dtype
  float* exact = nullptr;               // instead, if given; only for a transposed product in tiles of under 128 rows
  const float* topk_weights = nullptr;  // if given, they multiply a float16 result before it is rounded
};

// An adapter's second half, for a product on Hopper to add. A plain one takes it, rounded, as its last steps along K.
struct Folded {
  static constexpr int kStep = 64;

  const float *exact_lows = nullptr, *exact_factor = nullptr;
  int rank = 0;
  triton::TensorView<4> lows;
  triton::TensorView<3> factor;
  int64_t steps = 0;

  // With no steps, the kernel still takes two valid maps.
  triton::TensorView<4> LowsOr(const triton::TensorView<4>& rows) const { return steps ? lows : rows; }
  triton::TensorView<3> FactorOr(const triton::TensorView<3>& matrices) const { return steps ? factor : matrices; }
};

class WeightSource {
 public:
  WeightSource(const MoeInputs& in, const Plan& plan, const Device& device, void* expanded)
      : in_(in), plan_(plan), device_(device), expanded_(expanded) {}

  // Room for `expanded`, which every chunk of tokens can share; null if nothing is expanded.
  static void* Allocate(const MoeInputs& in, const Plan& plan, const Device& device) {
    int64_t elements = 0;
    for (const ExpertWeights& w : {in.w1, in.w2}) {
      if (plan.Expands(w)) elements = std::max(elements, ExpandedExperts(in, w) * w.rows * w.columns);
    }
    return elements ? device.allocate(elements * SizeOf(in.dtype)) : nullptr;
  }

  // Calls launch(Matrices) until every expert has been given once.
  template <typename Launch>
  void ForEachChunk(const ExpertWeights& w, const SortedPairs& sorted, Launch&& launch) const {
    if (!w.quantized()) return launch(Plain(w, w.data, 0, in_.experts));
    const QuantizedLayout layout = w.layout();
    if (plan_.Quantizes(w)) {
      const char* data = static_cast<const char*>(w.data);
      return launch(
          Matrices{static_cast<int>(w.format),
                   {data + layout.words_offset, {in_.experts, w.columns, w.rows}, {layout.expert_bytes, w.rows, 1}},
                   data + layout.columns_offset,
                   0,
                   in_.experts});
    }
    const int chunk = ExpandedExperts(in_, w);
    const bool vectors = w.columns % 8 == 0 && in_.dtype != DType::kFloat32;
    for (int first = 0; first < in_.experts; first += chunk) {
      const int count = std::min(chunk, in_.experts - first);
      Expand::Launch(device_, {static_cast<int>(w.format), in_.dtype, vectors},
                     {.weights = w.data,
                      .out = expanded_,
                      .row_starts = sorted.row_starts,
                      .first_expert = first,
                      .expert_words = layout.expert_bytes / 4,
                      .tails_offset = layout.tails_offset / 4,
                      .columns_offset = layout.columns_offset / 4,
                      .groups = layout.groups,
                      .width = w.columns,
                      .chunk_experts = count});
      launch(Plain(w, expanded_, first, count));
    }
  }

  // Multiplies each sorted row by its expert's matrix.
  void Multiply(Rows rows, const ExpertWeights& w, bool transposed, Results out, const SortedPairs& sorted,
                const Folded& folded = {}) const {
    if (plan_.Decodes(w)) return DecodeBackward(rows, w, out, sorted, folded);
    const int64_t depth = transposed ? w.columns : w.rows, width = transposed ? w.rows : w.columns;
    const auto source_map = triton::RaggedRows(rows.values, in_.pairs(), depth);
    ForEachChunk(w, sorted, [&](const Matrices& matrices) {
      Product::Launch(device_,
                      {matrices.format, in_.dtype, transposed || matrices.scales, plan_.aligned, plan_.BlockM(in_, w),
                       plan_.narrow},
                      {.source = rows.values,
                       .source_map = source_map,
                       .row_scales = rows.scales,
                       .w = matrices.view.data,
                       .w_map = matrices.view,
                       .w_scales = matrices.scales,
                       .out = out.rounded,
                       .out_map = triton::RaggedRows(out.rounded, in_.pairs(), width),
                       .exact_out = out.exact,
                       .topk_weights = out.topk_weights,
                       .order = sorted.order,
                       .tiles = sorted.tiles,
                       .tile_starts = sorted.tile_starts,
                       .counter = sorted.counter,
                       .ids = in_.topk_ids,
                       .wide_ids = in_.wide_ids,
                       .experts = in_.experts,
                       .first_expert = matrices.first_expert,
                       .end_expert = matrices.end_expert,
                       .pairs = in_.pairs(),
                       .expert_stride = matrices.view.strides[0],
                       .depth = depth,
                       .width = width,
                       .lows_map = folded.LowsOr(source_map),
                       .factor_map = folded.FactorOr(matrices.view),
                       .low_steps = folded.steps,
                       .max_tiles = sorted.max_tiles});
    });
  }

 private:
  // Going forward, such a product takes staged rows, and does not come here.
  void DecodeBackward(Rows rows, const ExpertWeights& w, Results out, const SortedPairs& sorted,
                      const Folded& folded) const {
    const QuantizedLayout stored = w.layout();
    DecodeTransposed::Launch(device_, {static_cast<int>(w.format)},
                             {.source = rows.values,
                              .weights = w.data,
                              .out = out.rounded,
                              .exact_out = out.exact,
                              .lows = folded.exact_lows,
                              .factor = folded.exact_factor,
                              .rank = folded.rank,
                              .tiles = sorted.tiles,
                              .expert_words = stored.expert_bytes / 4,
                              .tails_offset = stored.tails_offset / 4,
                              .columns_offset = stored.columns_offset / 4,
                              .groups = stored.groups,
                              .strips = stored.strips,
                              .max_tiles = sorted.max_tiles});
  }

  static Matrices Plain(const ExpertWeights& w, const void* data, int first, int count) {
    return {0, {data, {count, w.rows, w.columns}, {w.rows * w.columns, w.columns, 1}}, nullptr, first, first + count};
  }

  const MoeInputs& in_;
  const Plan& plan_;
  const Device& device_;
  void* const expanded_;
};

}  // namespace pmo::gpu
