// Not OpenMP: its regions wait for every thread to arrive, which costs a time slice each on a busy machine. Here the
// caller starts at once and waits only for the workers that have joined in.
#include "kernels/common/threads.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>

#include "kernels/common/errors.h"

namespace pmo {
namespace {

// Bridges the gap between the ops of one model, since waking a sleeping thread takes as long as a small op.
constexpr std::chrono::microseconds kSpinTime{200};

// A child has none of its parent's workers.
bool forked = false;
const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

int UsableCores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) == 0) return CPU_COUNT(&cores);
  return std::clamp<int>(std::thread::hardware_concurrency(), 1, 1024);
}

int ConfiguredThreads() {
  const char* setting = std::getenv("PADDLE_MOE_OPS_NUM_THREADS");
  if (!setting || !*setting) return UsableCores();
  char* end;
  const long count = std::strtol(setting, &end, 10);
  Require(!*end && count >= 1 && count <= 1024, "PADDLE_MOE_OPS_NUM_THREADS is '", setting,
          "' but must be a whole number from 1 to 1024");
  return count;
}

struct Job {
  const int64_t tasks;
  const std::function<void(int64_t, int)>& body;
  std::fenv_t environment{};  // the caller's, since Paddle's executor flushes subnormals and bits must not vary
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure{};

  void Work(int thread) {
    try {
      for (int64_t task; (task = next++) < tasks;) body(task, thread);
    } catch (...) {
      next = tasks;
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  }
};

// A condition that one side changes and the other spins on, then sleeps on.
class Signal {
 public:
  template <typename Condition>
  void Await(Condition holds) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (!holds()) {
      if (std::chrono::steady_clock::now() < deadline) continue;
      std::unique_lock lock(mutex_);
      ++sleepers_;
      changed_.wait(lock, holds);
      --sleepers_;
      return;
    }
  }

  void Announce() {
    if (sleepers_ == 0) return;
    std::unique_lock{mutex_}.unlock();  // a sleeper that has tested the old state is now waiting
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<int> sleepers_{0};
};

class Pool {
 public:
  explicit Pool(int threads) {
    try {
      for (int thread = 1; thread < threads; ++thread) std::thread(&Pool::Serve, this, thread).detach();
    } catch (const std::system_error&) {  // the process may have no more threads: fewer give the same results
    }
  }

  void Run(Job& job) {
    if (taken_.exchange(true)) return job.Work(0);  // by another caller, or by a task that called ParallelFor
    std::fegetenv(&job.environment);
    job_ = &job;
    ++posted_;
    job_posted_.Announce();
    job.Work(0);
    job_ = nullptr;
    workers_left_.Await([&] { return workers_ == 0; });
    taken_ = false;
  }

 private:
  void Serve(int thread) {
    for (uint64_t seen = 0;;) {
      job_posted_.Await([&] { return posted_ != seen; });
      seen = posted_;
      ++workers_;
      if (Job* job = job_) {
        std::fesetenv(&job->environment);
        job->Work(thread);
      }
      if (--workers_ == 0) workers_left_.Announce();
    }
  }

  std::atomic<bool> taken_{false};
  std::atomic<Job*> job_{nullptr};
  std::atomic<uint64_t> posted_{0};
  std::atomic<int> workers_{0};  // that may be looking at job_
  Signal job_posted_, workers_left_;
};

}  // namespace

int ThreadCount() {
  static const int configured = ConfiguredThreads();
  return forked ? 1 : configured;
}

void ParallelFor(int64_t tasks, const std::function<void(int64_t, int)>& body) {
  Job job{tasks, body};
  if (std::min<int64_t>(tasks, ThreadCount()) <= 1) {
    job.Work(0);
  } else {
    static Pool* const pool = new Pool(ThreadCount());  // never destroyed: its workers run until the process ends
    pool->Run(job);
  }
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace pmo
