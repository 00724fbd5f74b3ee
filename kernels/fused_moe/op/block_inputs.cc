#include "kernels/fused_moe/op/block_inputs.h"

#include "kernels/route/op_checks.h"

namespace pmo::fused_moe_op {
namespace {

struct RoutingAt {
  enum { scoring, renormalize, num_groups, top_groups, group_score, wants_counts, count };
};

const Tensor& RouterTokens(const Tensors& tensors) { return Present(tensors.router_x) ? tensors.router_x : tensors.x; }

RouterInputs RouterOf(const Tensors& tensors, const Tensor& weight, const Tensor& bias, const char* name) {
  const Tensor& x = RouterTokens(tensors);
  const RouterInputs in = CheckedRouter(x, weight, bias, name);
  RequireShape(x, "router_x", tensors.x.shape(), "like x");
  if (Present(x)) RequireSamePlace(x, "router_x", tensors.x, "x");
  return in;
}

void AddRouting(const Tensors& tensors, const Attributes& attributes, Block& block) {
  const Options& routing = attributes.routing;
  RequireUnused(routing.size() != RoutingAt::count, "options of the router");
  RequireUnused(Present(tensors.topk_ids) || Present(tensors.topk_weights) || Present(tensors.expert_mask),
                "a router together with topk_ids or an expert_mask");
  const int experts = block.routed.experts;
  RequireShape(tensors.router_weight, "router.weight", {block.routed.hidden(), experts},
               "with a column for each expert");
  CheckChoice(experts, attributes.top_k, routing[RoutingAt::num_groups], routing[RoutingAt::top_groups]);
  Require(block.routed.pairs() <= INT32_MAX, "x has ", block.routed.tokens, " tokens but must have under 2^31 / top_k");
  CheckSelectionBias(tensors.selection_bias, "selection_bias", experts);
  if (const Tensor& mask = tensors.token_mask; Present(mask)) {
    const Shape shape = tensors.x.shape();
    Require(mask.dtype() == paddle::DataType::BOOL, "token_mask is ", mask.dtype(), " but must be bool");
    RequireShape(mask, "token_mask", {shape.begin(), shape.end() - 1}, "one value for each token");
  }
  if (Present(tensors.x)) {
    RequireSamePlace(tensors.selection_bias, "selection_bias", tensors.x, "x");
    RequireSamePlace(tensors.token_mask, "token_mask", tensors.x, "x");
  }
  block.token_mask = Data<bool>(tensors.token_mask);
  block.choice = {.dtype = DType::kFloat32,
                  .bias = Data<float>(tensors.selection_bias),
                  .tokens = block.routed.tokens,
                  .experts = experts,
                  .top_k = attributes.top_k,
                  .scoring = CheckedScoring(routing[RoutingAt::scoring]),
                  .renormalize = routing[RoutingAt::renormalize] != 0,
                  .num_groups = static_cast<int>(routing[RoutingAt::num_groups]),
                  .top_groups = static_cast<int>(routing[RoutingAt::top_groups]),
                  .scale = NumberAt(attributes, Number::kRoutingScale),
                  .group_score = CheckedGroupScore(routing[RoutingAt::group_score])};
}

}  // namespace

RouterInputs CheckedRouter(const Tensor& x, const Tensor& weight, const Tensor& bias, const char* name) {
  const DType dtype = Float32Or16(x, "x"), weight_dtype = Float32Or16(weight, name);
  const Shape x_shape = x.shape(), shape = weight.shape();
  Require(shape.size() == 2 && Present(weight), name, " has shape ", Printed{shape},
          " but must have shape [hidden, experts]");
  Require(!x_shape.empty() && x_shape.back() == shape[0], "x has shape ", Printed{x_shape},
          " but must have shape [..., ", shape[0], "]");
  Require(weight_dtype == dtype || weight_dtype == DType::kFloat32, name, " is ", weight.dtype(),
          " but must be float32, or ", x.dtype(), " like x");
  if (Present(bias)) {
    Require(bias.dtype() == weight.dtype(), "router.bias is ", bias.dtype(), " but must be ", weight.dtype(), ", like ",
            name);
    RequireShape(bias, "router.bias", {shape[1]}, "one value for each expert");
  }
  if (Present(x)) {
    RequireSamePlace(weight, name, x, "x");
    RequireSamePlace(bias, "router.bias", x, "x");
  }
  return {dtype,        Data(x),
          weight_dtype, Data(weight),
          Data(bias),   x.numel() / shape[0],
          shape[0],     static_cast<int>(shape[1])};
}

Block CheckedBlock(const Tensors& tensors, const Attributes& attributes) {
  Block block{};
  if (Present(tensors.router_weight)) {
    block.router = RouterOf(tensors, tensors.router_weight, tensors.router_bias, "router.weight");
  }
  block.routed = CheckedInputs(tensors, attributes);
  if (block.router) AddRouting(tensors, attributes, block);
  if (Present(tensors.shared_w1) || Present(tensors.shared_w2) || Present(tensors.shared_gate)) {
    block.shared = CheckedSharedInputs(tensors, attributes, block.routed);
  }
  if (Present(tensors.shared_gate)) {
    block.shared_gate = RouterOf(tensors, tensors.shared_gate, Tensor(), "shared.gate");
    RequireShape(tensors.shared_gate, "shared.gate", {block.routed.hidden(), 1}, "for one logit");
  }
  RequireUnused((block.router || block.shared) && (Present(tensors.x_scale) || Present(tensors.num_tokens)),
                "x_scale or num_tokens in a whole block");
  RequireUnused(!block.router && (Present(tensors.router_bias) || Present(tensors.selection_bias) ||
                                  Present(tensors.token_mask) || (Present(tensors.router_x) && !block.shared_gate)),
                "a router's inputs without its weight");
  return block;
}

bool WantsCounts(const Attributes& attributes) { return attributes.routing[RoutingAt::wants_counts]; }

}  // namespace pmo::fused_moe_op
