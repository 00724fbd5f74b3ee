// For tests: fills new outputs and scratch, so that a result which depends on unwritten memory is wrong every time.
#pragma once

#include "kernels/common/paddle/op.h"

namespace pmo {

// Each does nothing unless pmo_poison has been called.
void PoisonOutput(const Tensor& output);
void PoisonScratch(void* data, int64_t bytes, const paddle::Place& place, GpuStream stream);

}  // namespace pmo

// Sets the byte for all later calls, or none if it is negative. Returns the bytes of scratch filled since the last
// time.
PMO_EXPORT int64_t pmo_poison(int byte);
