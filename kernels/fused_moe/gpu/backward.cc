// The launches of the fused layer's gradients. Every matrix here has a row for each pair, sorted by expert.
//
//   y_grad -> spread -> product with w2^T -> activate_grad -> product with w1^T -> combine -> x's gradient
//
// On sm_90, hidden_grad does the second and third in one, and with few rows the products decode their weights.
// Each weight's gradient is the product of its input's rows and its output's gradients.
#include "kernels/fused_moe/gpu/adapters.h"
#include "kernels/fused_moe/gpu/weights.h"
#include "kernels/fused_moe/triton/activate_grad_kernel.h"
#include "kernels/fused_moe/triton/bias_grad_kernel.h"
#include "kernels/fused_moe/triton/combine_kernel.h"
#include "kernels/fused_moe/triton/hopper/hidden_grad_kernel.h"
#include "kernels/fused_moe/triton/hopper/routing_grad_kernel.h"
#include "kernels/fused_moe/triton/spread_kernel.h"
#include "kernels/fused_moe/triton/weight_grad_kernel.h"

namespace pmo::gpu {
namespace {

struct Backward {
  const MoeInputs& in;
  const MoeGradients& gradients;
  const Plan& plan;
  const Device& device;
  const SortedPairs sorted;
  const Adapters adapters{in, plan, sorted, device};
  float* const low_grads = device.Scratch<float>(in.pairs() * in.largest_rank());  // w2's, then w1's
  void* const folding = device.allocate(Adapters::FoldingBytes(in, plan));

  void Run() const {
    const bool reaches_hidden = gradients.through_activation() || gradients.topk_weights;
    const WeightSource weights(in, plan, device, WeightSource::Allocate(in, plan, device));
    // `wide` holds y_grad, then x, then x's gradient; `narrow` the activation's gradient, then the activation.
    void* wide = NewRows(in.hidden());
    void* narrow = NewRows(in.intermediate());
    void* preactivation_grad = gradients.through_activation() ? NewRows(in.w1.columns) : nullptr;
    void* weighted_hidden = gradients.w2 || gradients.adapters[1].a ? narrow : nullptr;

    SpreadTokens(gradients.y_grad, wide);
    Folded folded = reaches_hidden ? Shrink(1, {gradients.y_grad, /*by_token=*/true}) : Folded{};
    if (plan.fuse_gradient) {
      BackThroughProductAndActivation(weights, wide, folded, preactivation_grad, weighted_hidden);
    } else if (reaches_hidden) {
      const Sums hidden_grad = plan.exact_gradient ? Sums{device.Scratch<float>(in.pairs() * in.intermediate()),
                                                          DType::kFloat32, in.intermediate()}
                                                   : Sums{narrow, in.dtype, in.intermediate()};
      const Results results =
          plan.exact_gradient ? Results{nullptr, static_cast<float*>(hidden_grad.values)} : Results{narrow};
      weights.Multiply({wide}, in.w2, /*transposed=*/true, results, sorted, folded);
      if (plan.AddsAdapters(in)) adapters.AddTo(1, Pass::kBackward, hidden_grad, low_grads);
      BackThroughActivation(results, preactivation_grad, weighted_hidden);
    } else if (gradients.w2) {
      BackThroughActivation({}, nullptr, weighted_hidden);
    }
    if (in.adapted() && preactivation_grad) {
      AdapterGradients(1, {weighted_hidden}, {gradients.y_grad, /*by_token=*/true});
      folded = Shrink(0, {preactivation_grad});
      AdapterGradients(0, {in.x, /*by_token=*/true}, {preactivation_grad});
    }
    if (gradients.w2) WeightGradient(in.w2, narrow, wide, gradients.w2);
    if (gradients.b2) BiasGradient(in.w2, wide, in.topk_weights, gradients.b2);
    if (gradients.w1) {
      SpreadTokens(in.x, wide);
      WeightGradient(in.w1, wide, preactivation_grad, gradients.w1);
    }
    if (gradients.b1) BiasGradient(in.w1, preactivation_grad, nullptr, gradients.b1);
    if (gradients.x) {
      weights.Multiply({preactivation_grad}, in.w1, /*transposed=*/true, {wide}, sorted, folded);
      if (plan.AddsAdapters(in)) adapters.AddTo(0, Pass::kBackward, {wide, in.dtype, in.hidden()}, low_grads);
      SumTokens(wide, gradients.x);
    }
  }

  // Takes the gradient of a product's result through its adapter's b, if it has one, into `low_grads`.
  Folded Shrink(int product, WideRows result_grads) const {
    if (plan.fold_adapters) return adapters.Fold(product, Pass::kBackward, result_grads, low_grads, folding);
    if (in.adapted()) adapters.ShrinkRows(product, Pass::kBackward, result_grads, low_grads, /*may_overlap=*/!!product);
    return {};
  }

  void AdapterGradients(int product, WideRows inputs, WideRows result_grads) const {
    adapters.GradientOfA(product, inputs, low_grads, gradients.adapters[product].a);
    adapters.GradientOfB(product, result_grads, in.LowsOf(product, gradients.lows), gradients.adapters[product].b);
  }

  void* NewRows(int64_t width) const { return device.allocate(in.pairs() * width * SizeOf(in.dtype)); }

  void SpreadTokens(const void* source, void* rows) const {
    Spread::Launch(device, {in.dtype, plan.aligned},
                   {.source = source,
                    .rows = sorted.rows,
                    .out = rows,
                    .top_k = in.top_k,
                    .width = in.hidden(),
                    .tokens = in.tokens});
  }

  void SumTokens(const void* rows, void* sums) const {
    Combine::Launch(device, {in.dtype, in.dtype, plan.aligned, false},
                    {.parts = rows,
                     .rows = sorted.rows,
                     .y = sums,
                     .adds_to_y = gradients.adds_to_x,
                     .ids = in.topk_ids,
                     .wide_ids = in.wide_ids,
                     .experts = in.experts,
                     .top_k = in.top_k,
                     .splits = 1,
                     .part_width = in.hidden(),
                     .width = in.hidden(),
                     .pieces = CombinePieces(in, 1, PropertiesOf(device)),
                     .tokens = in.tokens});
  }

  void BackThroughActivation(Results hidden_grad, void* preactivation_grad, void* weighted_hidden) const {
    ActivateGrad::Launch(device, {in.dtype, plan.aligned},
                         {.preactivation = gradients.preactivation,
                          .hidden_grad = hidden_grad.rounded,
                          .exact_hidden_grad = hidden_grad.exact,
                          .smooth_scale = in.adapted() ? nullptr : in.smooth_scale,  // else AddTo has applied it
                          .y_grad = gradients.y_grad,
                          .bias = in.b2,
                          .topk_weights = in.topk_weights,
                          .preactivation_grad = preactivation_grad,
                          .weighted_hidden = weighted_hidden,
                          .topk_weights_grad = gradients.topk_weights,
                          .rows = sorted.rows,
                          .ids = in.topk_ids,
                          .wide_ids = in.wide_ids,
                          .experts = in.experts,
                          .top_k = in.top_k,
                          .width = in.intermediate(),
                          .y_width = in.hidden(),
                          .gated = in.gated(),
                          .activation = static_cast<int>(in.activation.kind),
                          .parameter_a = in.activation.parameters[0],
                          .parameter_b = in.activation.parameters[1],
                          .pairs = in.pairs()});
  }

  void BackThroughProductAndActivation(const WeightSource& weights, const void* y_grads, const Folded& folded,
                                       void* preactivation_grad, void* weighted_hidden) const {
    const int64_t terms = CeilDiv(in.intermediate(), kTermColumns);
    float* const dots = device.Scratch<float>(in.pairs() * terms);
    const auto source_map = triton::RaggedRows(y_grads, in.pairs(), in.hidden());
    weights.ForEachChunk(in.w2, sorted, [&](const Matrices& w) {
      HiddenGrad::Launch(device, {in.dtype},
                         {.source_map = source_map,
                          .w_map = w.view,
                          .preactivation = gradients.preactivation,
                          .topk_weights = in.topk_weights,
                          .preactivation_grad = preactivation_grad,
                          .weighted_hidden = weighted_hidden,
                          .dots = dots,
                          .tiles = sorted.tiles,
                          .tile_starts = sorted.tile_starts,
                          .order = sorted.order,
                          .counter = sorted.counter,
                          .first_expert = w.first_expert,
                          .end_expert = w.end_expert,
                          .depth = in.hidden(),
                          .width = in.intermediate(),
                          .gated = in.gated(),
                          .activation = static_cast<int>(in.activation.kind),
                          .parameter_a = in.activation.parameters[0],
                          .parameter_b = in.activation.parameters[1],
                          .lows_map = folded.LowsOr(source_map),
                          .factor_map = folded.FactorOr(w.view),
                          .low_steps = folded.steps});
    });
    if (!gradients.topk_weights) return;
    RoutingGrad::Launch(device, {},
                        {.dots = dots,
                         .rows = sorted.rows,
                         .topk_weights_grad = gradients.topk_weights,
                         .pairs = in.pairs(),
                         .terms = terms});
  }

  void WeightGradient(const ExpertWeights& w, const void* inputs, const void* output_grads, void* out) const {
    WeightGrad::Launch(device, {in.dtype, plan.aligned},
                       {.left = inputs,
                        .left_map = triton::RaggedRows(inputs, in.pairs(), w.rows),
                        .right = output_grads,
                        .right_map = triton::RaggedRows(output_grads, in.pairs(), w.columns),
                        .out = out,
                        .out_map = {out, {in.experts, w.rows, w.columns}, {w.rows * w.columns, w.columns, 1}},
                        .row_starts = sorted.row_starts,
                        .counter = sorted.counter,
                        .height = w.rows,
                        .width = w.columns,
                        .experts = in.experts});
  }

  void BiasGradient(const ExpertWeights& w, const void* output_grads, const float* topk_weights, void* out) const {
    BiasGrad::Launch(device, {in.dtype, plan.aligned},
                     {.source = output_grads,
                      .topk_weights = topk_weights,
                      .out = out,
                      .order = sorted.order,
                      .row_starts = sorted.row_starts,
                      .width = w.columns,
                      .experts = in.experts});
  }
};

}  // namespace

void FusedMoeGrad(const MoeInputs& in, const MoeGradients& gradients, const Device& device) {
  const Plan plan = ChooseGradientPlan(in, gradients, PropertiesOf(device));
  Report(Pass::kBackward, plan);
  const SortedPairs sorted = SortByExpert(in.topk_ids, in.wide_ids, in.pairs(), in.experts, plan.tile_rows, device);
  Backward{in, gradients, plan, device, sorted}.Run();
}

}  // namespace pmo::gpu
