// Checks what a whole block has beside its routed experts, and describes it to the kernels.
#pragma once

#include "kernels/fused_moe/block.h"
#include "kernels/fused_moe/op/inputs.h"

namespace pmo::fused_moe_op {

// The bias may be absent. `name` is the weight's.
RouterInputs CheckedRouter(const Tensor& x, const Tensor& weight, const Tensor& bias, const char* name);

// Its tokens may be 0. expert_mask and num_tokens are not yet applied.
Block CheckedBlock(const Tensors& tensors, const Attributes& attributes);

// For a block with a router that has been checked.
bool WantsCounts(const Attributes& attributes);

}  // namespace pmo::fused_moe_op
