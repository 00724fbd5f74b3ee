// Renumbers a routing for the experts that one device holds, and drops the tokens past a count.
#pragma once

#include <cstdint>

#include "kernels/common/base/device.h"

namespace pmo {

// Which pairs count. Both arrays live on the device, and each may be null.
struct PairFilter {
  const void* expert_mask;    // [all_experts]; a marked expert's local number is the count of marked ones below it
  int mask_bytes;             // of one element: 1, 4 or 8
  int all_experts;            // at most kMaxExperts
  const int32_t* num_tokens;  // [1]; any value is safe

  bool keeps_all() const { return !expert_mask && !num_tokens; }
};

struct LocalIdsArgs {
  const void* ids;  // [pairs]
  bool wide_ids;    // int64, not int32
  int pairs, top_k;
  int experts;  // local numbers from here on mean no expert
  PairFilter filter;
  int32_t* local_ids;  // [pairs]; -1 for no expert
};

namespace cpu {
void LocalIds(const LocalIdsArgs& args, const Device& device);
}
namespace gpu {
void LocalIds(const LocalIdsArgs& args, const Device& device);
}

}  // namespace pmo
