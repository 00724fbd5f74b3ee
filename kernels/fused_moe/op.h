// The functions of the op pmo_fused_moe. Its attributes are stored in graphs:
//
//   w1_format, w2_format  see WeightArgument
//   out_dtype             0 for the dtype of X, or 1 + a DType
//   wanted_gradients      bits 0 to 5 for X, W1, W2, TopkWeights, B1 and B2; if none is set, Preactivation is empty,
//                         and a backward pass through such a graph computes it again and gives every gradient
#pragma once

#include "kernels/fused_moe/fused_moe_grad.h"
#include "kernels/fused_moe/op/inputs.h"

namespace pmo::fused_moe_op {

using WeightFormat = std::vector<int64_t>;

// Gives Y and Preactivation. With kOnlyY it leaves that out, since even an empty tensor costs microseconds.
template <bool kOnlyY = false>
std::vector<Tensor> Forward(const Tensor& x, const Tensor& w1, const Tensor& w2, const Tensor& topk_weights,
                            const Tensor& topk_ids, const OptionalTensor& b1, const OptionalTensor& b2,
                            const OptionalTensor& expert_mask, const OptionalTensor& num_tokens,
                            const OptionalTensor& x_scale, const OptionalTensor& smooth_scale, int activation,
                            const WeightFormat& w1_format, const WeightFormat& w2_format, int out_dtype,
                            int wanted_gradients, const Options& options) {
  return Guarded([&]() -> std::vector<Tensor> {
    RequireExportedDtype(x, options, "fused_moe");
    const Tensor bias1 = OrAbsent(b1), bias2 = OrAbsent(b2);
    MoeInputs in = CheckedMoeInputs(x, {w1, w1_format}, {w2, w2_format}, topk_weights, topk_ids, bias1, bias2,
                                    activation, {OrAbsent(x_scale), OrAbsent(smooth_scale), out_dtype});
    const Device device = in.tokens > 0 ? DeviceOf(x, "x") : Device{};
    in = Filtered(in, OrAbsent(expert_mask), OrAbsent(num_tokens), x, device);

    const paddle::DataType dtype = ResultType(x.dtype(), out_dtype);
    const Tensor y = NewOutput(x.shape(), dtype, x.place());
    const int64_t kept_rows = wanted_gradients ? in.pairs() : 0;
    const Tensor preactivation = kOnlyY ? Tensor() : NewOutput({kept_rows, in.w1.columns}, dtype, x.place());
    if (in.tokens > 0) PMO_ON_DEVICE_OF(x, FusedMoe(in, {Data(y), Data(preactivation)}, device));
    if (kOnlyY) return {y};
    return {y, preactivation};
  });
}

// Gives the six gradients. One that is not wanted is empty.
inline std::vector<Tensor> Backward(const Tensor& x, const Tensor& w1, const Tensor& w2, const Tensor& topk_weights,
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

}  // namespace pmo::fused_moe_op
