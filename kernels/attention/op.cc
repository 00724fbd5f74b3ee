// The op pmo_attention, with the gradients of Q, K and V. It runs eagerly on the CPU and is never part of a graph.
#include "kernels/attention/attention.h"
#include "kernels/common/paddle/gradients.h"

namespace pmo {
namespace {

// Absent sinks have no elements. A window of 0 has no limit.
AttentionInputs Checked(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& sinks, int first_slot,
                        int window) {
  for (const Tensor* tensor : {&q, &k, &v}) {
    Require(Present(*tensor) && tensor->is_cpu() && tensor->dtype() == paddle::DataType::FLOAT32 &&
                tensor->shape().size() == 4,
            "q, k and v must be float32 [batch, heads, tokens, width] on the CPU, and not empty");
  }
  const Shape queries = q.shape(), keys = k.shape();
  const int64_t batch = queries[0], heads = queries[1], tokens = queries[2], kv_heads = keys[1], slots = keys[2];
  RequireShape(k, "k", {batch, kv_heads, slots, queries[3]}, "to fit q");
  RequireShape(v, "v", {batch, kv_heads, slots, v.shape()[3]}, "to fit k");
  Require(heads % kv_heads == 0, "q must hold a whole number of heads for each key head");
  Require(first_slot >= 0 && first_slot + tokens <= slots && window >= 0, tokens, " tokens from slot ", first_slot,
          ", with a window of ", window, ", do not fit ", slots, " slots");
  if (Present(sinks)) {
    RequireShape(sinks, "sinks", {heads}, "one for each head");
    Require(sinks.is_cpu() && sinks.dtype() == paddle::DataType::FLOAT32, "sinks must be float32, on the CPU");
  }
  return {Data<float>(q), Data<float>(k), Data<float>(v), Data<float>(sinks),     batch, heads, kv_heads, tokens, slots,
          queries[3],     v.shape()[3],   first_slot,     window ? window : slots};
}

Shape ResultShape(const AttentionInputs& in) { return {in.batch, in.tokens, in.heads * in.value_width}; }

std::vector<Tensor> Forward(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& sinks, int first_slot,
                            int window) {
  return Guarded([&] {
    const AttentionInputs in = Checked(q, k, v, sinks, first_slot, window);
    const Tensor y = NewOutput(ResultShape(in), q.dtype(), q.place());
    cpu::Attention(in, Data<float>(y), DeviceOf(q, "q"));
    return std::vector{y};
  });
}

std::vector<Tensor> Backward(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& sinks,
                             const Tensor& y_grad, int first_slot, int window) {
  return Guarded([&] {
    const AttentionInputs in = Checked(q, k, v, sinks, first_slot, window);
    RequireGradientOf(y_grad, ResultShape(in), q.dtype(), q, "attention");
    const std::vector grads{NewOutputLike(q), NewOutputLike(k), NewOutputLike(v)};
    cpu::AttentionGrad(in, {Data<float>(y_grad), Data<float>(grads[0]), Data<float>(grads[1]), Data<float>(grads[2])},
                       DeviceOf(q, "q"));
    return grads;
  });
}

std::vector<Tensor> DoubleBackward(const Tensor&) { return NoSecondOrder("attention"); }

std::vector<Shape> InferShape(const Shape&, const Shape&, const Shape&, const Shape&) { return {{-1, -1, -1}}; }

using Type = paddle::DataType;
std::vector<Type> InferDtype(const Type& q, const Type&, const Type&, const Type&) { return {q}; }

}  // namespace
}  // namespace pmo

PD_BUILD_OP(pmo_attention)
    .Inputs({"Q", "K", "V", "Sinks"})
    .Outputs({"Y"})
    .Attrs({"first_slot: int", "window: int"})
    .SetKernelFn(PD_KERNEL(pmo::Forward))
    .SetInferShapeFn(PD_INFER_SHAPE(pmo::InferShape))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmo::InferDtype));

PD_BUILD_GRAD_OP(pmo_attention)
    .Inputs({"Q", "K", "V", "Sinks", paddle::Grad("Y")})
    .Outputs({paddle::Grad("Q"), paddle::Grad("K"), paddle::Grad("V")})
    .Attrs({"first_slot: int", "window: int"})
    .SetKernelFn(PMO_GRADIENT_KERNEL(pmo::Backward));

PD_BUILD_DOUBLE_GRAD_OP(pmo_attention)
    .Inputs({"Q"})
    .Outputs({paddle::Grad("Q"), paddle::Grad("K"), paddle::Grad("V"), paddle::Grad(paddle::Grad("Y"))})
    .SetKernelFn(PMO_GRADIENT_KERNEL(pmo::DoubleBackward));
