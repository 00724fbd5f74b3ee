// The op pmo_scales_backward: pmo_fused_moe's backward pass for training the scales of quantised weights. It runs
// eagerly on the CPU and is never part of an exported graph.
#include "kernels/common/paddle/gradients.h"
#include "kernels/fused_moe/op/inputs.h"

namespace pmo::fused_moe_op {
namespace {

std::vector<Tensor> ColumnGradients(const Tensors& tensors, const Attributes& attributes, const GradientInputs& given) {
  const Tensor &x = tensors.x, &preactivation = given.preactivation, &y_grad = given.y_grad;
  const Device device = DeviceOf(x, "x");
  const MoeInputs in = Filtered(CheckedInputs(tensors, attributes), tensors, device);
  Require(x.is_cpu() && in.tokens > 0 && !in.x_scale && !in.smooth_scale,
          "scales are trained on the CPU, with some float tokens and no smooth_scale");
  RequireGradientOf(y_grad, x.shape(), x.dtype(), x, "fused_moe");
  RequireGradientOf(preactivation, {in.pairs(), in.w1.columns}, x.dtype(), x, "fused_moe's first product");
  const auto for_columns = [&](const ExpertWeights& weights) {
    return NewOutput({in.experts, weights.columns}, paddle::DataType::FLOAT32, x.place());
  };
  const std::vector grads{NewOutputLike(x), NewOutputLike(tensors.topk_weights), for_columns(in.w1),
                          for_columns(in.w2)};
  cpu::FusedMoeGrad(in,
                    {.y_grad = Data(y_grad),
                     .preactivation = Data(preactivation),
                     .x = Data(grads[0]),
                     .topk_weights = Data<float>(grads[1]),
                     .w1_columns = Data<float>(grads[2]),
                     .w2_columns = Data<float>(grads[3])},
                    device);
  return grads;
}

std::vector<Shape> InferShape(const std::vector<Shape>& inputs, const std::vector<std::vector<Shape>>&,
                              const std::vector<paddle::any>&) {
  return {inputs[InputAt::x], inputs[InputAt::topk_weights], {-1, -1}, {-1, -1}};
}

using Type = paddle::DataType;
std::vector<Type> InferDtype(const std::vector<Type>& inputs, const std::vector<std::vector<Type>>&,
                             const std::vector<paddle::any>&) {
  return {inputs[InputAt::x], Type::FLOAT32, Type::FLOAT32, Type::FLOAT32};
}

}  // namespace
}  // namespace pmo::fused_moe_op

namespace op = pmo::fused_moe_op;

PD_BUILD_OP(pmo_scales_backward)
    .Inputs(op::PmoFusedMoe::KeptNames("Preactivation", "YGrad"))
    .Outputs({"XGrad", "TopkWeightsGrad", "W1ColumnsGrad", "W2ColumnsGrad"})
    .Attrs(op::PmoFusedMoe::AttributeNames())
    .SetKernelFn(PD_KERNEL(op::PmoFusedMoe::FlatBackward<op::ColumnGradients>))
    .SetInferShapeFn(op::InferShape)
    .SetInferDtypeFn(op::InferDtype);
