// Launches the adapters' products. `product` is 0 for w1's and 1 for w2's, and every `lows` is [sorted rows, rank].
#pragma once

#include "kernels/fused_moe/plan.h"
#include "kernels/fused_moe/triton/thin/adapt_kernel.h"
#include "kernels/fused_moe/triton/thin/add_low_rank_kernel.h"
#include "kernels/fused_moe/triton/thin/shrink_kernel.h"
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

  // lows = scale * source @ a or, going backward, @ b^T
  void ShrinkRows(int product, Pass pass, WideRows source, float* lows) const {
    const auto [a, b, rank] = in.adapters[product];
    const bool backward = pass == Pass::kBackward, vectors = plan.aligned && !backward && rank % 8 == 0;
    Shrink::Launch(device, {in.dtype, DType::kFloat32, backward, plan.aligned, vectors ? 8 : 1, 32},
                   {.source = source.values,
                    .matrices = backward ? b : a,
                    .out = lows,
                    .order = sorted.order,
                    .tiles = sorted.tiles,
                    .ids = in.topk_ids,
                    .wide_ids = in.wide_ids,
                    .experts = in.experts,
                    .tile_rows = plan.tile_rows,
                    .top_k = source.by_token ? in.top_k : 0,
                    .depth = backward ? in.WeightsOf(product).columns : in.WeightsOf(product).rows,
                    .rank = rank,
                    .scale = in.adapter_scale,
                    .max_tiles = sorted.max_tiles});
  }

  // hidden = activate(sums + lows @ b + bias), for w1. The bias and the pre-activation may be null.
  void AddAndActivate(Sums sums, const float* lows, const void* bias, void* preactivation, void* hidden) const {
    Adapt::Launch(device, {in.dtype, sums.dtype, plan.aligned},
                  {.sums = sums.values,
                   .lows = lows,
                   .matrices = in.adapters[0].b,
                   .bias = bias,
                   .preactivation = preactivation,
                   .hidden = hidden,
                   .tiles = sorted.tiles,
                   .ids = in.topk_ids,
                   .wide_ids = in.wide_ids,
                   .experts = in.experts,
                   .tile_rows = plan.tile_rows,
                   .rank = in.adapters[0].rank,
                   .splits = sums.splits,
                   .part_width = sums.width,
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
    AddLowRank::Launch(device, {sums.dtype, plan.aligned},
                       {.lows = lows,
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
                        .rank_stride = backward ? 1 : width,
                        .column_stride = backward ? rank : 1,
                        .adds = true,
                        .max_tiles = sorted.max_tiles});
  }

  // From the product's input, weighted by the routing for w2, and what ShrinkRows made of its result's gradient.
  void GradientOfA(int product, WideRows inputs, const float* low_grads, float* out) const {
    const int rank = in.adapters[product].rank;
    Gradient(inputs, in.WeightsOf(product).rows, low_grads, rank, nullptr, 1, rank, out);
  }

  // From the gradient of the product's result, and what ShrinkRows made of its input.
  void GradientOfB(int product, WideRows result_grads, const float* lows, float* out) const {
    const int64_t width = in.WeightsOf(product).columns;
    Gradient(result_grads, width, lows, in.adapters[product].rank, product ? in.topk_weights : nullptr, width, 1, out);
  }

 private:
  void Gradient(WideRows source, int64_t width, const float* lows, int rank, const float* topk_weights,
                int64_t rank_stride, int64_t column_stride, float* out) const {
    if (!out) return;
    ThinGrad::Launch(device, {in.dtype, plan.aligned},
                     {.source = source.values,
                      .lows = lows,
                      .topk_weights = topk_weights,
                      .out = out,
                      .order = sorted.order,
                      .row_starts = sorted.row_starts,
                      .top_k = source.by_token ? in.top_k : 0,
                      .width = width,
                      .rank = rank,
                      .rank_stride = rank_stride,
                      .column_stride = column_stride,
                      .experts = in.experts});
  }
};

}  // namespace pmo::gpu
