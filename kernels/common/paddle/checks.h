// Checks that ops share. Ops check everything that they rely on, because exported graphs bypass Python.
#pragma once

#include <ostream>

#include "kernels/common/paddle/op.h"

namespace pmo {

using OptionalTensor = paddle::optional<Tensor>;

// An absent input is omitted or has no elements; either way, this is not Present.
inline Tensor OrAbsent(const OptionalTensor& tensor) { return tensor ? *tensor : Tensor(); }

// Prints as [2, 3], and only when a check fails.
struct Printed {
  const Shape& shape;

  friend std::ostream& operator<<(std::ostream& stream, const Printed& printed) {
    stream << '[';
    for (size_t axis = 0; axis < printed.shape.size(); ++axis) stream << (axis ? ", " : "") << printed.shape[axis];
    return stream << ']';
  }
};

inline void RequireShape(const Tensor& tensor, const char* name, const Shape& wanted, const char* meaning) {
  const Shape shape = tensor.shape();
  Require(shape == wanted, name, " has shape ", Printed{shape}, " but must have shape ", Printed{wanted}, ", ",
          meaning);
}

inline DType Float32Or16(const Tensor& tensor, const char* name) {
  using Type = paddle::DataType;
  const Type type = tensor.dtype();
  Require(type == Type::FLOAT32 || type == Type::FLOAT16 || type == Type::BFLOAT16, name, " is ", type,
          " but must be float32, float16 or bfloat16");
  return FloatType(tensor, name);
}

// For the gradient that arrives at an op's result: paddle.grad hands on whatever its caller gave.
inline void RequireGradientOf(const Tensor& gradient, const Shape& shape, paddle::DataType dtype, const Tensor& input,
                              const char* op) {
  const std::string name = std::string("the gradient of the result of ") + op;
  Require(gradient.dtype() == dtype, name, " is ", gradient.dtype(), " but must be ", dtype);
  RequireShape(gradient, name.c_str(), shape, "like the result");
  RequireSamePlace(gradient, name.c_str(), input, "the result");
}

// The shape with another last axis. Safe in shape inference, where an exception would abort the process.
inline Shape WithLastAxis(Shape shape, int64_t size) {
  if (!shape.empty()) shape.back() = size;
  return shape;
}

// Refuses a graph that uses what this version reserves but does not implement.
inline void RequireUnused(bool used, const char* name) {
  Require(!used, "this graph uses ", name, ", which needs a newer version of paddle_moe_ops");
}

// Options of {16} say that x was exported in 16 bits. A predictor at half precision casts a custom op's inputs to
// float32, but goes on taking its result for the 16 bits that the graph states.
inline void RequireExportedDtype(const Tensor& x, const Options& options, const char* op) {
  if (options.empty()) return;
  RequireUnused(options != Options{16}, (std::string("options of ") + op).c_str());
  Require(x.dtype() != paddle::DataType::FLOAT32, "x is float32 but ", op,
          " was exported in 16 bits. The predictor's Half and Bfloat16 precisions cause this; leave its precision at "
          "Float32, under which the model runs in the dtypes that it was exported with");
}

}  // namespace pmo
