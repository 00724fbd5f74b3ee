// Checks the tensors of a fused_moe op and describes them to its kernels.
#pragma once

#include "kernels/common/paddle/checks.h"
#include "kernels/fused_moe/fused_moe.h"

namespace pmo {

// A weight and its attribute: [format, layout number, K, N], or empty for a plain [E, K, N] tensor.
struct WeightArgument {
  const Tensor& tensor;
  const std::vector<int64_t>& format;
};

// What only 8-bit products take. Either tensor may be absent.
struct EightBitArguments {
  Tensor x_scale, smooth_scale;
  int out_dtype;
};

// The layer's float dtype. Safe in dtype inference, where an exception would abort the process.
paddle::DataType ResultType(paddle::DataType x, int out_dtype);

// Every size of the result is positive except the tokens, which may be 0.
MoeInputs CheckedMoeInputs(const Tensor& x, WeightArgument w1, WeightArgument w2, const Tensor& topk_weights,
                           const Tensor& topk_ids, const Tensor& b1, const Tensor& b2, int activation,
                           const EightBitArguments& eight_bit);

// Applies expert_mask and num_tokens, if present: the ids then point to local ones in the device's scratch.
MoeInputs Filtered(MoeInputs in, const Tensor& expert_mask, const Tensor& num_tokens, const Tensor& x,
                   const Device& device);

}  // namespace pmo
