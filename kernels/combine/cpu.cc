#include "kernels/combine/rows.h"
#include "kernels/common/base/ranges.h"

namespace pmo::cpu {
namespace {

// Backwards, so that each list is in the order of the pairs.
template <typename T, typename Sum>
void LinkPairs(const CombineInputs& in, RowLists lists) {
  std::fill_n(lists.first, in.rows, -1);
  for (int64_t pair = in.tokens * in.top_k - 1; pair >= 0; --pair) {
    const int32_t row = in.index[pair];
    if (!in.HasRow(row) || in.Weight<T, Sum>(pair) == 0) continue;
    lists.next[pair] = lists.first[row];
    lists.first[row] = pair;
  }
}

}  // namespace

void Combine(const CombineInputs& in, void* out, const Device&) {
  ParallelRanges(in.tokens, (in.top_k + 1) * in.width * SizeOf(in.dtype),
                 [&](int64_t begin, int64_t end, int) { PMO_FOR_BEST_ISA(CombineTokens)(in, out, begin, end); });
}

void CombineGrad(const CombineInputs& in, const CombineGrads& grads, const Device& device) {
  const RowLists lists{device.Scratch<int32_t>(in.rows), device.Scratch<int32_t>(in.tokens * in.top_k)};
  if (in.dtype == DType::kFloat64) {
    LinkPairs<double, double>(in, lists);
  } else {
    VisitFloat(in.dtype, [&](auto element) { LinkPairs<decltype(element), float>(in, lists); });
  }
  const int64_t row_bytes = in.width * SizeOf(in.dtype);
  ParallelRanges(in.tokens, in.top_k * row_bytes, [&](int64_t begin, int64_t end, int) {
    PMO_FOR_BEST_ISA(CombineTokenGrads)(in, grads, lists, begin, end);
  });
  ParallelRanges(in.rows, row_bytes, [&](int64_t begin, int64_t end, int) {
    PMO_FOR_BEST_ISA(CombineRowGrads)(in, grads, lists, begin, end);
  });
}

}  // namespace pmo::cpu
