// A router's logits, x @ weight + bias, summed in float32 whatever the dtypes: 16 bits would tie experts that differ.
#pragma once

#include "kernels/common/base/device.h"
#include "kernels/route/route.h"

namespace pmo {

// All sizes are positive.
struct RouterInputs {
  DType dtype;
  const void* x;       // [tokens, hidden]
  DType weight_dtype;  // float32, or that of x
  const void* weight;  // [hidden, experts]
  const void* bias;    // [experts] in weight_dtype, or null
  int64_t tokens, hidden;
  int experts;
  LogitParts* unsummed = nullptr;  // if given, a GPU may fill it in, and leave the logits for Route to write
};

// Each has the shape and dtype of its input. A null one is not wanted.
struct RouterGradients {
  const float* logits_grad;  // [tokens, experts]
  void *x, *weight, *bias;
  bool adds_to_x;
};

using RouterForward = void(const RouterInputs& in, float* logits, const Device& device);
using RouterBackward = void(const RouterInputs& in, const RouterGradients& gradients, const Device& device);

namespace cpu {
RouterForward Logits;
RouterBackward LogitsGrad;
}  // namespace cpu
namespace gpu {
RouterForward Logits;
RouterBackward LogitsGrad;
}  // namespace gpu

}  // namespace pmo
