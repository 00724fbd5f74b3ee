// float32 rows times a dense weight of any float dtype, on the CPU, where Paddle has no 16-bit matmul.
#pragma once

#include "kernels/common/base/device.h"
#include "kernels/fused_moe/cpu/gemm/product.h"

namespace pmo {

constexpr int kMostDottedRows = 4;

// clang-format off
PMO_DECLARE_FOR_EACH_ISA(
  // out[:rows, :columns] = x[:rows] @ w[:columns]^T for up to kMostDottedRows rows. It reads each weight once, in place.
  void DotRowsWithRows(cpu::Rows x, int rows, cpu::Rows w, int64_t columns, int64_t depth, cpu::Rows out);
)
// clang-format on

namespace cpu {
// out [rows, w.columns] = x [rows, w.depth] @ w
void Linear(const float* x, int64_t rows, const Matrix& w, float* out, const Device& device);
}  // namespace cpu

}  // namespace pmo
