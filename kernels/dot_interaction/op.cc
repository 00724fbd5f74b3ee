// The op pmo_dot_interaction.
#include "kernels/common/paddle/gradients.h"
#include "kernels/dot_interaction/dot_interaction.h"

namespace pmo {
namespace {

using Type = paddle::DataType;

constexpr int64_t kLongestSide = 1 << 30;

// has_bottom is an attribute because an eager op cannot tell an empty input from an absent one.
Features Checked(const Tensor& x, const Tensor& bottom, bool has_bottom) {
  const DType dtype = FloatType(x, "x");
  const Shape shape = x.shape();
  Require(shape.size() == 3 && shape[1] >= 1, "x has shape ", Printed{shape},
          " but must have shape [batch, features, width], with at least one feature");
  Require(shape[1] <= kLongestSide && shape[2] <= kLongestSide, "x has shape ", Printed{shape},
          " but must have at most 2^30 features and columns");
  Require(!Present(x) || has_bottom == Present(bottom), "bottom_mlp must have shape [", shape[0], ", ", shape[2],
          "], like one feature of x");
  if (Present(bottom)) {
    Require(bottom.dtype() == x.dtype(), "bottom_mlp is ", bottom.dtype(), " but must be ", x.dtype(), ", like x");
    RequireShape(bottom, "bottom_mlp", {shape[0], shape[2]}, "like one feature of x");
    RequireSamePlace(bottom, "bottom_mlp", x, "x");
  }
  return {dtype, Data(x), shape[0], static_cast<int>(shape[1]), static_cast<int>(shape[2])};
}

std::vector<Tensor> Forward(const Tensor& x, const OptionalTensor& optional_bottom, bool has_bottom,
                            const Options& options) {
  return Guarded([&]() -> std::vector<Tensor> {
    RequireExportedDtype(x, options, "dot_interaction");
    const Tensor bottom = OrAbsent(optional_bottom);
    const Features in = Checked(x, bottom, has_bottom);
    const Tensor out = NewOutput({in.batch, in.Outputs()}, x.dtype(), x.place());
    const InteractionOut to{Data(bottom), Data(out)};
    if (Present(out)) PMO_ON_DEVICE_OF(out, DotInteraction(in, to, DeviceOf(out, "x")));
    return {out};
  });
}

std::vector<Tensor> Backward(const Tensor& x, const OptionalTensor& optional_bottom, const Tensor& out_grad,
                             bool has_bottom) {
  return Guarded([&]() -> std::vector<Tensor> {
    const Tensor bottom = OrAbsent(optional_bottom);
    const Features in = Checked(x, bottom, has_bottom);
    if (Present(x)) RequireGradientOf(out_grad, {in.batch, in.Outputs()}, x.dtype(), x, "dot_interaction");
    const Tensor x_grad = NewOutputLike(x);
    const Tensor bottom_grad = NewOutput(has_bottom ? Shape{in.batch, in.width} : Shape{0}, x.dtype(), x.place());
    const InteractionGrads grads{Data(out_grad), Data(x_grad), Data(bottom_grad)};
    if (Present(x)) PMO_ON_DEVICE_OF(x, DotInteractionGrad(in, grads, DeviceOf(x, "x")));
    return {x_grad, bottom_grad};
  });
}

std::vector<Tensor> DoubleBackward(const Tensor&, const Tensor&) { return NoSecondOrder("dot_interaction"); }

std::vector<Shape> InferShape(const Shape& x, const paddle::optional<Shape>&) {
  if (x.size() != 3) return {{-1, -1}};
  return {{x[0], x[1] < 0 || x[2] < 0 ? -1 : x[2] + x[1] * (x[1] - 1) / 2}};
}

std::vector<Type> InferDtype(const Type& x, const paddle::optional<Type>&) { return {x}; }

}  // namespace
}  // namespace pmo

PD_BUILD_OP(pmo_dot_interaction)
    .Inputs({"X", paddle::Optional("BottomMlp")})
    .Outputs({"Out"})
    .Attrs({"has_bottom: bool", "options: std::vector<int64_t>"})
    .SetKernelFn(PD_KERNEL(pmo::Forward))
    .SetInferShapeFn(PD_INFER_SHAPE(pmo::InferShape))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmo::InferDtype));

PD_BUILD_GRAD_OP(pmo_dot_interaction)
    .Inputs({"X", paddle::Optional("BottomMlp"), paddle::Grad("Out")})
    .Outputs({paddle::Grad("X"), paddle::Grad(paddle::Optional("BottomMlp"))})
    .Attrs({"has_bottom: bool"})
    .SetKernelFn(PMO_GRADIENT_KERNEL(pmo::Backward));

PD_BUILD_DOUBLE_GRAD_OP(pmo_dot_interaction)
    .Inputs({"X", paddle::Grad("Out")})
    .Outputs({paddle::Grad("X"), paddle::Grad(paddle::Grad("Out"))})
    .SetKernelFn(PMO_GRADIENT_KERNEL(pmo::DoubleBackward));
