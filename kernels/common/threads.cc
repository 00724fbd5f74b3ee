#include "kernels/common/threads.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <exception>

#include "kernels/common/errors.h"

namespace pmo {
namespace {

// A child that enters a parallel region after its parent has used one hangs in libgomp.
bool forked = false;
const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

int ConfiguredThreads() {
  const char* setting = std::getenv("PADDLE_MOE_OPS_NUM_THREADS");
  if (!setting || !*setting) return omp_get_num_procs();
  char* end;
  const long count = std::strtol(setting, &end, 10);
  Require(!*end && count >= 1 && count <= 1024, "PADDLE_MOE_OPS_NUM_THREADS is '", setting,
          "' but must be a whole number from 1 to 1024");
  return count;
}

}  // namespace

int ThreadCount() {
  static const int configured = ConfiguredThreads();
  return forked ? 1 : configured;
}

void ParallelFor(int64_t tasks, const std::function<void(int64_t, int)>& body) {
  const int threads = ThreadCount();
  if (std::min<int64_t>(tasks, threads) <= 1) {
    for (int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  std::atomic<int64_t> next{0};
  std::exception_ptr failure;
#pragma omp parallel num_threads(threads)
  try {
    for (int64_t task; (task = next++) < tasks;) body(task, omp_get_thread_num());
  } catch (...) {
    next = tasks;
#pragma omp critical
    if (!failure) failure = std::current_exception();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace pmo
