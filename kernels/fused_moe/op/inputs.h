// Checks the arguments of a fused_moe op and describes them to its kernels.
#pragma once

#include "kernels/fused_moe/fused_moe.h"
#include "kernels/fused_moe/op/signature.h"

namespace pmo::fused_moe_op {

// The layer's float dtype. Safe in dtype inference, where an exception would abort the process.
paddle::DataType ResultType(paddle::DataType x, int out_dtype);

// With no bits, its parameters are the row's.
Activation CheckedActivation(int kind, const Options& parameter_bits);

// The routed experts. Every size of the result is positive except the tokens, which may be 0. With a router, it has no
// topk_weights or topk_ids, and its top_k is not yet checked.
MoeInputs CheckedInputs(const Tensors& tensors, const Attributes& attributes);

// The shared expert, likewise.
MoeInputs CheckedSharedInputs(const Tensors& tensors, const Attributes& attributes, const MoeInputs& routed);

enum class Number { kRoutingScale, kAdapterScale, kCount };
float NumberAt(const Attributes& attributes, Number place);

// Applies expert_mask and num_tokens, if present: the ids then point to local ones in the device's scratch.
MoeInputs Filtered(MoeInputs in, const Tensors& tensors, const Device& device);

}  // namespace pmo::fused_moe_op
