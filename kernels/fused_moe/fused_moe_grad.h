// The gradients of the fused layer. Only x, the pre-activation and the routing are kept from the forward pass: with
// u = y_grad[token] @ w2[e]^T, a routing weight's gradient is <u, activation> + <y_grad[token], b2[e]>.
#pragma once

#include "kernels/fused_moe/fused_moe.h"

namespace pmo {

// Each gradient has the shape and dtype of its input. A null one is not wanted and costs nothing; those of quantised
// weights are always null. Every element of a wanted one is written: zero for an expert with no tokens and for a pair
// with no expert. Where a derivative jumps it is as in PyTorch: 0 for relu at 0, and 1 for a clamp at its limit.
struct MoeGradients {
  const void* y_grad;         // [tokens, hidden]
  const void* preactivation;  // as MoeOutputs has it
  void *x, *w1, *w2, *b1, *b2;
  float* topk_weights;
};

namespace cpu {
void FusedMoeGrad(const MoeInputs& in, const MoeGradients& gradients, const Device& device);
}
namespace gpu {
void FusedMoeGrad(const MoeInputs& in, const MoeGradients& gradients, const Device& device);
}

}  // namespace pmo
