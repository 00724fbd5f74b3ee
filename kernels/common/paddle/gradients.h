// What grad ops share.
#pragma once

#include <string>

#include "kernels/common/paddle/checks.h"

namespace pmo {

inline Tensor NewOutputLike(const Tensor& tensor) { return NewOutput(tensor.shape(), tensor.dtype(), tensor.place()); }

// The kernel of a double-grad op that is not offered. With none registered, Paddle would silently drop the term.
inline std::vector<Tensor> NoSecondOrder(const char* op) {
  return Guarded(
      [&]() -> std::vector<Tensor> { throw std::logic_error(std::string(op) + " has no second-order gradient"); });
}

inline void RequireKept(bool kept) {
  Guarded([&] {
    if (kept) return;
    throw std::runtime_error(
        "an earlier backward pass has freed this graph; give retain_graph=True to all but the last");
  });
}

// Paddle runs a grad op even if its kept inputs were freed. It leaves them out, and the kernel would read past the
// rest.
template <paddle::KernelFunc kKernel>
void UnlessFreed(paddle::CustomOpKernelContext* context) {
  const auto [first, end] = context->InputRangeAt(0);
  RequireKept(first < end);
  kKernel(context);
}

}  // namespace pmo

// PD_KERNEL for a grad op, whose first input must be a kept one.
#define PMO_GRADIENT_KERNEL(function) pmo::UnlessFreed<PD_KERNEL(function)>
