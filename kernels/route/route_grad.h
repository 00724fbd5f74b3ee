// The gradient of routing weights with respect to the logits. The choice of experts is held fixed, so the bias, which
// only steers that choice, gets none.
#pragma once

#include "kernels/route/route.h"

namespace pmo {

struct RouteGradients {
  const float* weights_grad;  // [tokens, top_k], or null for zeros
  void* logits;               // [tokens, experts], in the logits' dtype; every element is written
  // If given, these are added to the two above.
  const float *more_weights_grad = nullptr, *more_logits_grad = nullptr;

  PMO_HOST_DEVICE float OfWeight(int64_t pair) const {
    return (weights_grad ? weights_grad[pair] : 0) + (more_weights_grad ? more_weights_grad[pair] : 0);
  }
  PMO_HOST_DEVICE float MoreOfLogit(int64_t index) const { return more_logits_grad ? more_logits_grad[index] : 0; }
};

// args.ids holds what Route chose. args.bias, args.weights and the group counts are not read.
namespace cpu {
void RouteGrad(const RouteArgs& args, const RouteGradients& gradients, const Device& device);
}
namespace gpu {
void RouteGrad(const RouteArgs& args, const RouteGradients& gradients, const Device& device);
}

}  // namespace pmo
