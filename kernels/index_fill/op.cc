// The ops pmo_index_fill and pmo_index_fill_in_place.
// The value is either the attribute value_bits, the bytes of one element, or else (with no bits) the input Value.
#include <algorithm>

#include "kernels/common/paddle/gradients.h"
#include "kernels/index_fill/index_fill.h"

namespace pmo {
namespace {

using Type = paddle::DataType;
using Bits = std::vector<int64_t>;

Arithmetic ArithmeticOf(const Tensor& x) {
  using Kind = Arithmetic::Kind;
  switch (x.dtype()) {
    case Type::BOOL:
      return {Kind::kBool, {}, 1};
    case Type::UINT8:
    case Type::INT8:
    case Type::INT16:
    case Type::INT32:
    case Type::INT64:
      return {Kind::kInteger, {}, 1};
    case Type::COMPLEX64:
      return {Kind::kFloat, DType::kFloat32, 2};
    case Type::COMPLEX128:
      return {Kind::kFloat, DType::kFloat64, 2};
    default:
      return {Kind::kFloat, FloatType(x, "x"), 1};
  }
}

Slices Checked(const Tensor& x, const Tensor& index, int axis) {
  const Shape shape = x.shape(), index_shape = index.shape();
  const int rank = shape.size();
  Require(axis >= -rank && axis < rank, "axis is ", axis, " but x has shape ", Printed{shape});
  Require(index.dtype() == Type::INT32 || index.dtype() == Type::INT64, "index is ", index.dtype(),
          " but must be int32 or int64");
  Require(index_shape.size() == 1, "index has shape ", Printed{index_shape}, " but must have one axis");
  if (Present(x)) RequireSamePlace(index, "index", x, "x");
  axis += axis < 0 ? rank : 0;
  const int bytes = phi::SizeOf(x.dtype());
  Slices slices{1, shape[axis], 1, bytes, Data(index), index.dtype() == Type::INT64, index.numel()};
  for (int other = 0; other < rank; ++other) {
    if (other != axis) (other < axis ? slices.outer : slices.inner) *= shape[other];
  }
  return slices;
}

void Fill(const Tensor& x, const Tensor& index, int axis, const Tensor& value, const Bits& bits, const Tensor& out) {
  const Slices slices = Checked(x, index, axis);
  FillValue filler{};
  Require(bits.size() <= 2, "value_bits has ", bits.size(), " words but must have at most 2");
  std::copy(bits.begin(), bits.end(), filler.bits);
  if (bits.empty()) {
    Require(value.defined(), "index_fill was given no value");
    RequireShape(value, "value", {}, "a single number");
    Require(value.dtype() == x.dtype(), "value is ", value.dtype(), " but must be ", x.dtype(), ", like x");
    if (Present(x)) RequireSamePlace(value, "value", x, "x");
    filler.tensor = Data(value);
  }
  if (Present(x)) PMO_ON_DEVICE_OF(x, IndexFill(slices, Data(x), filler, Data(out), DeviceOf(x, "x")));
}

std::vector<Tensor> Forward(const Tensor& x, const Tensor& index, const OptionalTensor& value, int axis,
                            const Bits& bits, const Options& options) {
  return Guarded([&]() -> std::vector<Tensor> {
    RequireExportedDtype(x, options, "index_fill");
    const Tensor out = NewOutputLike(x);
    Fill(x, index, axis, OrAbsent(value), bits, out);
    return {out};
  });
}

void ForwardInPlace(Tensor& x, const Tensor& index, const OptionalTensor& value, int axis, const Bits& bits,
                    const Options& options) {
  Guarded([&] {
    RequireUnused(!options.empty(), "options of index_fill_");
    Fill(x, index, axis, OrAbsent(value), bits, x);
  });
}

Shape ValueShape(const Bits& bits) { return bits.empty() ? Shape{} : Shape{0}; }

std::vector<Tensor> Backward(const Tensor& index, const Tensor& out_grad, int axis, const Bits& bits) {
  return Guarded([&]() -> std::vector<Tensor> {
    const Tensor x_grad = NewOutputLike(out_grad);
    const Tensor value_grad = NewOutput(ValueShape(bits), out_grad.dtype(), out_grad.place());
    Fill(out_grad, index, axis, {}, {0}, x_grad);
    if (Present(value_grad)) {
      PMO_ON_DEVICE_OF(value_grad, SumSlices(Checked(out_grad, index, axis), Data(out_grad), ArithmeticOf(out_grad),
                                             Data(value_grad), DeviceOf(value_grad, "x")));
    }
    return {x_grad, value_grad};
  });
}

// The gradient's own gradient is the forward op again.
std::vector<Tensor> DoubleBackward(const Tensor& index, const Tensor& out_grad, const Tensor& x_direction,
                                   const Tensor& value_direction, int axis) {
  return Guarded([&]() -> std::vector<Tensor> {
    const Tensor x =
        x_direction.defined() ? x_direction : paddle::full(out_grad.shape(), 0, out_grad.dtype(), out_grad.place());
    const Tensor out = NewOutputLike(x);
    Fill(x, index, axis, value_direction, Present(value_direction) ? Bits{} : Bits{0}, out);
    return {out};
  });
}

std::vector<Shape> InferShape(const Shape& x, const Shape&, const paddle::optional<Shape>&) { return {x}; }

std::vector<Type> InferDtype(const Type& x, const Type&, const paddle::optional<Type>&) { return {x}; }

// Written without PD_INFER_SHAPE, which takes a vector attribute for an input's shape.
std::vector<Shape> InferGradShape(const std::vector<Shape>& inputs, const std::vector<std::vector<Shape>>&,
                                  const std::vector<paddle::any>& attributes) {
  const Bits* bits = paddle::any_cast<Bits>(&attributes.back());  // null in Paddle 2, which leaves it out
  return {inputs[1], bits ? ValueShape(*bits) : Shape{}};
}

std::vector<Type> InferGradDtype(const Type&, const Type& out_grad) { return {out_grad, out_grad}; }

}  // namespace
}  // namespace pmo

#define PMO_BUILD_INDEX_FILL_GRAD_OPS(name)                                   \
  PD_BUILD_GRAD_OP(name)                                                      \
      .Inputs({"Index", paddle::Grad("Out")})                                 \
      .Outputs({paddle::Grad("X"), paddle::Grad(paddle::Optional("Value"))})  \
      .Attrs({"axis: int", "value_bits: std::vector<int64_t>"})               \
      .SetKernelFn(PMO_GRADIENT_KERNEL(pmo::Backward))                        \
      .SetInferShapeFn(pmo::InferGradShape)                                   \
      .SetInferDtypeFn(PD_INFER_DTYPE(pmo::InferGradDtype));                  \
  PD_BUILD_DOUBLE_GRAD_OP(name)                                               \
      .Inputs({"Index", paddle::Grad("Out"), paddle::Grad(paddle::Grad("X")), \
               paddle::Grad(paddle::Grad(paddle::Optional("Value")))})        \
      .Outputs({paddle::Grad(paddle::Grad("Out"))})                           \
      .Attrs({"axis: int"})                                                   \
      .SetKernelFn(PMO_GRADIENT_KERNEL(pmo::DoubleBackward))

PD_BUILD_OP(pmo_index_fill)
    .Inputs({"X", "Index", paddle::Optional("Value")})
    .Outputs({"Out"})
    .Attrs({"axis: int", "value_bits: std::vector<int64_t>", "options: std::vector<int64_t>"})
    .SetKernelFn(PD_KERNEL(pmo::Forward))
    .SetInferShapeFn(PD_INFER_SHAPE(pmo::InferShape))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmo::InferDtype));
PMO_BUILD_INDEX_FILL_GRAD_OPS(pmo_index_fill);

PD_BUILD_OP(pmo_index_fill_in_place)
    .Inputs({"X", "Index", paddle::Optional("Value")})
    .Outputs({"Out"})
    .SetInplaceMap({{"X", "Out"}})
    .Attrs({"axis: int", "value_bits: std::vector<int64_t>", "options: std::vector<int64_t>"})
    .SetKernelFn(PD_KERNEL(pmo::ForwardInPlace));
PMO_BUILD_INDEX_FILL_GRAD_OPS(pmo_index_fill_in_place);
