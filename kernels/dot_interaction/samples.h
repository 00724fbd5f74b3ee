// The vector loops of the CPU kernels. Each serves the samples in [begin, end).
#pragma once

#include "kernels/common/cpu/isa.h"
#include "kernels/dot_interaction/dot_interaction.h"

namespace pmo {

// A thread's scratch holds two copies of a sample and a square matrix, as sums, with every side padded to this.
constexpr int kSamplePadding = 32;

PMO_DECLARE_FOR_EACH_ISA(void InteractSamples(const Features& in, const InteractionOut& to, void* scratch,
                                              int64_t begin, int64_t end);
                         void InteractSampleGrads(const Features& in, const InteractionGrads& grads, void* scratch,
                                                  int64_t begin, int64_t end);)

}  // namespace pmo
