// DLRM's feature interaction: row 0 of each sample X, then the strict lower triangle of X Xᵀ, row by row.
#pragma once

#include "kernels/common/base/device.h"
#include "kernels/common/base/dtype.h"

namespace pmo {

struct Features {
  DType dtype;
  const void* x;  // [batch, count, width]
  int64_t batch;
  int count, width;  // count is at least 1

  // Where the product of rows i and j, with i > j, lies in a sample's output.
  PMO_HOST_DEVICE int64_t Position(int i, int j) const { return width + int64_t{i} * (i - 1) / 2 + j; }
  PMO_HOST_DEVICE int64_t Outputs() const { return Position(count, 0); }
  PMO_HOST_DEVICE int64_t SampleSize() const { return int64_t{count} * width; }
};

struct InteractionOut {
  const void* bottom;  // [batch, width]: fills the first outputs instead of row 0; or null
  void* out;           // [batch, Outputs()]
};

struct InteractionGrads {
  const void* out;  // [batch, Outputs()]
  void* x;          // [batch, count, width]
  void* bottom;     // [batch, width]; if null, its gradient is added to row 0 of x's
};

namespace cpu {
void DotInteraction(const Features& in, const InteractionOut& to, const Device& device);
void DotInteractionGrad(const Features& in, const InteractionGrads& grads, const Device& device);
}  // namespace cpu
namespace gpu {
void DotInteraction(const Features& in, const InteractionOut& to, const Device& device);
void DotInteractionGrad(const Features& in, const InteractionGrads& grads, const Device& device);
// The same for 16-bit dtypes, which the two above pass on.
void DotInteractionOnTensorCores(const Features& in, const InteractionOut& to, const Device& device);
void DotInteractionGradOnTensorCores(const Features& in, const InteractionGrads& grads, const Device& device);
}  // namespace gpu

}  // namespace pmo
