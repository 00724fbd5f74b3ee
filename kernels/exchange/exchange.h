// Which tokens go to which ranks. A token is sent to a rank once, however many of its experts live there.
#pragma once

#include "kernels/common/base/device.h"
#include "kernels/pairs/ids.h"

namespace pmo {

// Rank r holds the experts from r * experts / ranks, rounded down. Sent rows are ordered by rank, then by token.
struct ExchangeArgs {
  const int32_t* ids;  // [pairs]
  int pairs, top_k, experts, ranks;

  int32_t* tokens;  // [pairs] the token in each sent row; -1 after the last
  int32_t* rows;    // [pairs] the sent row of a token's first pair for each rank; -1 for its other pairs
  int32_t* counts;  // [ranks] rows for each rank

  PMO_HOST_DEVICE int Owner(int pair) const {
    const int expert = ExpertAt(ids, false, pair, experts);
    return expert < 0 ? -1 : ((expert + 1) * ranks - 1) / experts;
  }

  // -1 if an earlier pair already takes the token there.
  PMO_HOST_DEVICE int Destination(int pair) const {
    const int owner = Owner(pair);
    for (int earlier = pair - pair % top_k; earlier < pair; ++earlier) {
      if (Owner(earlier) == owner) return -1;
    }
    return owner;
  }
};

namespace cpu {
void PlanExchange(const ExchangeArgs& args, const Device& device);
}
namespace gpu {
void PlanExchange(const ExchangeArgs& args, const Device& device);
}

}  // namespace pmo
