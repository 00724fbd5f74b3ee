#include <algorithm>
#include <numeric>
#include <vector>

#include "kernels/exchange/exchange.h"

namespace pmo::cpu {

void PlanExchange(const ExchangeArgs& args, const Device&) {
  std::fill_n(args.counts, args.ranks, 0);
  std::fill_n(args.tokens, args.pairs, -1);
  for (int pair = 0; pair < args.pairs; ++pair) {
    const int rank = args.rows[pair] = args.Destination(pair);
    if (rank >= 0) ++args.counts[rank];
  }
  std::vector<int> next(args.ranks);
  std::exclusive_scan(args.counts, args.counts + args.ranks, next.begin(), 0);
  for (int pair = 0; pair < args.pairs; ++pair) {
    if (args.rows[pair] < 0) continue;
    args.rows[pair] = next[args.rows[pair]]++;
    args.tokens[args.rows[pair]] = pair / args.top_k;
  }
}

}  // namespace pmo::cpu
