#pragma once

#include <sys/mman.h>

#include "kernels/common/dtype.h"

namespace pmo {

// Asks for huge pages under a large buffer that is about to be filled: faulting small ones in can take longer than
// the arithmetic.
inline void ExpectToFill([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 2 << 20;
  const int64_t address = reinterpret_cast<intptr_t>(data);
  const int64_t begin = RoundUp(address, kHugePage), end = (address + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace pmo
