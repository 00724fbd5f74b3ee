// Brings the next block's source into the cache a little at a time, while the present block is multiplied.
#pragma once

#include "kernels/fused_moe/cpu/gemm/panels.h"

namespace pmo::PMO_ISA {

constexpr int kStepsPerFetch = 32;

class Prefetcher {
 public:
  Prefetcher(const cpu::Matrix& matrix, const Block& block, int64_t calls) {
    const bool bytes = IsEightBit(matrix.format);
    if ((matrix.format != Format::kPlain && !bytes) || block.width <= 0) return;
    const bool by_column = matrix.transposed != bytes;
    const Block stored = by_column ? Transposed(block) : block;
    const int size = bytes ? 1 : SizeOf(matrix.stored.dtype);
    stride_ = !bytes ? matrix.stored.stride * size : by_column ? matrix.depth : matrix.columns;
    row_ = static_cast<const char*>(matrix.stored.data) + (bytes ? kHeaderBytes : 0) + stored.first_row * stride_ +
           stored.first_column * size;
    row_bytes_ = stored.width * size;
    lines_ = stored.depth * CeilDiv(row_bytes_, kCacheLine);
    lines_per_call_ = CeilDiv(lines_, calls);
  }

  PMO_INLINE void Fetch() {
    for (int64_t i = 0; i < lines_per_call_ && lines_ > 0; ++i, --lines_) {
      __builtin_prefetch(row_ + offset_, 0, 2);
      if ((offset_ += kCacheLine) >= row_bytes_) offset_ = 0, row_ += stride_;
    }
  }

 private:
  const char* row_ = nullptr;
  int64_t offset_ = 0, stride_ = 0, row_bytes_ = 0, lines_ = 0, lines_per_call_ = 0;
};

}  // namespace pmo::PMO_ISA
