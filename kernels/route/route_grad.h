// The gradient of routing weights with respect to the logits. The choice of experts is held fixed, so the bias, which
// only steers that choice, gets none.
#pragma once

#include "kernels/route/route.h"

namespace pmo {

struct RouteGradients {
  const float* weights_grad;  // [tokens, top_k]
  void* logits;               // [tokens, experts], in the logits' dtype; every element is written
};

// args.ids holds what Route chose. args.bias, args.weights and the group counts are not read.
namespace cpu {
void RouteGrad(const RouteArgs& args, const RouteGradients& gradients, const Device& device);
}
namespace gpu {
void RouteGrad(const RouteArgs& args, const RouteGradients& gradients, const Device& device);
}

}  // namespace pmo
