#include <algorithm>
#include <vector>

#include "kernels/pairs/ids.h"
#include "kernels/pairs/local_ids.h"

namespace pmo::cpu {
namespace {

bool Marked(const PairFilter& filter, int expert) {
  if (!filter.expert_mask) return true;
  const char* element = static_cast<const char*>(filter.expert_mask) + expert * filter.mask_bytes;
  return std::any_of(element, element + filter.mask_bytes, [](char byte) { return byte != 0; });
}

}  // namespace

void LocalIds(const LocalIdsArgs& args, const Device&) {
  const PairFilter& filter = args.filter;
  std::vector<int32_t> numbers(filter.all_experts, -1);
  for (int expert = 0, next = 0; expert < filter.all_experts && next < args.experts; ++expert) {
    if (Marked(filter, expert)) numbers[expert] = next++;
  }
  const int64_t live_pairs = filter.num_tokens ? int64_t{*filter.num_tokens} * args.top_k : args.pairs;
  for (int pair = 0; pair < args.pairs; ++pair) {
    const int id = ExpertAt(args.ids, args.wide_ids, pair, filter.all_experts);
    args.local_ids[pair] = pair < live_pairs && id >= 0 ? numbers[id] : -1;
  }
}

}  // namespace pmo::cpu
