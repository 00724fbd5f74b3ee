// The op pmo_route.
#include "kernels/common/paddle/checks.h"
#include "kernels/common/paddle/direct_call.h"
#include "kernels/common/paddle/gradients.h"
#include "kernels/route/route_grad.h"

namespace pmo {
namespace {

std::vector<std::string> Attributes() {
  return {"top_k: int",
          "scoring: int",
          "renormalize: bool",
          "num_groups: int",
          "top_groups: int",
          "scale: float",
          "options: std::vector<int64_t>"};
}

void CheckChoice(int64_t experts, int top_k, int num_groups, int top_groups) {
  Require(experts >= 1 && experts <= kMaxExperts, "logits has ", experts, " experts but must have 1 to ", kMaxExperts);
  Require(top_k >= 1 && top_k <= kMaxTopK, "top_k is ", top_k, " but must be from 1 to ", kMaxTopK);
  Require(top_k <= experts, "top_k is ", top_k, " but must be at most the ", experts, " experts of logits");
  Require(num_groups >= 1 && experts % num_groups == 0, "num_groups is ", num_groups, " but must divide the ", experts,
          " experts of logits");
  Require(top_groups >= 1 && top_groups <= num_groups, "top_groups is ", top_groups, " but must be from 1 to ",
          num_groups);
  const int64_t eligible = experts / num_groups * top_groups;
  Require(top_k <= eligible, "top_k is ", top_k, " but must be at most the ", eligible,
          " experts in top_groups=", top_groups, " of num_groups=", num_groups);
}

// The options are [] or [group_score].
GroupScore GroupScoreOf(const Options& options) {
  const int64_t number = options.empty() ? 0 : options[0];
  RequireUnused(options.size() > 1 || number < 0 || number > static_cast<int>(GroupScore::kMax), "options of route");
  return static_cast<GroupScore>(number);
}

RouteArgs ArgsOf(const Tensor& logits, const Tensor& bias, int top_k, int scoring, bool renormalize, int num_groups,
                 int top_groups, float scale, const Tensor& weights, const Tensor& ids) {
  const int experts = logits.shape().back();
  return {FloatType(logits, "logits"),
          Data(logits),
          Data<float>(bias),
          logits.numel() / experts,
          experts,
          top_k,
          static_cast<Scoring>(scoring),
          renormalize,
          num_groups,
          top_groups,
          scale,
          Data<float>(weights),
          Data<int32_t>(ids)};
}

std::vector<Tensor> Forward(const Tensor& logits, const OptionalTensor& optional_bias, int top_k, int scoring,
                            bool renormalize, int num_groups, int top_groups, float scale, const Options& options) {
  return Guarded([&]() -> std::vector<Tensor> {
    const GroupScore group_score = GroupScoreOf(options);
    RequireUnused(scoring < 0 || scoring > static_cast<int>(Scoring::kNone), "a scoring");
    Float32Or16(logits, "logits");
    const Shape shape = logits.shape();
    Require(!shape.empty(), "logits has shape [] but must have shape [..., experts]");
    const int64_t experts = shape.back();
    CheckChoice(experts, top_k, num_groups, top_groups);
    const Tensor bias = OrAbsent(optional_bias);
    if (Present(bias)) {
      Require(bias.dtype() == paddle::DataType::FLOAT32, "bias is ", bias.dtype(), " but must be float32");
      RequireShape(bias, "bias", {experts}, "one value for each expert");
    }

    const Tensor weights = NewOutput(WithLastAxis(shape, top_k), paddle::DataType::FLOAT32, logits.place());
    const Tensor ids = NewOutput(WithLastAxis(shape, top_k), paddle::DataType::INT32, logits.place());
    if (!Present(logits)) return {weights, ids};
    RequireSamePlace(bias, "bias", logits, "logits");
    RouteArgs args = ArgsOf(logits, bias, top_k, scoring, renormalize, num_groups, top_groups, scale, weights, ids);
    args.group_score = group_score;
    PMO_ON_DEVICE_OF(logits, Route(args, DeviceOf(logits, "logits")));
    return {weights, ids};
  });
}

std::vector<Shape> InferShape(const Shape& logits, const paddle::optional<Shape>&, int top_k) {
  return {WithLastAxis(logits, top_k), WithLastAxis(logits, top_k)};
}

std::vector<paddle::DataType> InferDtype(const paddle::DataType&, const paddle::optional<paddle::DataType>&) {
  return {paddle::DataType::FLOAT32, paddle::DataType::INT32};
}

std::vector<Tensor> Backward(const Tensor& logits, const Tensor& ids, const Tensor& weights_grad, int top_k,
                             int scoring, bool renormalize, int num_groups, int top_groups, float scale,
                             const Options&) {
  return Guarded([&]() -> std::vector<Tensor> {
    const Tensor logits_grad = NewGradient(logits, Present(weights_grad));
    if (!Present(weights_grad)) return {logits_grad};
    RequireGradientOf(weights_grad, ids.shape(), paddle::DataType::FLOAT32, logits, "route");
    const RouteArgs args = ArgsOf(logits, {}, top_k, scoring, renormalize, num_groups, top_groups, scale, {}, ids);
    PMO_ON_DEVICE_OF(logits,
                     RouteGrad(args, {Data<float>(weights_grad), Data(logits_grad)}, DeviceOf(logits, "logits")));
    return {logits_grad};
  });
}

std::vector<Tensor> DoubleBackward(const Tensor&) { return NoSecondOrder("route"); }

}  // namespace
}  // namespace pmo

PMO_EXPORT_DIRECT_CALL(pmo_route, pmo::Forward)

PD_BUILD_OP(pmo_route)
    .Inputs({"Logits", paddle::Optional("Bias")})
    .Outputs({"Weights", "Ids"})
    .Attrs(pmo::Attributes())
    .SetKernelFn(PD_KERNEL(pmo::Forward))
    .SetInferShapeFn(PD_INFER_SHAPE(pmo::InferShape))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmo::InferDtype));

PD_BUILD_GRAD_OP(pmo_route)
    .Inputs({"Logits", "Ids", paddle::Grad("Weights")})
    .Outputs({paddle::Grad("Logits")})
    .Attrs(pmo::Attributes())
    .SetKernelFn(PMO_GRADIENT_KERNEL(pmo::Backward));

PD_BUILD_DOUBLE_GRAD_OP(pmo_route)
    .Inputs({"Logits"})
    .Outputs({paddle::Grad("Logits"), paddle::Grad(paddle::Grad("Weights"))})
    .SetKernelFn(PMO_GRADIENT_KERNEL(pmo::DoubleBackward));
