// The forward and the backward pass of both fused ops, on tensors.
#pragma once

#include "kernels/fused_moe/block.h"
#include "kernels/fused_moe/op/signature.h"

namespace pmo::fused_moe_op {

// One that the call has no use for is undefined, since even an empty tensor costs microseconds.
struct Results {
  Tensor y, logits, weights, ids, counts, preactivation, shared_preactivation, lows;
};

// Those of the device that x is on.
BlockKernels KernelsFor(const Tensor& x);

// A direct call keeps nothing for a gradient, and gives the routing only if its counts are wanted.
Results Forward(const Tensors& tensors, const Attributes& attributes, bool direct);

// A gradient that is not wanted is empty.
std::vector<Tensor> Backward(const Tensors& tensors, const Attributes& attributes, const GradientInputs& given);

}  // namespace pmo::fused_moe_op
