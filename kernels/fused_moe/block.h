// A whole MoE block, put together from either device's kernels: the router, the routed experts and the shared one.
#pragma once

#include <optional>

#include "kernels/fused_moe/fused_moe.h"
#include "kernels/fused_moe/router.h"
#include "kernels/route/counts.h"
#include "kernels/route/route_grad.h"

namespace pmo {

// Each part's tokens are positive, and equal.
struct Block {
  MoeInputs routed;  // with a router, it has no topk_weights or topk_ids yet
  std::optional<RouterInputs> router;
  RouteArgs choice;                         // how to route, without the logits and the results
  const bool* token_mask;                   // [tokens] or null: those that are counted
  std::optional<MoeInputs> shared;          // of one expert, and with no topk_weights or topk_ids
  std::optional<RouterInputs> shared_gate;  // its one logit's sigmoid weights the shared expert
};

// The floats from the start of some logits to a routing in the same allocation. They share no cache line: kernels read
// the routing before they wait, and could find in L1 what came there with the logits, before it was written.
inline int64_t RoomForLogits(int64_t count) { return RoundUp(count, 32); }

// What a block gives beside y. The first three are there if it has a router.
struct BlockResults {
  float *logits, *weights;
  int32_t* ids;
  int32_t* counts;  // [experts], or null if it is not wanted
  // For the gradient, or null: see MoeOutputs.
  void *preactivation, *shared_preactivation;
  float* lows;
};

inline RouteArgs ChoiceOf(const Block& block, const BlockResults& results) {
  RouteArgs args = block.choice;
  args.logits = results.logits, args.weights = results.weights, args.ids = results.ids;
  return args;
}

// Null stands for a gradient that is not wanted, or that has not arrived. With no y_grad, only the router's are
// written.
struct BlockGradients {
  const void* y_grad;
  const float *logits_grad, *weights_grad;
  MoeGradients routed, shared;  // of each, those of the inputs; `shared.x` is not read
  void* router_x;               // routed.x, if the router reads the experts' tokens
  void *router_weight, *router_bias, *shared_gate;
};

// The kernels that multiply. A test may replace them.
struct MoeKernels {
  MoeForward* forward;
  MoeBackward* backward;
  RouterForward* logits;
  RouterBackward* logits_grad;
};

struct BlockKernels : MoeKernels {
  decltype(cpu::Route)* route;
  decltype(cpu::RouteGrad)* route_grad;
  decltype(cpu::RouteToOneExpert)* route_to_one_expert;
  decltype(cpu::CountPairs)* count_pairs;
  bool route_sums_parts;
  void (*together)(const std::function<void()>& body);  // runs `body`, and may submit its launches as one
  void (*aside)(const std::function<void()>& body);  // runs `body`, which later launches may overtake: see gpu::Aside
  bool (*try_one_launch)(const Block& block, void* y, const BlockResults& results, const Device& device);  // or null
};

void RunBlock(const Block& block, void* y, const BlockResults& results, const BlockKernels& kernels,
              const Device& device);

void RunBlockBackward(const Block& block, const BlockResults& results, const BlockGradients& gradients,
                      const BlockKernels& kernels, const Device& device);

}  // namespace pmo
