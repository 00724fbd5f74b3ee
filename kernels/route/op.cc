// The op pmo_route.
#include "kernels/common/paddle/checks.h"
#include "kernels/common/paddle/direct_call.h"
#include "kernels/common/paddle/gradients.h"
#include "kernels/route/op_checks.h"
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
    RequireUnused(options.size() > 1, "options of route");  // they are [] or [group_score]
    const GroupScore group_score = CheckedGroupScore(options.empty() ? 0 : options[0]);
    CheckedScoring(scoring);
    Float32Or16(logits, "logits");
    const Shape shape = logits.shape();
    Require(!shape.empty(), "logits has shape [] but must have shape [..., experts]");
    const int64_t experts = shape.back();
    CheckChoice(experts, top_k, num_groups, top_groups);
    const Tensor bias = OrAbsent(optional_bias);
    CheckSelectionBias(bias, "bias", experts);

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
