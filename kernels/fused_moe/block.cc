#include "kernels/fused_moe/block.h"

namespace pmo {
namespace {

MoeInputs RoutedBy(MoeInputs in, const float* weights, const int32_t* ids) {
  in.topk_weights = weights, in.topk_ids = ids, in.wide_ids = false;
  return in;
}

MoeInputs RoutedExperts(const Block& block, const BlockResults& results) {
  return block.router ? RoutedBy(block.routed, results.weights, results.ids) : block.routed;
}

void Choose(RouterInputs router, RouteArgs args, float* logits, const BlockKernels& kernels, const Device& device) {
  router.unsummed = kernels.route_sums_parts ? &args.parts : nullptr;
  kernels.logits(router, logits, device);
  kernels.route(args, device);
}

// Sends every token to the shared expert. It is so cheap that the backward pass does it again.
RouteArgs RouteToShared(const Block& block, const BlockKernels& kernels, const Device& device) {
  const int64_t tokens = block.routed.tokens, room = RoomForLogits(tokens);
  float* const logits = device.Scratch<float>(room + 2 * tokens);
  const RouteArgs args{.dtype = DType::kFloat32,
                       .logits = logits,
                       .tokens = tokens,
                       .experts = 1,
                       .top_k = 1,
                       .scoring = Scoring::kSigmoid,
                       .num_groups = 1,
                       .top_groups = 1,
                       .scale = 1,
                       .weights = logits + room,
                       .ids = reinterpret_cast<int32_t*>(logits + room + tokens)};
  if (block.shared_gate) {
    Choose(*block.shared_gate, args, logits, kernels, device);
  } else {
    kernels.route_to_one_expert(args, device);
  }
  return args;
}

class Backward {
 public:
  Backward(const Block& block, const BlockResults& results, const BlockGradients& gradients,
           const BlockKernels& kernels, const Device& device)
      : block_(block), results_(results), gradients_(gradients), kernels_(kernels), device_(device) {}

  void Run() {
    const bool through_router =
        block_.router && (gradients_.router_x || gradients_.router_weight || gradients_.router_bias);
    MoeGradients routed = gradients_.routed;
    if (gradients_.y_grad) {
      if (through_router) routed.topk_weights = device_.Scratch<float>(block_.routed.pairs());
      routed.y_grad = gradients_.y_grad, routed.preactivation = results_.preactivation, routed.lows = results_.lows;
      kernels_.backward(RoutedExperts(block_, results_), routed, device_);
      router_x_written_ = gradients_.router_x == routed.x;
      if (block_.shared) ThroughShared();
    }
    if (!through_router) return;
    ThroughRouter(*block_.router, ChoiceOf(block_, results_),
                  {.weights_grad = routed.topk_weights,
                   .more_weights_grad = gradients_.weights_grad,
                   .more_logits_grad = gradients_.logits_grad},
                  gradients_.router_weight, gradients_.router_bias);
  }

 private:
  void ThroughShared() {
    const RouteArgs choice = RouteToShared(block_, kernels_, device_);
    const bool through_gate = block_.shared_gate && (gradients_.router_x || gradients_.shared_gate);
    MoeGradients shared = gradients_.shared;
    shared.y_grad = gradients_.y_grad, shared.preactivation = results_.shared_preactivation;
    shared.x = gradients_.routed.x, shared.adds_to_x = true;
    shared.topk_weights = through_gate ? device_.Scratch<float>(choice.tokens) : nullptr;
    kernels_.backward(RoutedBy(*block_.shared, choice.weights, choice.ids), shared, device_);
    if (through_gate)
      ThroughRouter(*block_.shared_gate, choice, {shared.topk_weights}, gradients_.shared_gate, nullptr);
  }

  void ThroughRouter(const RouterInputs& router, const RouteArgs& choice, RouteGradients arrived, void* weight_grad,
                     void* bias_grad) {
    float* const logits_grad = device_.Scratch<float>(router.tokens * router.experts);
    arrived.logits = logits_grad;
    kernels_.route_grad(choice, arrived, device_);
    kernels_.logits_grad(router, {logits_grad, gradients_.router_x, weight_grad, bias_grad, router_x_written_},
                         device_);
    router_x_written_ = true;
  }

  const Block& block_;
  const BlockResults& results_;
  const BlockGradients& gradients_;
  const BlockKernels& kernels_;
  const Device& device_;
  bool router_x_written_ = false;
};

}  // namespace

void RunBlock(const Block& block, void* y, const BlockResults& results, const BlockKernels& kernels,
              const Device& device) {
  const auto count_pairs = [&] {
    if (results.counts) kernels.count_pairs(ChoiceOf(block, results), block.token_mask, results.counts, device);
  };
  if (kernels.try_one_launch && kernels.try_one_launch(block, y, results, device)) return count_pairs();
  kernels.together([&] {
    if (block.shared) {
      kernels.aside([&] {
        const RouteArgs choice = RouteToShared(block, kernels, device);
        kernels.forward(RoutedBy(*block.shared, choice.weights, choice.ids), {y, results.shared_preactivation}, device);
      });
    }
    if (block.router) {
      Choose(*block.router, ChoiceOf(block, results), results.logits, kernels, device);
      count_pairs();
    }
    kernels.forward(RoutedExperts(block, results), {y, results.preactivation, results.lows, block.shared.has_value()},
                    device);
  });
}

void RunBlockBackward(const Block& block, const BlockResults& results, const BlockGradients& gradients,
                      const BlockKernels& kernels, const Device& device) {
  Backward(block, results, gradients, kernels, device).Run();
}

}  // namespace pmo
