#include <algorithm>
#include <vector>

#include "kernels/pairs/ids.h"
#include "kernels/sorting/sorting.h"

namespace pmo::cpu {

void Sorting(const SortingArgs& args, const Device&) {
  const auto expert_of = [&](int pair) { return ExpertAt(args.ids, args.wide_ids, pair, args.experts); };
  std::vector<int> counts(args.experts), next(args.experts);
  for (int pair = 0; pair < args.pairs(); ++pair) {
    if (const int expert = expert_of(pair); expert >= 0) ++counts[expert];
  }
  std::fill_n(args.block_experts, CeilDiv(args.entries, args.block_m), -1);
  int used = 0;
  for (int expert = 0; expert < args.experts; ++expert) {
    const int blocks = CeilDiv(counts[expert], args.block_m);
    std::fill_n(args.block_experts + used / args.block_m, blocks, expert);
    next[expert] = used;
    used += blocks * args.block_m;
    for (int entry = next[expert] + counts[expert]; entry < used; ++entry) args.Store(entry, -1);
  }
  *args.used_entries = used;
  for (int entry = used; entry < args.entries; ++entry) args.Store(entry, -1);
  for (int pair = 0; pair < args.pairs(); ++pair) {
    if (const int expert = expert_of(pair); expert >= 0) args.Store(next[expert]++, pair);
  }
}

}  // namespace pmo::cpu
