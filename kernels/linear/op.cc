// The op pmo_linear: X @ W^T, with X's gradient. It runs eagerly on the CPU and is never part of an exported graph.
#include "kernels/common/paddle/direct_call.h"
#include "kernels/common/paddle/gradients.h"
#include "kernels/linear/linear.h"

namespace pmo {
namespace {

Tensor Product(const Tensor& x, const Tensor& w, bool transposed) {
  const Shape x_shape = x.shape(), w_shape = w.shape();
  const DType dtype = Float32Or16(w, "w");
  Require(w_shape.size() == 2 && Present(w), "w has shape ", Printed{w_shape},
          " but must have shape [N, K], neither 0");
  const int64_t depth = w_shape[transposed], columns = w_shape[!transposed];
  Require(x.dtype() == paddle::DataType::FLOAT32, "x is ", x.dtype(), " but must be float32");
  Require(!x_shape.empty() && x_shape.back() == depth, "x has shape ", Printed{x_shape}, " but must have shape [..., ",
          depth, "]");
  Require(x.is_cpu() && w.is_cpu(), "x and w must be on the CPU");
  const Tensor y = NewOutput(WithLastAxis(x_shape, columns), x.dtype(), x.place());
  const cpu::Matrix matrix{{Data(w), dtype, w_shape[1]}, Format::kPlain, depth, columns, transposed};
  if (Present(x)) cpu::Linear(Data<float>(x), x.numel() / depth, matrix, Data<float>(y), DeviceOf(x, "x"));
  return y;
}

std::vector<Tensor> Forward(const Tensor& x, const Tensor& w) {
  return Guarded([&] { return std::vector{Product(x, w, true)}; });
}

std::vector<Tensor> Backward(const Tensor& w, const Tensor& y_grad) {
  return Guarded([&] { return std::vector{Product(y_grad, w, false)}; });
}

std::vector<Tensor> DoubleBackward(const Tensor&) { return NoSecondOrder("linear"); }

std::vector<Shape> InferShape(const Shape& x, const Shape& w) { return {WithLastAxis(x, w.empty() ? -1 : w[0])}; }

std::vector<paddle::DataType> InferDtype(const paddle::DataType& x, const paddle::DataType&) { return {x}; }

}  // namespace
}  // namespace pmo

PMO_EXPORT_DIRECT_CALL(pmo_linear, pmo::Forward)

PD_BUILD_OP(pmo_linear)
    .Inputs({"X", "W"})
    .Outputs({"Y"})
    .SetKernelFn(PD_KERNEL(pmo::Forward))
    .SetInferShapeFn(PD_INFER_SHAPE(pmo::InferShape))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmo::InferDtype));

PD_BUILD_GRAD_OP(pmo_linear)
    .Inputs({"W", paddle::Grad("Y")})
    .Outputs({paddle::Grad("X")})
    .SetKernelFn(PMO_GRADIENT_KERNEL(pmo::Backward));

PD_BUILD_DOUBLE_GRAD_OP(pmo_linear)
    .Inputs({"W"})
    .Outputs({paddle::Grad(paddle::Grad("Y"))})
    .SetKernelFn(PMO_GRADIENT_KERNEL(pmo::DoubleBackward));
