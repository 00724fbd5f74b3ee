// The two small steps that a whole block needs beside Route.
#pragma once

#include "kernels/route/route.h"

namespace pmo {

// RouteToOneExpert gives each token a weight of 1 and the id 0. It reads no logits.
// CountPairs sets counts[expert] to how often args.ids holds it, among the tokens that the mask marks, if there is one.
namespace cpu {
void RouteToOneExpert(const RouteArgs& args, const Device& device);
void CountPairs(const RouteArgs& args, const bool* token_mask, int32_t* counts, const Device& device);
}  // namespace cpu
namespace gpu {
void RouteToOneExpert(const RouteArgs& args, const Device& device);
void CountPairs(const RouteArgs& args, const bool* token_mask, int32_t* counts, const Device& device);
}  // namespace gpu

}  // namespace pmo
