// Products with w8a8 and fp8 weights, whose left operand is quantised row by row.
#pragma once

#include "kernels/fused_moe/cpu/gemm/product.h"

namespace pmo::cpu {

struct RowScale {
  float scale;
  int32_t level_sum;  // only if the levels are bytes
};

// Whether the left operand's levels are int8, four to each element of a float32 Rows, and the product's sums are
// integers. Otherwise they are floats, as for any other product.
inline bool HasByteLevels(Format format, int64_t depth) {
  return RowOf(format).operand == Operand8::kI8 && HasByteDot() &&
         depth < 1 << 17;  // beyond that, a sum could leave 32 bits
}

// One row of a left operand.
struct LevelRow {
  Format format;
  int64_t depth;
  bool bytes;  // HasByteLevels
  Rows levels;
  RowScale* scale;
};

}  // namespace pmo::cpu

namespace pmo {
// clang-format off
PMO_DECLARE_FOR_EACH_ISA(
  // Quantises from * factors; `factors` may be null.
  void QuantizeRow(cpu::Rows from, const float* factors, const cpu::LevelRow& to);
  // Takes a row that is already quantised.
  void CopyLevels(const void* from, float scale, const cpu::LevelRow& to);
  // Does not transpose, accumulate or take a `result`.
  void MultiplyLevels(const cpu::Product& product, const cpu::RowScale* scales, bool bytes);
)
// clang-format on
}  // namespace pmo
