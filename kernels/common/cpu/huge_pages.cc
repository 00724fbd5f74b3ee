#include "kernels/common/cpu/huge_pages.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>

#include "kernels/common/cpu/threads.h"

namespace pmo {
namespace {

constexpr int64_t kHugePage = 2 << 20;
constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack and kernels before 5.14 refuse

// The whole huge pages of a buffer.
struct Pages {
  char* first;
  int64_t count;

  static Pages Within(void* data, int64_t bytes) {
    const int64_t skipped = std::min<int64_t>(-reinterpret_cast<uintptr_t>(data) % kHugePage, bytes);
    return {static_cast<char*>(data) + skipped, (bytes - skipped) / kHugePage};
  }

  Pages After(int64_t pages) const { return {first + pages * kHugePage, count - pages}; }
  void Advise(int advice) const {
    if (count > 0) madvise(first, count * kHugePage, advice);
  }
};

void Touch(char* page) { *page = 0; }
void Populate(char* page) { Pages{page, 1}.Advise(kPopulateWrite); }

// Calls fault on one page after another, on all threads, until a call is slow. Returns how many pages were done.
int64_t FaultUntilSlow(Pages pages, void (*fault)(char*), std::chrono::microseconds slow) {
  std::atomic<int64_t> next{0};
  std::atomic<bool> stopped{false};
  ParallelFor(std::min<int64_t>(pages.count, ThreadCount()), [&](int64_t, int) {
    for (int64_t page; !stopped && (page = next++) < pages.count;) {
      const auto start = std::chrono::steady_clock::now();
      fault(pages.After(page).first);
      if (std::chrono::steady_clock::now() - start >= slow) stopped = true;
    }
  });
  return std::min<int64_t>(next, pages.count);
}

}  // namespace

void ExpectToFill(void* data, int64_t bytes) { Pages::Within(data, bytes).Advise(MADV_HUGEPAGE); }

// A huge page usually costs a third as much as small ones. But where a virtual machine gives its large free blocks back
// to the host, it costs five times as much as small pages from the scraps that stay. So each slow huge page is followed
// by a longer run of small ones, unless those prove slow too.
void FaultIn(void* data, int64_t bytes, std::chrono::microseconds slow) {
  constexpr int kFirstRunPerThread = 8, kGrowth = 4, kMostSlowRuns = 2;
  Pages pages = Pages::Within(data, bytes);
  int64_t run = kFirstRunPerThread * ThreadCount();
  for (int slow_runs = 0; slow_runs < kMostSlowRuns;) {
    pages = pages.After(FaultUntilSlow(pages, Touch, slow));
    if (pages.count == 0) return;
    const Pages small{pages.first, std::min(run, pages.count)};
    small.Advise(MADV_NOHUGEPAGE);
    const int64_t done = FaultUntilSlow(small, Populate, slow);
    small.Advise(MADV_HUGEPAGE);
    pages = pages.After(done);
    slow_runs += done < small.count;
    run = kGrowth * small.count;
  }
  ParallelFor(pages.count, [&](int64_t page, int) { Touch(pages.After(page).first); });
}

}  // namespace pmo

void pmo_fault_in(void* data, int64_t bytes, int64_t slow_microseconds) {
  pmo::ExpectToFill(data, bytes);
  pmo::FaultIn(data, bytes, std::chrono::microseconds(slow_microseconds));
}
