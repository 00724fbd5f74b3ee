// Records an eager call for Paddle's backward pass without its dispatcher, which takes longer than the call.
#pragma once

#include <functional>
#include <initializer_list>

#include "kernels/common/paddle_op.h"

namespace pmo {

// Takes the kept tensors and the result's gradient, which may be undefined. Gives those of the first few kept tensors.
using BackwardFunction = std::function<std::vector<Tensor>(const std::vector<Tensor>& kept, const Tensor& gradient)>;

bool CanRecordGradients();

// `kept` may hold nulls, which come back as undefined tensors. `wanted` has a bit for each that needs a gradient.
// The caller must clear the result's stop_gradient.
void RecordGradient(const char* name, Tensor& result, std::initializer_list<const Tensor*> kept, unsigned wanted,
                    BackwardFunction backward);

}  // namespace pmo
