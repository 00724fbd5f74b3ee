#include <numeric>
#include <vector>

#include "kernels/common/base/ranges.h"
#include "kernels/gate_dispatch/gate_dispatch.h"

namespace pmo::cpu {
namespace {

// Returns the starts of the queues.
std::vector<int32_t> PlacePairs(const DispatchArgs& args) {
  const int32_t pairs = args.tokens * args.top_k;
  std::vector<int32_t> starts(args.experts + 1), queued(args.experts);
  for (int32_t pair = 0; pair < pairs; ++pair) ++starts[args.ids[pair] + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::copy(starts.begin() + 1, starts.end(), args.expert_offset);
  for (int32_t n = 0; n < pairs; ++n) {
    const int32_t pair = args.NthPair(n);
    args.Place(pair, queued[args.ids[pair]]++, starts.data());
  }
  return starts;
}

}  // namespace

void GateDispatch(const DispatchArgs& args, const Device& device) {
  Route(args.Choice(), device);
  const std::vector<int32_t> starts = PlacePairs(args);
  if (args.row_bytes == 0) return;
  char* const y = static_cast<char*>(args.y);
  ParallelRanges(args.tokens, args.top_k * args.row_bytes, [&](int64_t begin, int64_t end, int) {
    for (int64_t pair = begin * args.top_k; pair < end * args.top_k; ++pair) {
      const char* token = static_cast<const char*>(args.x) + pair / args.top_k * args.row_bytes;
      if (args.kept_rows[pair] >= 0) std::memcpy(y + args.kept_rows[pair] * args.row_bytes, token, args.row_bytes);
    }
  });
  ParallelRanges(args.experts, args.Rows() / args.experts * args.row_bytes, [&](int64_t begin, int64_t end, int) {
    for (int expert = begin; expert < end; ++expert) {
      const auto holes = args.HolesOf(expert, starts.data());
      std::fill(y + holes.begin * args.row_bytes, y + holes.end * args.row_bytes, 0);
    }
  });
}

void ScoreGrad(const ScoreGradArgs& args, const Device&) {
  ParallelRanges(args.tokens, args.experts * sizeof(float), [&](int64_t begin, int64_t end, int) {
    std::fill(args.scores_grad + begin * args.experts, args.scores_grad + end * args.experts, 0.f);
    for (int64_t pair = begin * args.top_k; args.weights_grad && pair < end * args.top_k; ++pair) {
      if (args.kept_rows[pair] < 0) continue;
      args.scores_grad[pair / args.top_k * args.experts + args.ids[pair]] = args.weights_grad[pair];
    }
  });
}

}  // namespace pmo::cpu
