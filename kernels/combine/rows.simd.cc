#include "kernels/combine/rows.h"

#include "kernels/common/cpu/simd_doubles.h"

namespace pmo::PMO_ISA {
namespace {

constexpr int kVectors = 4;  // summed side by side, to hide the latency of an addition

// Writes the weighted sum of the rows that for_each_row hands to its argument, as add(row, weight).
template <typename T, typename ForEachRow>
PMO_INLINE void SumRows(T* out, int64_t width, ForEachRow&& for_each_row) {
  constexpr int kStep = kLanesOf<T>;
  for (int64_t column = 0; column < width; column += kVectors * kStep) {
    SumsOf<T> sums[kVectors] = {};
    const int64_t left = width - column;
    for_each_row([&](const T* row, SumOf<T> weight) {
      for (int v = 0; v < kVectors; ++v) sums[v] += weight * Load(row + column + v * kStep, left - v * kStep);
    });
    for (int v = 0; v < kVectors; ++v) Store(out + column + v * kStep, sums[v], left - v * kStep);
  }
}

// Returns <row, out_grad>, and writes weight * out_grad to row_grad unless that is null.
template <typename T>
SumOf<T> PairGrad(const T* row, const T* out_grad, SumOf<T> weight, T* row_grad, int64_t width) {
  SumsOf<T> sums[kVectors] = {};
  for (int64_t column = 0; column < width; column += kVectors * kLanesOf<T>) {
    for (int v = 0; v < kVectors; ++v) {
      const int64_t at = column + v * kLanesOf<T>;
      const SumsOf<T> grad = Load(out_grad + at, width - at);
      sums[v] += grad * Load(row + at, width - at);
      if (row_grad) Store(row_grad + at, weight * grad, width - at);
    }
  }
  for (int v = 1; v < kVectors; ++v) sums[0] += sums[v];
  return Sum(sums[0]);
}

}  // namespace

void CombineTokens(const CombineInputs& in, void* out, int64_t begin, int64_t end) {
  VisitAnyFloat(in.dtype, [&](auto element) {
    using T = decltype(element);
    for (int64_t token = begin; token < end; ++token) {
      SumRows(static_cast<T*>(out) + token * in.width, in.width, [&](auto add) {
        for (int64_t pair = token * in.top_k; pair < (token + 1) * in.top_k; ++pair) {
          const auto weight = in.Weight<T, SumOf<T>>(pair);
          const int32_t row = in.index[pair];
          if (weight != 0 && in.HasRow(row)) add(static_cast<const T*>(in.x) + row * in.width, weight);
        }
      });
    }
  });
}

void CombineTokenGrads(const CombineInputs& in, const CombineGrads& grads, RowLists lists, int64_t begin, int64_t end) {
  VisitAnyFloat(in.dtype, [&](auto element) {
    using T = decltype(element);
    for (int64_t pair = begin * in.top_k; pair < end * in.top_k; ++pair) {
      const int32_t row = in.index[pair];
      SumOf<T> dot = 0;
      if (in.HasRow(row)) {
        const T* out_grad = static_cast<const T*>(grads.out) + pair / in.top_k * in.width;
        T* row_grad = lists.HasOnly(row, pair) ? static_cast<T*>(grads.x) + row * in.width : nullptr;
        dot = PairGrad(static_cast<const T*>(in.x) + row * in.width, out_grad, in.Weight<T, SumOf<T>>(pair), row_grad,
                       in.width);
      }
      in.StoreLikeWeight<T>(grads.weights, pair, dot);
    }
  });
}

void CombineRowGrads(const CombineInputs& in, const CombineGrads& grads, RowLists lists, int64_t begin, int64_t end) {
  VisitAnyFloat(in.dtype, [&](auto element) {
    using T = decltype(element);
    for (int64_t row = begin; row < end; ++row) {
      const int32_t first = lists.first[row];
      if (first >= 0 && lists.next[first] < 0) continue;
      SumRows(static_cast<T*>(grads.x) + row * in.width, in.width, [&](auto add) {
        for (int32_t pair = first; pair >= 0; pair = lists.next[pair]) {
          add(static_cast<const T*>(grads.out) + pair / in.top_k * in.width, in.Weight<T, SumOf<T>>(pair));
        }
      });
    }
  });
}

}  // namespace pmo::PMO_ISA
