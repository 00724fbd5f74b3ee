// The op pmo_moe_gate_dispatch.
#include "kernels/combine/combine.h"
#include "kernels/common/paddle/gradients.h"
#include "kernels/gate_dispatch/gate_dispatch.h"

namespace pmo {
namespace {

using Type = paddle::DataType;

void Check(const Tensor& x, const Tensor& scores, const Tensor& bias, int k, int capacity, bool use_pad) {
  FloatType(x, "x");
  const Shape shape = x.shape(), gate = scores.shape();
  Require(shape.size() == 2, "x has shape ", Printed{shape}, " but must have shape [tokens, hidden]");
  Require(scores.dtype() == Type::FLOAT32, "gate_logits is ", scores.dtype(), " but must be float32");
  Require(gate.size() == 2 && gate[0] == shape[0], "gate_logits has shape ", Printed{gate}, " but must have shape [",
          shape[0], ", experts], one row for each token of x");
  const int64_t experts = gate[1];
  Require(experts >= 1 && experts <= kMaxExperts, "gate_logits has ", experts, " experts but must have 1 to ",
          kMaxExperts);
  Require(k >= 1 && k <= kMaxTopK, "k is ", k, " but must be from 1 to ", kMaxTopK);
  Require(k <= experts, "k is ", k, " but must be at most the ", experts, " experts of gate_logits");
  Require(capacity >= 1, "capacity is ", capacity, " but must be at least 1");
  Require(shape[0] * k <= kMostPairs, "tokens * k is ", shape[0] * k, " but must be at most ", kMostPairs);
  Require(!use_pad || experts * capacity <= INT32_MAX, "experts * capacity is ", experts * capacity,
          " but must be below 2^31, since scatter_index is int32");
  if (bias.defined()) {
    Require(bias.dtype() == Type::FLOAT32, "corr_bias is ", bias.dtype(), " but must be float32");
    RequireShape(bias, "corr_bias", {experts}, "one value for each expert");
  }
  if (Present(x)) RequireSamePlace(scores, "gate_logits", x, "x");
  if (Present(scores)) RequireSamePlace(bias, "corr_bias", scores, "gate_logits");
}

// Unknown sizes are -1.
std::vector<Shape> InferShape(const Shape& x, const Shape& scores, const paddle::optional<Shape>&, int k, int capacity,
                              bool use_pad) {
  const int64_t tokens = x.size() == 2 ? x[0] : -1, width = x.size() == 2 ? x[1] : -1;
  const int64_t experts = scores.size() == 2 ? scores[1] : -1;
  const int64_t rows = std::max<int64_t>(use_pad ? experts * capacity : tokens * k, -1);
  return {{rows, width}, {tokens, k}, {k, tokens}, {experts}, {tokens, k}, {tokens, k}};
}

std::vector<Type> InferDtype(const Type& x, const Type&, const paddle::optional<Type>&) {
  return {x, Type::FLOAT32, Type::INT32, Type::INT64, Type::INT32, Type::INT32};
}

std::vector<Tensor> Forward(const Tensor& x, const Tensor& scores, const OptionalTensor& optional_bias, int k,
                            int capacity, bool use_pad, const Options& options) {
  return Guarded([&] {
    RequireExportedDtype(x, options, "moe_gate_dispatch");
    const Tensor bias = OrAbsent(optional_bias);
    Check(x, scores, bias, k, capacity, use_pad);
    const std::vector<Shape> shapes = InferShape(x.shape(), scores.shape(), {}, k, capacity, use_pad);
    const std::vector<Type> dtypes = InferDtype(x.dtype(), scores.dtype(), {});
    std::vector<Tensor> outputs;
    for (size_t i = 0; i < shapes.size(); ++i) outputs.push_back(NewOutput(shapes[i], dtypes[i], scores.place()));
    const DispatchArgs args{Data(x),
                            x.shape()[0],
                            x.shape()[1] * SizeOf(FloatType(x, "x")),
                            Data<float>(scores),
                            Data<float>(bias),
                            static_cast<int>(scores.shape()[1]),
                            k,
                            capacity,
                            use_pad,
                            Data(outputs[0]),
                            Data<float>(outputs[1]),
                            Data<int32_t>(outputs[2]),
                            Data<int64_t>(outputs[3]),
                            Data<int32_t>(outputs[4]),
                            Data<int32_t>(outputs[5])};
    const Tensor& never_empty = outputs[3];
    PMO_ON_DEVICE_OF(never_empty, GateDispatch(args, DeviceOf(never_empty, "gate_logits")));
    return outputs;
  });
}

// x and the scores only lend their shapes, which an undefined gradient cannot.
std::vector<Tensor> Backward(const Tensor& x, const Tensor& scores, const Tensor& ids, const Tensor& kept_rows,
                             const Tensor& y_grad, const Tensor& weights_grad, int k, int capacity, bool use_pad) {
  return Guarded([&]() -> std::vector<Tensor> {
    const Tensor x_grad = NewOutputLike(x), scores_grad = NewOutputLike(scores);
    if (!Present(scores)) return {x_grad, scores_grad};
    const std::vector<Shape> shapes = InferShape(x.shape(), scores.shape(), {}, k, capacity, use_pad);
    if (y_grad.defined()) RequireGradientOf(y_grad, shapes[0], x.dtype(), scores, "moe_gate_dispatch");
    if (weights_grad.defined()) RequireGradientOf(weights_grad, shapes[1], Type::FLOAT32, scores, "moe_gate_dispatch");
    const Device device = DeviceOf(scores, "gate_logits");
    const int64_t tokens = x.shape()[0], rows = y_grad.defined() ? shapes[0][0] : 0;
    const int32_t* kept = Data<int32_t>(kept_rows);
    const CombineInputs sum{FloatType(x, "x"), Data(y_grad), nullptr, false, kept, rows, x.shape()[1], tokens, k};
    const ScoreGradArgs scatter{
        Data<int32_t>(ids),      kept, Data<float>(weights_grad), tokens, static_cast<int>(scores.shape()[1]), k,
        Data<float>(scores_grad)};
    PMO_ON_DEVICE_OF(scores, ScoreGrad(scatter, device));
    if (Present(x)) PMO_ON_DEVICE_OF(scores, Combine(sum, Data(x_grad), device));
    return {x_grad, scores_grad};
  });
}

std::vector<Tensor> DoubleBackward(const Tensor&, const Tensor&) { return NoSecondOrder("moe_gate_dispatch"); }

}  // namespace
}  // namespace pmo

PD_BUILD_OP(pmo_moe_gate_dispatch)
    .Inputs({"X", "GateLogits", paddle::Optional("CorrBias")})
    .Outputs({"Y", "CombineWeights", "ScatterIndex", "ExpertOffset", "ExpertId", "KeptRows"})
    .Attrs({"k: int", "capacity: int", "use_pad: bool", "options: std::vector<int64_t>"})
    .SetKernelFn(PD_KERNEL(pmo::Forward))
    .SetInferShapeFn(PD_INFER_SHAPE(pmo::InferShape))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmo::InferDtype));

PD_BUILD_GRAD_OP(pmo_moe_gate_dispatch)
    .Inputs({"X", "GateLogits", "ExpertId", "KeptRows", paddle::Grad("Y"), paddle::Grad("CombineWeights")})
    .Outputs({paddle::Grad("X"), paddle::Grad("GateLogits")})
    .Attrs({"k: int", "capacity: int", "use_pad: bool"})
    .SetKernelFn(PMO_GRADIENT_KERNEL(pmo::Backward));

PD_BUILD_DOUBLE_GRAD_OP(pmo_moe_gate_dispatch)
    .Inputs({"X", "GateLogits"})
    .Outputs({paddle::Grad("X"), paddle::Grad("GateLogits"), paddle::Grad(paddle::Grad("Y")),
              paddle::Grad(paddle::Grad("CombineWeights"))})
    .SetKernelFn(PMO_GRADIENT_KERNEL(pmo::DoubleBackward));
