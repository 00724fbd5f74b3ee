// The op pmo_fused_moe. Its attributes are stored in graphs:
//
//   w1_format, w2_format  see WeightArgument
//   out_dtype             0 for the dtype of X, or 1 + a DType
//   wanted_gradients      bits 0 to 5 for X, W1, W2, TopkWeights, B1 and B2; if none is set, Preactivation is empty,
//                     and a backward pass through such a graph computes it again and gives every gradient
#include "kernels/common/direct_call.h"
#include "kernels/fused_moe/fused_moe_grad.h"
#include "kernels/fused_moe/op_inputs.h"

namespace pmo {
namespace {

using WeightFormat = std::vector<int64_t>;

std::vector<std::string> Attributes() {
  return {"activation: int", "w1_format: std::vector<int64_t>", "w2_format: std::vector<int64_t>",
          "out_dtype: int",  "wanted_gradients: int",           "options: std::vector<int64_t>"};
}

std::vector<Tensor> Forward(const Tensor& x, const Tensor& w1, const Tensor& w2, const Tensor& topk_weights,
                            const Tensor& topk_ids, const OptionalTensor& b1, const OptionalTensor& b2,
                            const OptionalTensor& expert_mask, const OptionalTensor& num_tokens,
                            const OptionalTensor& x_scale, const OptionalTensor& smooth_scale, int activation,
                            const WeightFormat& w1_format, const WeightFormat& w2_format, int out_dtype,
                            int wanted_gradients, const Options& options) {
  return Guarded([&]() -> std::vector<Tensor> {
    RequireUnused(!options.empty(), "options of fused_moe");
    const Tensor bias1 = OrAbsent(b1), bias2 = OrAbsent(b2);
    MoeInputs in = CheckedMoeInputs(x, {w1, w1_format}, {w2, w2_format}, topk_weights, topk_ids, bias1, bias2,
                                    activation, {OrAbsent(x_scale), OrAbsent(smooth_scale), out_dtype});
    const Device device = in.tokens > 0 ? DeviceOf(x, "x") : Device{};
    in = Filtered(in, OrAbsent(expert_mask), OrAbsent(num_tokens), x, device);

    const paddle::DataType dtype = ResultType(x.dtype(), out_dtype);
    const Tensor y = NewOutput(x.shape(), dtype, x.place());
    const Tensor preactivation = NewOutput({wanted_gradients ? in.pairs() : 0, in.w1.columns}, dtype, x.place());
    if (in.tokens > 0) PMO_ON_DEVICE_OF(x, FusedMoe(in, {Data(y), Data(preactivation)}, device));
    return {y, preactivation};
  });
}

// Inference is in Paddle's raw form, because PD_INFER_SHAPE would take a std::vector<int64_t> attribute for an input's
// shape. Paddle 2 leaves such attributes out, so the others are found by their place among the ints.
enum IntAttribute { kOutDtype = 1, kWantedGradients = 2 };

int Find(IntAttribute wanted, const std::vector<paddle::any>& attributes) {
  int place = 0;
  for (const paddle::any& attribute : attributes) {
    const int* value = paddle::any_cast<int>(&attribute);
    if (value && place++ == wanted) return *value;
  }
  return 0;
}

std::vector<Shape> InferShape(const std::vector<Shape>& inputs, const std::vector<std::vector<Shape>>&,
                              const std::vector<paddle::any>& attributes) {
  const Shape &x = inputs[0], &w1 = inputs[1];
  return {x, {Find(kWantedGradients, attributes) ? -1 : 0, w1.size() == 3 ? w1[2] : -1}};
}

std::vector<paddle::DataType> InferDtype(const std::vector<paddle::DataType>& inputs,
                                         const std::vector<std::vector<paddle::DataType>>&,
                                         const std::vector<paddle::any>& attributes) {
  const paddle::DataType dtype = ResultType(inputs[0], Find(kOutDtype, attributes));
  return {dtype, dtype};
}

std::vector<Tensor> Backward(const Tensor& x, const Tensor& w1, const Tensor& w2, const Tensor& topk_weights,
                             const Tensor& topk_ids, const OptionalTensor& b1, const OptionalTensor& b2,
                             const OptionalTensor& expert_mask, const OptionalTensor& num_tokens,
                             const OptionalTensor& x_scale, const OptionalTensor& smooth_scale,
                             const Tensor& kept_preactivation, const Tensor& y_grad, int activation,
                             const WeightFormat& w1_format, const WeightFormat& w2_format, int out_dtype,
                             int wanted_gradients, const Options&) {
  return Guarded([&] {
    const Tensor bias1 = OrAbsent(b1), bias2 = OrAbsent(b2);
    MoeInputs in = CheckedMoeInputs(x, {w1, w1_format}, {w2, w2_format}, topk_weights, topk_ids, bias1, bias2,
                                    activation, {OrAbsent(x_scale), OrAbsent(smooth_scale), out_dtype});
    const paddle::DataType dtype = ResultType(x.dtype(), out_dtype);
    const bool flows = Present(y_grad);
    std::vector<Tensor> grads;
    for (const Tensor* input : {&x, &w1, &w2, &topk_weights, &bias1, &bias2}) {
      const bool exists = input->defined() && (input->dtype() == dtype || input == &topk_weights);
      const bool wanted = exists && (!wanted_gradients || wanted_gradients >> grads.size() & 1);
      grads.push_back(wanted ? NewGradient(*input, flows)
                             : NewOutput({0}, input->defined() ? input->dtype() : dtype, x.place()));
    }
    if (!flows) return grads;

    RequireGradientOf(y_grad, x.shape(), dtype, x, "fused_moe");
    const Device device = DeviceOf(x, "x");
    in = Filtered(in, OrAbsent(expert_mask), OrAbsent(num_tokens), x, device);
    void* preactivation = Data(kept_preactivation);
    if (!wanted_gradients) {
      preactivation = device.allocate(in.pairs() * in.w1.columns * SizeOf(in.dtype));
      const Device again = DeviceOf(x, "x");  // whose scratch goes first
      PMO_ON_DEVICE_OF(x, FusedMoe(in, {again.allocate(x.numel() * SizeOf(in.dtype)), preactivation}, again));
    }
    const MoeGradients gradients{Data(y_grad),   preactivation,  Data(grads[0]), Data(grads[1]),
                                 Data(grads[2]), Data(grads[4]), Data(grads[5]), Data<float>(grads[3])};
    PMO_ON_DEVICE_OF(x, FusedMoeGrad(in, gradients, device));
    return grads;
  });
}

}  // namespace
}  // namespace pmo

PMO_EXPORT_DIRECT_CALL(pmo_fused_moe, pmo::Forward)

PD_BUILD_OP(pmo_fused_moe)
    .Inputs({"X", "W1", "W2", "TopkWeights", "TopkIds", paddle::Optional("B1"), paddle::Optional("B2"),
             paddle::Optional("ExpertMask"), paddle::Optional("NumTokens"), paddle::Optional("XScale"),
             paddle::Optional("SmoothScale")})
    .Outputs({"Y", "Preactivation"})
    .Attrs(pmo::Attributes())
    .SetKernelFn(PD_KERNEL(pmo::Forward))
    .SetInferShapeFn(pmo::InferShape)
    .SetInferDtypeFn(pmo::InferDtype);

PD_BUILD_GRAD_OP(pmo_fused_moe)
    .Inputs({"X", "W1", "W2", "TopkWeights", "TopkIds", paddle::Optional("B1"), paddle::Optional("B2"),
             paddle::Optional("ExpertMask"), paddle::Optional("NumTokens"), paddle::Optional("XScale"),
             paddle::Optional("SmoothScale"), "Preactivation", paddle::Grad("Y")})
    .Outputs({paddle::Grad("X"), paddle::Grad("W1"), paddle::Grad("W2"), paddle::Grad("TopkWeights"),
              paddle::Grad(paddle::Optional("B1")), paddle::Grad(paddle::Optional("B2"))})
    .Attrs(pmo::Attributes())
    .SetKernelFn(PD_KERNEL(pmo::Backward));
