// float32 products of which one size is an adapter's rank. Copying an operand into panels would cost more than it
// saves.
#pragma once

#include "kernels/fused_moe/cpu/gemm/product.h"

namespace pmo::cpu {

// out[:rows, :width] = factor * left @ right[:depth, :width]. Each sum is taken in the order of the depth.
struct ThinProduct {
  Rows left;        // [rows, depth]
  bool transposed;  // left is [depth, rows] instead
  Rows right, out;
  int64_t rows, depth, width;
  float factor;
  bool accumulate;  // += instead
};

}  // namespace pmo::cpu

namespace pmo {
PMO_DECLARE_FOR_EACH_ISA(void MultiplyThin(const cpu::ThinProduct& product);)
}  // namespace pmo
