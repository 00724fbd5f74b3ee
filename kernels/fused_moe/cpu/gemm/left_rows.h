// Reads the left operand of a product with few rows, for *.simd.cc files.
#pragma once

#include "kernels/formats/decoder.h"
#include "kernels/fused_moe/cpu/gemm/product.h"

namespace pmo::PMO_ISA {

PMO_INLINE Floats LoadAt(cpu::Rows row, int64_t k) {
  return row.dtype == DType::kFloat32 ? Load(row.Row<float>(0) + k) : Load(row.Row<BFloat16>(0) + k);
}

// In the basis that the decoder's weights are stored in.
template <typename Decoder>
PMO_INLINE void LoadGroup(cpu::Rows row, int64_t group, LeftGroup& to) {
  for (int i = 0; i < kGroupVectors; ++i) to[i] = LoadAt(row, group * kGroupRows + i * kLanes);
  Decoder::Rotate(to);
}

}  // namespace pmo::PMO_ISA
