#include <stdexcept>

#include "kernels/routing/route_grad.h"

namespace pmo::gpu {

void RouteGrad(const RouteArgs&, const RouteGradients&, const Device&) {
  throw std::logic_error("route has no gradient on the GPU in this version");
}

}  // namespace pmo::gpu
