// Shares a loop over many small items among the CPU threads.
#pragma once

#include <algorithm>

#include "kernels/common/base/dtype.h"
#include "kernels/common/cpu/threads.h"

namespace pmo {

// Calls body(begin, end, thread) on ranges that cover [0, count), each large enough to be worth waking a thread.
template <typename Body>
void ParallelRanges(int64_t count, int64_t bytes_per_item, Body&& body) {
  constexpr int64_t kRangeBytes = 128 * 1024;
  const int64_t step = CeilDiv(kRangeBytes, std::max<int64_t>(bytes_per_item, 1));
  ParallelFor(CeilDiv(count, step),
              [&](int64_t range, int thread) { body(range * step, std::min(count, (range + 1) * step), thread); });
}

}  // namespace pmo
