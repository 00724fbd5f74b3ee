// CK-tile's moe_sorting: each expert's pairs by rising token, padded to whole blocks.
#pragma once

#include "kernels/common/base/device.h"
#include "kernels/common/base/dtype.h"

namespace pmo {

constexpr int kSlotShift = 24;  // an entry is token | slot << kSlotShift
constexpr int kMaxSlots = 255;  // padding takes the slot after the last

struct SortingArgs {
  const void* ids;            // [tokens, top_k]; outside [0, experts) for no expert
  bool wide_ids;              // int64, not int32
  const float* weights;       // [tokens, top_k]
  const int32_t* num_tokens;  // on the device, or null; only the padding depends on it
  int tokens, top_k, experts, block_m;
  int entries;  // enough for any routing

  int32_t* sorted_tokens;  // [entries]; padding after the used ones
  float* sorted_weights;   // [entries]
  int32_t* block_experts;  // [ceil(entries / block_m)]; -1 after the used ones
  int32_t* used_entries;   // [1]

  PMO_HOST_DEVICE int pairs() const { return tokens * top_k; }

  // A negative pair is padding.
  PMO_HOST_DEVICE void Store(int entry, int pair) const {
    const int count = !num_tokens || *num_tokens > tokens ? tokens : *num_tokens < 0 ? 0 : *num_tokens;
    const uint32_t token = pair < 0 ? count : pair / top_k, slot = pair < 0 ? top_k : pair % top_k;
    sorted_tokens[entry] = token | slot << kSlotShift;
    sorted_weights[entry] = pair < 0 ? 0 : weights[pair];
  }
};

namespace cpu {
void Sorting(const SortingArgs& args, const Device& device);
}
namespace gpu {
void Sorting(const SortingArgs& args, const Device& device);
}

}  // namespace pmo
