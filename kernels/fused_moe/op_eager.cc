// The direct call of pmo_fused_moe. It gives Y alone, and records the gradient itself.
#include "kernels/common/direct_call.h"
#include "kernels/common/gradient_node.h"
#include "kernels/fused_moe/op.h"

namespace pmo::fused_moe_op {
namespace {

std::vector<Tensor> Eager(const Tensor& x, const Tensor& w1, const Tensor& w2, const Tensor& topk_weights,
                          const Tensor& topk_ids, const OptionalTensor& b1, const OptionalTensor& b2,
                          const OptionalTensor& expert_mask, const OptionalTensor& num_tokens,
                          const OptionalTensor& x_scale, const OptionalTensor& smooth_scale, int activation,
                          const WeightFormat& w1_format, const WeightFormat& w2_format, int out_dtype,
                          int wanted_gradients, const Options& options) {
  if (wanted_gradients && !CanRecordGradients()) return {};
  const auto forward = wanted_gradients ? Forward<false> : Forward<true>;
  std::vector<Tensor> outputs =
      forward(x, w1, w2, topk_weights, topk_ids, b1, b2, expert_mask, num_tokens, x_scale, smooth_scale, activation,
              w1_format, w2_format, out_dtype, wanted_gradients, options);
  if (!wanted_gradients) return outputs;

  // In the order of wanted_gradients' bits, and then the rest.
  enum { kX, kW1, kW2, kWeights, kB1, kB2, kIds, kMask, kNumTokens, kXScale, kSmoothScale, kPreactivation };
  const auto backward = [=](const std::vector<Tensor>& kept, const Tensor& y_grad) {
    return Backward(kept[kX], kept[kW1], kept[kW2], kept[kWeights], kept[kIds], kept[kB1], kept[kB2], kept[kMask],
                    kept[kNumTokens], kept[kXScale], kept[kSmoothScale], kept[kPreactivation], y_grad, activation,
                    w1_format, w2_format, out_dtype, wanted_gradients, {});
  };
  RecordGradient("fused_moe", outputs[0],
                 {&x, &w1, &w2, &topk_weights, b1.get_ptr(), b2.get_ptr(), &topk_ids, expert_mask.get_ptr(),
                  num_tokens.get_ptr(), x_scale.get_ptr(), smooth_scale.get_ptr(), &outputs[1]},
                 wanted_gradients, backward);
  outputs.pop_back();
  return outputs;
}

}  // namespace
}  // namespace pmo::fused_moe_op

PMO_EXPORT_DIRECT_CALL(pmo_fused_moe, pmo::fused_moe_op::Eager)
