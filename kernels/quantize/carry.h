// Error feedback from one group of rows to the next, for *.simd.cc files.
#pragma once

#include "kernels/formats/table.h"
#include "kernels/quantize/lanes.h"

namespace pmo::PMO_ISA {

// sums[j] = sum over i < rows of metric[i][j] * errors[i]
inline void CarryErrors(const float* metric, const Floats* errors, int64_t rows, Floats* sums) {
  constexpr int kTogether = kLanes == 16 ? 16 : 8;
  for (int first = 0; first < kGroupRows; first += kTogether) {
    Floats part[kTogether] = {};
    for (int64_t i = 0; i < rows; ++i) {
      PMO_UNROLL
      for (int j = 0; j < kTogether; ++j) part[j] += metric[i * kGroupRows + first + j] * errors[i];
    }
    for (int j = 0; j < kTogether; ++j) sums[first + j] = part[j];
  }
}

}  // namespace pmo::PMO_ISA
