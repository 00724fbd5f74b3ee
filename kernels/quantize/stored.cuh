// Where the GPU's encoders write, in the layout of formats/layout.h.
#pragma once

#include "kernels/formats/layout.h"

namespace pmo::gpu {

constexpr int kWordStride = kBundleRecords * kStripColumns;  // from one word of a column's group to the next

__device__ inline uint32_t* FirstWord(uint8_t* expert, const QuantizedLayout& layout, int64_t group, int64_t column) {
  const int64_t record = column / kStripColumns * layout.groups + group;
  uint32_t* const words = reinterpret_cast<uint32_t*>(expert + layout.words_offset);
  return words + record / kBundleRecords * layout.words_per_group * kWordStride +
         (column % kStripColumns / 4 * kBundleRecords + record % kBundleRecords) * 4 + column % 4;
}

}  // namespace pmo::gpu
