// The ops pmo_rms_norm, pmo_add_scaled and pmo_attention_step. They run eagerly on the CPU, have no gradient, and are
// never part of a graph.
#include <algorithm>

#include "kernels/common/cpu/threads.h"
#include "kernels/common/paddle/direct_call.h"
#include "kernels/decoding/decoding.h"

namespace pmo {
namespace {

using Type = paddle::DataType;

template <typename T = float>
T* Checked(const Tensor& tensor, const char* name, const Shape& shape, Type dtype = Type::FLOAT32) {
  Require(Present(tensor) && tensor.is_cpu(), name, " must be on the CPU, and not empty");
  Require(tensor.dtype() == dtype, name, " is ", tensor.dtype(), " but must be ", dtype);
  RequireShape(tensor, name, shape, "to fit the other inputs");
  return Data<T>(tensor);
}

// `dtype` is the result's: 0 for float32, 1 for float16 and 2 for bfloat16.
std::vector<Tensor> RmsNorm(const Tensor& x, const Tensor& weight, float epsilon, int dtype) {
  return Guarded([&] {
    const Shape shape = x.shape();
    Require(!shape.empty() && dtype >= 0 && dtype <= 2, "x must have an axis, and dtype must be from 0 to 2");
    const int64_t width = shape.back();
    const float *rows = Checked(x, "x", shape), *factors = Checked(weight, "weight", {width});
    constexpr Type kTypes[] = {Type::FLOAT32, Type::FLOAT16, Type::BFLOAT16};
    const Tensor y = NewOutput(shape, kTypes[dtype], x.place());
    PMO_FOR_BEST_ISA(NormalizeRows)(rows, factors, epsilon, x.numel() / width, width,
                                    {Data(y), FloatType(y, "y"), width});
    return std::vector{y};
  });
}

std::vector<Tensor> Add(const Tensor& x, const Tensor& update, float scale) {
  return Guarded([&] {
    const Shape shape = x.shape();
    const float* sums = Checked(x, "x", shape);
    const cpu::Rows terms{Checked<void>(update, "update", shape, update.dtype()), Float32Or16(update, "update"), 0};
    const Tensor y = NewOutput(shape, x.dtype(), x.place());
    PMO_FOR_BEST_ISA(AddScaled)(sums, terms, scale, x.numel(), Data<float>(y));
    return std::vector{y};
  });
}

// Writes into `keys` and `values`.
std::vector<Tensor> Attend(const Tensor& qkv, const Tensor& cosines, const Tensor& sines, const Tensor& partners,
                           const Tensor& keys, const Tensor& values, const OptionalTensor& sinks, int first, int slot) {
  return Guarded([&] {
    const Shape held = keys.shape();
    Require(held.size() == 4 && Present(keys), "keys must have shape [batch, kv_heads, slots, width], with none 0");
    const int64_t batch = held[0], kv_heads = held[1], slots = held[2], width = held[3];
    const int64_t heads = qkv.numel() / (batch * width) - 2 * kv_heads;
    Require(heads > 0 && heads % kv_heads == 0, "qkv must hold a whole number of query heads for each key head");
    Require(0 <= first && first <= slot && slot < slots, "slots ", first, " to ", slot, " are not among the ", slots);
    const Tensor y = NewOutput({batch, 1, heads * width}, Type::FLOAT32, qkv.place());
    const AttentionStep step{.qkv = Checked(qkv, "qkv", {batch, 1, (heads + 2 * kv_heads) * width}),
                             .cosines = Checked(cosines, "cosines", {1, width}),
                             .sines = Checked(sines, "sines", {1, width}),
                             .partners = Checked<int32_t>(partners, "partners", {width}, Type::INT32),
                             .sinks = sinks ? Checked(*sinks, "sinks", {heads}) : nullptr,
                             .keys = Checked(keys, "keys", held),
                             .values = Checked(values, "values", held),
                             .out = Data<float>(y),
                             .heads = heads,
                             .kv_heads = kv_heads,
                             .slots = slots,
                             .width = width,
                             .first = first,
                             .slot = slot};
    Require(std::all_of(step.partners, step.partners + width, [&](int32_t i) { return 0 <= i && i < width; }),
            "partners must be channels of a head");
    std::vector<float> scratch(ThreadCount() * (width + slots));
    ParallelFor(batch * kv_heads, [&](int64_t task, int thread) {
      PMO_FOR_BEST_ISA(AttendGroup)(step, task / kv_heads, task % kv_heads, &scratch[thread * (width + slots)]);
    });
    return std::vector{y};
  });
}

// Paddle registers an op with several inputs only if it has these, though no graph will call them.
template <typename P>
std::vector<P> LikeX(const P& x, const P&) {
  return {x};
}

template <typename P>
std::vector<P> LikeQkv(const P& qkv, const P&, const P&, const P&, const P&, const P&, const paddle::optional<P>&) {
  return {qkv};
}

}  // namespace
}  // namespace pmo

PMO_EXPORT_DIRECT_CALL(pmo_rms_norm, pmo::RmsNorm)
PMO_EXPORT_DIRECT_CALL(pmo_add_scaled, pmo::Add)
PMO_EXPORT_DIRECT_CALL(pmo_attention_step, pmo::Attend)

PD_BUILD_OP(pmo_rms_norm)
    .Inputs({"X", "Weight"})
    .Outputs({"Y"})
    .Attrs({"epsilon: float", "dtype: int"})
    .SetKernelFn(PD_KERNEL(pmo::RmsNorm))
    .SetInferShapeFn(PD_INFER_SHAPE(pmo::LikeX<pmo::Shape>))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmo::LikeX<paddle::DataType>));

PD_BUILD_OP(pmo_add_scaled)
    .Inputs({"X", "Update"})
    .Outputs({"Y"})
    .Attrs({"scale: float"})
    .SetKernelFn(PD_KERNEL(pmo::Add))
    .SetInferShapeFn(PD_INFER_SHAPE(pmo::LikeX<pmo::Shape>))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmo::LikeX<paddle::DataType>));

PD_BUILD_OP(pmo_attention_step)
    .Inputs({"Qkv", "Cosines", "Sines", "Partners", "Keys", "Values", paddle::Optional("Sinks")})
    .Outputs({"Y"})
    .Attrs({"first: int", "slot: int"})
    .SetKernelFn(PD_KERNEL(pmo::Attend))
    .SetInferShapeFn(PD_INFER_SHAPE(pmo::LikeQkv<pmo::Shape>))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmo::LikeQkv<paddle::DataType>));
