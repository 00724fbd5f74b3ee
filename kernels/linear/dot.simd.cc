#include "kernels/common/cpu/simd.h"
#include "kernels/linear/linear.h"

namespace pmo::PMO_ISA {
namespace {

constexpr int kPrefetchBytes = 1024;

// kRuns rows of w, `spacing` apart: a few long runs are what memory delivers fastest.
template <int kRows, int kRuns, typename T>
PMO_INLINE void Dot(cpu::Rows x, const T* w, int64_t spacing, int64_t depth, cpu::Rows out) {
  Floats sums[kRuns][kRows] = {};
  const auto add = [&](int64_t k, int64_t lanes) __attribute__((always_inline)) {
    for (int run = 0; run < kRuns; ++run) {
      const Floats weights = Load(w + run * spacing * depth + k, lanes);
      for (int row = 0; row < kRows; ++row) {
        sums[run][row] = MultiplyAdd(Load(x.Row<float>(row) + k, lanes), weights, sums[run][row]);
      }
    }
  };
  constexpr int kLine = kCacheLine / sizeof(T);
  int64_t k = 0;
  for (; k + kLine <= depth; k += kLine) {
    for (int run = 0; run < kRuns; ++run)
      __builtin_prefetch(w + run * spacing * depth + k + kPrefetchBytes / sizeof(T));
    for (int lane = 0; lane < kLine; lane += kLanes) add(k + lane, kLanes);
  }
  for (; k < depth; k += kLanes) add(k, depth - k);
  for (int run = 0; run < kRuns; ++run) {
    for (int row = 0; row < kRows; ++row) out.Row<float>(row)[run * spacing] = Sum(sums[run][row]);
  }
}

}  // namespace

void DotRowsWithRows(cpu::Rows x, int rows, cpu::Rows w, int64_t columns, int64_t depth, cpu::Rows out) {
  VisitRows<kMostDottedRows>(rows, [&](auto constant) {
    VisitFloat(w.dtype, [&](auto type) {
      using T = decltype(type);
      constexpr int kRows = decltype(constant)::value, kRuns = kRows > 2 ? 2 : 4;
      const int64_t spacing = columns / kRuns;
      for (int64_t n = 0; n < spacing; ++n) Dot<kRows, kRuns>(x, w.Row<T>(n), spacing, depth, out.From(0, n));
      for (int64_t n = kRuns * spacing; n < columns; ++n) Dot<kRows, 1>(x, w.Row<T>(n), 0, depth, out.From(0, n));
    });
  });
}

}  // namespace pmo::PMO_ISA
