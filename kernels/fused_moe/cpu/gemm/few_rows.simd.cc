// Products with so few rows that reading the weights is most of the work. Each weight is read once, in place.
#include <algorithm>
#include <utility>

#include "kernels/formats/decoders.h"
#include "kernels/fused_moe/cpu/gemm/left_rows.h"

namespace pmo::PMO_ISA {
namespace {

using cpu::Product;

constexpr int kPrefetchBytes = 1024;

PMO_INLINE float Left(const Product& product, int row, int64_t k) {
  if (product.left.dtype == DType::kFloat32) return product.left.Row<float>(row)[k];
  return static_cast<float>(product.left.Row<BFloat16>(row)[k]);
}

// Adds kDepth whole rows of weights, `spacing` apart from row k on.
template <int kRows, int kDepth, typename T>
PMO_INLINE void AddPlainRows(const Product& product, int64_t k, int64_t spacing) {
  float left[kRows][kDepth];
  for (int row = 0; row < kRows; ++row) {
    for (int i = 0; i < kDepth; ++i) left[row][i] = Left(product, row, k + i * spacing);
  }
  const T* weights = product.right.stored.Row<T>(k) + product.first_column;
  const int64_t stride = product.right.stored.stride, gap = spacing * stride, width = product.width;
  const cpu::Rows sums = product.sums;
  const auto add = [&](int64_t column, int64_t count) __attribute__((always_inline)) {
    Floats sum[kRows] = {};
    for (int i = 0; i < kDepth; ++i) {
      const Floats weight = Load(weights + i * gap + column, count);
      for (int row = 0; row < kRows; ++row) sum[row] = MultiplyAdd(Broadcast(left[row][i]), weight, sum[row]);
    }
    for (int row = 0; row < kRows; ++row) {
      Store(sums.Row<float>(row) + column, Load(sums.Row<float>(row) + column) + sum[row]);
    }
  };
  constexpr int kLine = kCacheLine / sizeof(T);
  const int64_t lead = std::min<int64_t>(kPrefetchBytes / sizeof(T), width);
  int64_t column = 0;
  for (; column + kLine <= width; column += kLine) {
    const int64_t ahead = column + lead + (column + lead < width ? 0 : stride - width);
    for (int i = 0; i < kDepth; ++i) __builtin_prefetch(weights + i * gap + ahead);
    for (int lane = 0; lane < kLine; lane += kLanes) add(column + lane, kLanes);
  }
  for (; column < width; column += kLanes) add(column, width - column);
}

// Each part of the matrix is read from start to end: a few long runs are what memory delivers fastest.
template <int kRows, typename T>
void AddPlain(const Product& product) {
  constexpr int kParts = 4;
  const int64_t part = product.right.depth / kParts;
  for (int64_t k = 0; k < part; ++k) AddPlainRows<kRows, kParts, T>(product, k, part);
  for (int64_t k = kParts * part; k < product.right.depth; ++k) AddPlainRows<kRows, 1, T>(product, k, 0);
}

// A group of one row of the left operand, made to fit the levels as the decoder gives them.
using Factors = float[kGroupRows];

// Not inlined: a copy for each row would take long to compile.
template <typename Decoder>
__attribute__((noinline)) void FitToWindows(cpu::Rows row, int64_t group, bool permuted, Factors& to) {
  LeftGroup left;
  LoadGroup<Decoder>(row, group, left);
  Factors values;
  std::memcpy(values, left, sizeof(values));
#pragma GCC unroll 64
  for (int p = 0; p < kGroupRows; ++p) to[p] = (permuted ? values[PermutedRow(p)] : values[p]) * Decoder::Unshift(p);
}

template <int kRows, typename Decoder>
void AddQuantized(const Product& product, bool permuted) {
  constexpr int kChains = CeilDiv(4, kRows);  // independent sums, to cover a multiply-add's latency
  constexpr int kSpanRows = kGroupRows / Decoder::kSpans;
  constexpr int64_t kGroupsAtOnce = cpu::kProductWorkspaceBytes / sizeof(Factors[kRows]);
  auto* const left = static_cast<Factors(*)[kRows]>(product.workspace);
  const cpu::Matrix& right = product.right;
  const int64_t groups = right.depth / kGroupRows;
  for (int64_t first = 0; first < groups; first += kGroupsAtOnce) {
    const int64_t count = std::min(kGroupsAtOnce, groups - first);
    for (int64_t i = 0; i < count; ++i) {
      for (int row = 0; row < kRows; ++row) {
        FitToWindows<Decoder>(product.left.From(row), first + i, permuted, left[i][row]);
      }
    }
    for (int64_t column = 0; column < product.width; column += kLanes) {
      const Decoder decoder(right.format, right.stored.data, right.depth, right.columns, product.first_column + column);
      Floats totals[kRows];
      for (int row = 0; row < kRows; ++row) totals[row] = Load(product.sums.Row<float>(row) + column);
      for (int64_t i = 0; i < count; ++i) {
        decoder.Prefetch(first + i + groups);
        Floats sums[kRows][kChains] = {};
        const auto finish = [&](int span) __attribute__((always_inline)) {
          const Floats step = decoder.Step(first + i, span);
          for (int row = 0; row < kRows; ++row) {
            Floats sum = std::exchange(sums[row][0], Floats{});
            for (int chain = 1; chain < kChains; ++chain) sum += std::exchange(sums[row][chain], Floats{});
            totals[row] = MultiplyAdd(sum, step, totals[row]);
          }
        };
        decoder.ForEachLevel(first + i, [&](int position, Floats level) __attribute__((always_inline)) {
          for (int row = 0; row < kRows; ++row) {
            Floats& sum = sums[row][position % kChains];
            sum = MultiplyAdd(Broadcast(left[i][row][position]), level, sum);
          }
          if (Decoder::kSpans > 1 && (position + 1) % kSpanRows == 0) finish(position / kSpanRows);
        });
        if (Decoder::kSpans == 1) finish(0);  // its last position may come before others
      }
      for (int row = 0; row < kRows; ++row) Store(product.sums.Row<float>(row) + column, totals[row]);
    }
  }
}

}  // namespace

void MultiplyFewRows(const Product& product) {
  for (int row = 0; row < product.rows; ++row) {
    std::memset(product.sums.Row<float>(row), 0, RoundUp(product.width, kLanes) * sizeof(float));
  }
  const cpu::Matrix& right = product.right;
  if (right.format == Format::kPlain) {
    return VisitRows<cpu::kFewPlainRows>(product.rows, [&](auto rows) {
      VisitFloat(right.stored.dtype, [&](auto type) { AddPlain<decltype(rows)::value, decltype(type)>(product); });
    });
  }
  VisitRows<cpu::kFewRows>(product.rows, [&](auto rows) {
    VisitDecoder(right.format, right.stored.data, [&](auto tag, bool permuted) {
      AddQuantized<decltype(rows)::value, typename decltype(tag)::Type>(product, permuted);
    });
  });
}

}  // namespace pmo::PMO_ISA
