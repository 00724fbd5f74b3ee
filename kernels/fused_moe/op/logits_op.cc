// The op pmo_logits: the router of pmo_moe_block by itself, for one token or more. It runs eagerly, and is never part
// of an exported graph.
#include "kernels/common/paddle/gradients.h"
#include "kernels/fused_moe/op/block_inputs.h"
#include "kernels/fused_moe/op/passes.h"

namespace pmo::fused_moe_op {
namespace {

RouterInputs Checked(const Tensor& x, const Tensor& weight, const paddle::optional<Tensor>& bias) {
  Require(Present(x), "x has shape ", Printed{x.shape()}, " but must not be empty");
  return CheckedRouter(x, weight, bias ? *bias : Tensor(), "router.weight");
}

std::vector<Tensor> Logits(const Tensor& x, const Tensor& weight, const paddle::optional<Tensor>& bias, int) {
  return Guarded([&] {
    const RouterInputs in = Checked(x, weight, bias);
    const Tensor logits = NewOutput(WithLastAxis(x.shape(), in.experts), paddle::DataType::FLOAT32, x.place());
    KernelsFor(x).logits(in, Data<float>(logits), DeviceOf(x, "x"));
    return std::vector{logits};
  });
}

// `wanted` has a bit for each input.
std::vector<Tensor> LogitsGrad(const Tensor& x, const Tensor& weight, const paddle::optional<Tensor>& bias,
                               const Tensor& logits_grad, int wanted) {
  return Guarded([&] {
    const RouterInputs in = Checked(x, weight, bias);
    RequireGradientOf(logits_grad, WithLastAxis(x.shape(), in.experts), paddle::DataType::FLOAT32, x, "the router");
    const auto gradient = [&](int place, const Shape& shape, const Tensor& like) {
      return NewOutput(wanted >> place & 1 ? shape : Shape{0}, like.dtype(), x.place());
    };
    const std::vector grads{gradient(0, x.shape(), x), gradient(1, weight.shape(), weight),
                            gradient(2, {in.experts}, weight)};
    KernelsFor(x).logits_grad(in, {Data<float>(logits_grad), Data(grads[0]), Data(grads[1]), Data(grads[2])},
                              DeviceOf(x, "x"));
    return grads;
  });
}

std::vector<Tensor> DoubleBackward(const Tensor&) { return NoSecondOrder("the router"); }

std::vector<Shape> InferShape(const Shape& x, const Shape& weight, const paddle::optional<Shape>&) {
  return {WithLastAxis(x, weight.empty() ? -1 : weight.back())};
}

using Type = paddle::DataType;
std::vector<Type> InferDtype(const Type&, const Type&, const paddle::optional<Type>&) { return {Type::FLOAT32}; }

}  // namespace
}  // namespace pmo::fused_moe_op

namespace op = pmo::fused_moe_op;
using paddle::Grad, paddle::Optional;

PD_BUILD_OP(pmo_logits)
    .Inputs({"X", "Weight", Optional("Bias")})
    .Outputs({"Logits"})
    .Attrs({"wanted_gradients: int"})
    .SetKernelFn(PD_KERNEL(op::Logits))
    .SetInferShapeFn(PD_INFER_SHAPE(op::InferShape))
    .SetInferDtypeFn(PD_INFER_DTYPE(op::InferDtype));

PD_BUILD_GRAD_OP(pmo_logits)
    .Inputs({"X", "Weight", Optional("Bias"), Grad("Logits")})
    .Outputs({Grad("X"), Grad("Weight"), Grad(Optional("Bias"))})
    .Attrs({"wanted_gradients: int"})
    .SetKernelFn(PMO_GRADIENT_KERNEL(op::LogitsGrad));

PD_BUILD_DOUBLE_GRAD_OP(pmo_logits)
    .Inputs({"X"})
    .Outputs({Grad(Grad("Logits")), Grad("X"), Grad("Weight"), Grad(Optional("Bias"))})
    .SetKernelFn(PMO_GRADIENT_KERNEL(op::DoubleBackward));
