#include "kernels/common/cpu/huge_pages.h"

#include <sys/mman.h>

#include <algorithm>

#include "kernels/common/cpu/threads.h"

namespace pmo {
namespace {

constexpr int64_t kHugePage = 2 << 20;

// The whole huge pages of a buffer.
struct Pages {
  char* first;
  int64_t count;

  static Pages Within(void* data, int64_t bytes) {
    const int64_t skipped = std::min<int64_t>(-reinterpret_cast<uintptr_t>(data) % kHugePage, bytes);
    return {static_cast<char*>(data) + skipped, (bytes - skipped) / kHugePage};
  }
};

}  // namespace

void ExpectToFill(void* data, int64_t bytes) {
  const Pages pages = Pages::Within(data, bytes);
  if (pages.count > 0) madvise(pages.first, pages.count * kHugePage, MADV_HUGEPAGE);
}

void FaultIn(void* data, int64_t bytes) {
  const Pages pages = Pages::Within(data, bytes);
  ParallelFor(pages.count, [&](int64_t page, int) { pages.first[page * kHugePage] = 0; });
}

}  // namespace pmo

void pmo_fault_in(void* data, int64_t bytes) {
  pmo::ExpectToFill(data, bytes);
  pmo::FaultIn(data, bytes);
}
