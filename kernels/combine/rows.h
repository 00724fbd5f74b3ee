// The vector loops of the CPU kernels. Each serves the tokens or rows in [begin, end).
#pragma once

#include "kernels/combine/combine.h"
#include "kernels/common/cpu/isa.h"

namespace pmo {

PMO_DECLARE_FOR_EACH_ISA(void CombineTokens(const CombineInputs& in, void* out, int64_t begin, int64_t end);
                         // Gives the weights' gradient, and that of the rows with exactly one live pair.
                         void CombineTokenGrads(const CombineInputs& in, const CombineGrads& grads, RowLists lists,
                                                int64_t begin, int64_t end);
                         // Gives the gradient of the rows with no live pair or several.
                         void CombineRowGrads(const CombineInputs& in, const CombineGrads& grads, RowLists lists,
                                              int64_t begin, int64_t end);)

}  // namespace pmo
