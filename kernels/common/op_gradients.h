// What grad ops share.
#pragma once

#include <string>

#include "kernels/common/op_checks.h"

namespace pmo {

inline Tensor NewOutputLike(const Tensor& tensor) { return NewOutput(tensor.shape(), tensor.dtype(), tensor.place()); }

// The kernel of a double-grad op that is not offered. With none registered, Paddle would silently drop the term.
inline std::vector<Tensor> NoSecondOrder(const char* op) {
  return Guarded(
      [&]() -> std::vector<Tensor> { throw std::logic_error(std::string(op) + " has no second-order gradient"); });
}

}  // namespace pmo
