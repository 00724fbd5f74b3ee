// Launches the adapters' products. `product` is 0 for w1's and 1 for w2's.
// Every `lows` is [splits, sorted rows, rank].
#pragma once

#include "kernels/fused_moe/gpu/weights.h"
#include "kernels/fused_moe/triton/thin/adapt_kernel.h"
#include "kernels/fused_moe/triton/thin/add_low_rank_kernel.h"
#include "kernels/fused_moe/triton/thin/shrink_kernel.h"
#include "kernels/fused_moe/triton/thin/sum_parts_kernel.h"
#include "kernels/fused_moe/triton/thin/thin_grad_kernel.h"
#include "kernels/pairs/sort.h"

namespace pmo::gpu {

// Rows in the layer's dtype: one for each sorted row, or for each token.
struct WideRows {
  const void* values;
  bool by_token = false;
};

// What another kernel has left of a product: [sorted rows, splits, width].
struct Sums {
  void* values;
  DType dtype;
  int64_t width;
  int splits = 1;
};

struct Adapters {
  const MoeInputs& in;
  const Plan& plan;
  const SortedPairs& sorted;
  const Device& device;

  // What Fold needs for a product that does not decode: a factor and a `lows`, both rounded.
  static int64_t FoldingBytes(const MoeInputs& in, const Plan& plan) {
    if (!plan.fold_adapters || (plan.Decodes(in.w1) && plan.Decodes(in.w2))) return 0;
    return FactorBytes(in) + plan.chunk_tokens * in.top_k * in.largest_rank() * SizeOf(in.dtype);
  }

  // lows = scale * source @ a or, going backward, @ b^T. It runs beside the previous kernel if it `may_overlap`: then
  // that one must not be the sort, or write the source.
  void ShrinkRows(int product, Pass pass, WideRows source, float* lows, bool may_overlap,
                  void* rounded_lows = nullptr) const {
    const auto [a, b, rank] = in.adapters[product];
    const bool backward = pass == Pass::kBackward, aligned = plan.aligned && IsAligned(lows);
    const bool vectors = aligned && !backward && rank % 8 == 0;
    const int64_t depth = backward ? in.WeightsOf(product).columns : in.WeightsOf(product).rows;
    Shrink::Launch(
        device,
        {in.dtype, DType::kFloat32, /*router=*/false, backward, aligned, vectors ? 8 : 1, aligned ? ShrinkTile() : 16},
        {.source = source.values,
         .matrices = backward ? b : a,
         .out = lows,
         .rounded_out = rounded_lows,
         .order = sorted.order,
         .tiles = sorted.tiles,
         .ids = in.topk_ids,
         .wide_ids = in.wide_ids,
         .experts = in.experts,
         .tile_rows = plan.tile_rows,
         .top_k = source.by_token ? in.top_k : 0,
         .depth = depth,
         .rank = rank,
         .scale = in.adapter_scale,
         .split_depth = SplitDepth(depth),
         .split_stride = SplitStride(product),
         .early = may_overlap,
         .max_tiles = sorted.max_tiles});
  }

  // Fills `lows` as ShrinkRows does, and leaves the adapter's second half to the product.
  Folded Fold(int product, Pass pass, WideRows source, float* lows, void* room) const {
    const auto [a, b, rank] = in.adapters[product];
    const bool backward = pass == Pass::kBackward;
    if (plan.Decodes(in.WeightsOf(product))) {
      // The previous kernel has staged or spread the tokens, or else has made the source.
      ShrinkRows(product, pass, source, lows, /*may_overlap=*/source.by_token);
      return {lows, backward ? a : b, rank};
    }
    const int64_t rows = backward ? in.WeightsOf(product).rows : rank;
    const int64_t columns = backward ? rank : in.WeightsOf(product).columns;
    void* const rounded_lows = static_cast<char*>(room) + FactorBytes(in);
    SumParts::Launch(device, {in.dtype, /*aligned=*/true},
                     {.source = backward ? a : b, .out = room, .parts = 1, .size = in.experts * rows * columns});
    ShrinkRows(product, pass, source, lows, /*may_overlap=*/true, rounded_lows);
    return {.lows = triton::RaggedRows(rounded_lows, in.pairs(), rank),
            .factor = {room, {in.experts, rows, columns}, {rows * columns, columns, 1}},
            .steps = CeilDiv(rank, Folded::kStep)};
  }

  // hidden = activate(sums + lows @ b), for w1. If it `keeps`, the sums become that pre-activation.
  void AddAndActivate(void* sums, const float* lows, bool keeps, void* hidden) const {
    Adapt::Launch(device, {in.dtype, plan.aligned, ManyRows() && in.dtype != DType::kFloat32 ? 64 : 16},
                  {.lows = lows,
                   .matrices = in.adapters[0].b,
                   .sums = sums,
                   .hidden = hidden,
                   .tiles = sorted.tiles,
                   .ids = in.topk_ids,
                   .wide_ids = in.wide_ids,
                   .experts = in.experts,
                   .tile_rows = plan.tile_rows,
                   .rank = in.adapters[0].rank,
                   .keeps = keeps,
                   .width = in.intermediate(),
                   .gated = in.gated(),
                   .activation = static_cast<int>(in.activation.kind),
                   .parameter_a = in.activation.parameters[0],
                   .parameter_b = in.activation.parameters[1],
                   .max_tiles = sorted.max_tiles});
  }

  // sums += topk_weights * lows @ b or, going backward, @ a^T. There w2's sums are first smoothed.
  void AddTo(int product, Pass pass, Sums sums, const float* lows, const float* topk_weights = nullptr) const {
    const auto [a, b, rank] = in.adapters[product];
    const bool backward = pass == Pass::kBackward;
    const int64_t width = backward ? in.WeightsOf(product).rows : in.WeightsOf(product).columns;
    const int tile = ManyRows() && rank % 8 == 0 && IsAligned(lows) ? 64 : 16;
    AddLowRank::Launch(device, {in.dtype, sums.dtype, DType::kFloat32, backward, plan.aligned && IsAligned(lows), tile},
                       {.lows = lows,
                        .splits = CeilDiv(in.WeightsOf(product).rows, SplitDepth(in.WeightsOf(product).rows)),
                        .split_stride = SplitStride(product),
                        .matrices = backward ? a : b,
                        .topk_weights = topk_weights,
                        .column_factors = backward && product ? in.smooth_scale : nullptr,
                        .out = sums.values,
                        .order = sorted.order,
                        .tiles = sorted.tiles,
                        .ids = in.topk_ids,
                        .wide_ids = in.wide_ids,
                        .experts = in.experts,
                        .tile_rows = plan.tile_rows,
                        .rank = rank,
                        .width = width,
                        .out_stride = sums.splits * sums.width,
                        .adds = true,
                        .max_tiles = sorted.max_tiles});
  }

  // From the product's input, weighted by the routing for w2, and what ShrinkRows made of its result's gradient.
  void GradientOfA(int product, WideRows inputs, const float* low_grads, float* out) const {
    Gradient(inputs, in.WeightsOf(product).rows, low_grads, in.adapters[product].rank, nullptr, true, out);
  }

  // From the gradient of the product's result, and what ShrinkRows made of its input.
  void GradientOfB(int product, WideRows result_grads, const float* lows, float* out) const {
    const int64_t width = in.WeightsOf(product).columns;
    Gradient(result_grads, width, lows, in.adapters[product].rank, product ? in.topk_weights : nullptr, false, out);
  }

 private:
  static int64_t FactorBytes(const MoeInputs& in) {
    return RoundUp(in.experts * in.largest_rank() * std::max(in.hidden(), in.w1.columns) * SizeOf(in.dtype), 256);
  }

  // The second product's follow the first's, whose size may be odd.
  static bool IsAligned(const float* lows) { return reinterpret_cast<uintptr_t>(lows) % 16 == 0; }

  int64_t SplitDepth(int64_t depth) const { return RoundUp(CeilDiv(depth, plan.low_splits), kStepRows); }
  int64_t SplitStride(int product) const { return plan.low_splits > 1 ? in.pairs() * in.adapters[product].rank : 0; }

  // Larger tiles read a factor less often, and smaller ones fill the GPU.
  int ShrinkTile() const {
    const int64_t multiprocessors = PropertiesOf(device).multiprocessors;
    return !ManyRows() ? 8 : plan.tile_rows == 128 && in.pairs() >= 2 * 128 * multiprocessors ? 128 : 64;
  }

  bool ManyRows() const { return plan.aligned && plan.tile_rows >= 64; }

  void Gradient(WideRows source, int64_t width, const float* lows, int rank, const float* topk_weights, bool transposed,
                float* out) const {
    if (!out) return;
    const bool aligned = plan.aligned && IsAligned(lows);
    ThinGrad::Launch(device, {in.dtype, transposed, aligned, aligned && rank % 8 == 0 ? 8 : 1, 16},
                     {.source = source.values,
                      .lows = lows,
                      .topk_weights = topk_weights,
                      .out = out,
                      .order = sorted.order,
                      .row_starts = sorted.row_starts,
                      .top_k = source.by_token ? in.top_k : 0,
                      .width = width,
                      .rank = rank,
                      .experts = in.experts});
  }
};

}  // namespace pmo::gpu
