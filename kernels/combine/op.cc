// The op pmo_moe_combine.
#include "kernels/combine/combine.h"
#include "kernels/common/paddle/gradients.h"

namespace pmo {
namespace {

using Type = paddle::DataType;

CombineInputs Checked(const Tensor& x, const Tensor& weights, const Tensor& index) {
  const DType dtype = FloatType(x, "x");
  const Shape shape = x.shape(), pairs = weights.shape();
  Require(shape.size() == 2, "x has shape ", Printed{shape}, " but must have shape [rows, hidden]");
  Require(pairs.size() == 2, "combine_weights has shape ", Printed{pairs}, " but must have shape [tokens, k]");
  Require(weights.dtype() == x.dtype() || weights.dtype() == Type::FLOAT32, "combine_weights is ", weights.dtype(),
          " but must be float32 or have x's dtype, ", x.dtype());
  Require(weights.numel() <= INT32_MAX && pairs[1] <= INT16_MAX, "combine_weights has shape ", Printed{pairs},
          " but must have fewer than 2^31 entries and 2^15 columns");
  Require(index.dtype() == Type::INT32, "scatter_index is ", index.dtype(), " but must be int32");
  RequireShape(index, "scatter_index", pairs, "like combine_weights (moe_gate_dispatch returns its transpose)");
  const Tensor& lead = Present(x) ? x : weights;
  RequireSamePlace(weights, "combine_weights", lead, "x");
  RequireSamePlace(index, "scatter_index", lead, "x");
  return {dtype,    Data(x),  Data(weights), weights.dtype() == Type::FLOAT32, Data<int32_t>(index),
          shape[0], shape[1], pairs[0],      static_cast<int>(pairs[1])};
}

std::vector<Tensor> Forward(const Tensor& x, const Tensor& weights, const Tensor& index, const Options& options) {
  return Guarded([&]() -> std::vector<Tensor> {
    RequireExportedDtype(x, options, "moe_combine");
    const CombineInputs in = Checked(x, weights, index);
    const Tensor out = NewOutput({in.tokens, in.width}, x.dtype(), (Present(weights) ? weights : x).place());
    if (Present(out)) PMO_ON_DEVICE_OF(out, Combine(in, Data(out), DeviceOf(out, "x")));
    return {out};
  });
}

std::vector<Tensor> Backward(const Tensor& x, const Tensor& weights, const Tensor& index, const Tensor& out_grad) {
  return Guarded([&]() -> std::vector<Tensor> {
    const CombineInputs in = Checked(x, weights, index);
    const Tensor x_grad = NewOutputLike(x), weights_grad = NewOutputLike(weights);
    const Tensor& lead = Present(x) ? x : weights;
    if (!Present(lead)) return {x_grad, weights_grad};
    RequireGradientOf(out_grad, {in.tokens, in.width}, x.dtype(), lead, "moe_combine");
    const CombineGrads grads{Data(out_grad), Data(x_grad), Data(weights_grad)};
    PMO_ON_DEVICE_OF(lead, CombineGrad(in, grads, DeviceOf(lead, "x")));
    return {x_grad, weights_grad};
  });
}

std::vector<Tensor> DoubleBackward(const Tensor&, const Tensor&, const Tensor&) { return NoSecondOrder("moe_combine"); }

std::vector<Shape> InferShape(const Shape& x, const Shape& weights, const Shape&) {
  return {{weights.empty() ? -1 : weights[0], x.empty() ? -1 : x.back()}};
}

std::vector<Type> InferDtype(const Type& x, const Type&, const Type&) { return {x}; }

}  // namespace
}  // namespace pmo

PD_BUILD_OP(pmo_moe_combine)
    .Inputs({"X", "CombineWeights", "ScatterIndex"})
    .Outputs({"Out"})
    .Attrs({"options: std::vector<int64_t>"})
    .SetKernelFn(PD_KERNEL(pmo::Forward))
    .SetInferShapeFn(PD_INFER_SHAPE(pmo::InferShape))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmo::InferDtype));

PD_BUILD_GRAD_OP(pmo_moe_combine)
    .Inputs({"X", "CombineWeights", "ScatterIndex", paddle::Grad("Out")})
    .Outputs({paddle::Grad("X"), paddle::Grad("CombineWeights")})
    .SetKernelFn(PMO_GRADIENT_KERNEL(pmo::Backward));

PD_BUILD_DOUBLE_GRAD_OP(pmo_moe_combine)
    .Inputs({"X", "CombineWeights", paddle::Grad("Out")})
    .Outputs({paddle::Grad("X"), paddle::Grad("CombineWeights"), paddle::Grad(paddle::Grad("Out"))})
    .SetKernelFn(PMO_GRADIENT_KERNEL(pmo::DoubleBackward));
