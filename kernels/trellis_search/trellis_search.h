// Encodes a [K, N] matrix in a trellis format. Columns are independent of each other. docs/trellis.md has the method.
#pragma once

#include "kernels/quantize/quantize.h"

namespace pmo {

struct TrellisArgs {
  Format format;
  DType dtype;
  int64_t rows, columns;
  const void* weights;  // [K, N], finite, in the original basis
  const float* metric;  // null, or as in kernels/quantize/quantize.h, for the rotated weights
  uint32_t* words;      // [K / 64, W, N]
  float* scales;        // [N]
};

// clang-format off
PMO_DECLARE_FOR_EACH_ISA(
  int TrellisColumns();
  // Encodes the columns from `first` on that fill one vector. `scratch` holds K + K / 64 aligned vectors.
  void EncodeTrellisColumns(const TrellisArgs& args, int64_t first, void* scratch);
)
// clang-format on

namespace cpu {
void EncodeTrellis(const TrellisArgs& args, const Device& device);
}
namespace gpu {
// All experts share the metric.
void EncodeTrellis(const StackedQuantizeArgs& args, const float* metric, const Device& device);
}  // namespace gpu

}  // namespace pmo
