#include "kernels/fused_moe/cpu/gemm/thin.h"

#include <algorithm>

#include "kernels/common/cpu/simd.h"

namespace pmo::PMO_ISA {
namespace {

constexpr int kTileRows = 8;  // enough sums in flight to hide a multiply-add's latency

template <int kRows>
void MultiplyTile(const cpu::ThinProduct& product, int64_t first_row, int64_t column) {
  const auto& [left, transposed, right, out, rows, depth, width, factor, accumulate] = product;
  const int64_t row_stride = transposed ? 1 : left.stride, step_stride = transposed ? left.stride : 1;
  const int64_t lanes = width - column;
  const float* factors = left.Row<float>(0) + first_row * row_stride;
  Floats sums[kRows] = {};
  const auto add = [&](Floats values) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      sums[row] = MultiplyAdd(Broadcast(factors[row * row_stride]), values, sums[row]);
    }
    factors += step_stride;
  };
  // Spare lanes may read on into later rows, since they are never stored. Only the last rows need a slower load.
  const int64_t whole_steps = depth - std::min(depth, CeilDiv(std::max<int64_t>(kLanes - lanes, 0), right.stride));
  for (int64_t step = 0; step < whole_steps; ++step) add(Load(right.Row<float>(step) + column));
  for (int64_t step = whole_steps; step < depth; ++step) add(Load(right.Row<float>(step) + column, lanes));
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
    float* const to = out.Row<float>(first_row + row) + column;
    Store(to, MultiplyAdd(Broadcast(factor), sums[row], accumulate ? Load(to, lanes) : Floats{}), lanes);
  }
}

}  // namespace

void MultiplyThin(const cpu::ThinProduct& product) {
  for (int64_t row = 0; row < product.rows; row += kTileRows) {
    VisitRows<kTileRows>(std::min<int64_t>(kTileRows, product.rows - row), [&](auto rows) {
      for (int64_t column = 0; column < product.width; column += kLanes) {
        MultiplyTile<decltype(rows)::value>(product, row, column);
      }
    });
  }
}

}  // namespace pmo::PMO_ISA
