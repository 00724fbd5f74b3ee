#include <stdexcept>

#include "kernels/fused_moe/fused_moe_grad.h"

namespace pmo::gpu {

void FusedMoeGrad(const MoeInputs&, const MoeGradients&, const Device&) {
  throw std::logic_error("fused_moe has no gradient on the GPU in this version");
}

}  // namespace pmo::gpu
