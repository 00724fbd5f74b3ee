// One thread's share of a matrix product. Sums are float32, and the order of each depends only on the number of rows
// and the depth: cutting the columns among threads cannot change a bit.
#pragma once

#include "kernels/common/cpu/isa.h"
#include "kernels/formats/layout.h"

namespace pmo::cpu {

constexpr int kColumnUnit = 64;  // products start at multiples of this column, and may write up to the next one
// Up to so many rows, reading the weights in place beats copying them into panels: for quantised weights, for plain
// ones, and with MultiplyFixedPoint.
constexpr int kFewRows = 4, kFewPlainRows = 8, kFixedPointRows = 12;
constexpr int64_t kProductWorkspaceBytes = 256 << 10;

// A row-major view of one of our own buffers, or of a tensor.
struct Rows {
  void* data;
  DType dtype;
  int64_t stride;  // in elements

  template <typename T>
  PMO_INLINE T* Row(int64_t row) const {
    return static_cast<T*>(data) + row * stride;
  }
  PMO_INLINE Rows From(int64_t row, int64_t column = 0) const {
    return {static_cast<char*>(data) + (row * stride + column) * SizeOf(dtype), dtype, stride};
  }
};

// The right operand, [depth, columns], or the transpose of a stored [columns, depth].
struct Matrix {
  Rows stored;  // if quantised, only `data` counts: one expert's bytes
  Format format;
  int64_t depth, columns;
  bool transposed;
};

// sums[:rows, :width] = left[:rows] @ right[:, first_column : first_column + width]
struct Product {
  Rows left;  // float32; or bfloat16, if HasBFloat16Dot(), followed by a zero if the depth is odd
  int rows;
  Matrix right;
  int64_t first_column, width;
  Rows sums;        // float32
  bool accumulate;  // += instead
  void* workspace;  // kProductWorkspaceBytes, aligned to a cache line
  Rows result{};    // if not null, the finished sums go here (as bfloat16 if `left` is), and `sums` only holds partial
                    // ones
  bool streams = false;  // `result` goes round the cache: it is float32, and its rows start at cache lines
};

}  // namespace pmo::cpu

namespace pmo {
// clang-format off
PMO_DECLARE_FOR_EACH_ISA(
  // With 8-bit weights that are not transposed, it leaves their scales to MultiplyLevels.
  void Multiply(const cpu::Product& product);
  // At most kFewRows or kFewPlainRows rows; does not transpose, accumulate or take a `result`.
  void MultiplyFewRows(const cpu::Product& product);
  // Likewise for any number of rows, weight-only weights and a 16-bit layer. Levels with no pairs go to the above.
  void MultiplyFixedPoint(const cpu::Product& product);
  // to[:columns, :rows] = from[:rows, :columns]^T, as a left operand. Pads both axes of `to` with zeros to a vector.
  void TransposeOperand(cpu::Rows from, int64_t rows, int64_t columns, cpu::Rows to);
)
// clang-format on
}  // namespace pmo
