// Not OpenMP: its regions wait for every thread to arrive, which costs a time slice each on a busy machine. Here the
// caller starts at once and waits only for the workers that have joined in.
#include "kernels/common/cpu/threads.h"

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
#include <utility>
#include <vector>

#include "kernels/common/base/errors.h"
#include "kernels/common/cpu/isa.h"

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

// Counts events, for threads that wait for the next.
class Bell {
 public:
  void Ring() {
    ++rings_;
    rung_.Announce();
  }

  // Returns the new count.
  uint64_t AwaitMoreThan(uint64_t seen) {
    rung_.Await([&] { return rings_ != seen; });
    return rings_;
  }

 private:
  std::atomic<uint64_t> rings_{0};
  Signal rung_;
};

// Where a thread lays out a job, for others to help with.
class alignas(kCacheLine) Desk {
 public:
  // Returns when the job is done and its helpers have left.
  void Run(Job& job, int thread, Bell& bell) {
    std::fegetenv(&job.environment);
    job_ = &job;
    bell.Ring();
    job.Work(thread);
    job_ = nullptr;
    helpers_left_.Await([&] { return helpers_ == 0; });
  }

  void Help(int thread) {
    if (!job_) return;
    ++helpers_;
    if (Job* job = job_) {
      std::fesetenv(&job->environment);
      job->Work(thread);
    }
    if (--helpers_ == 0) helpers_left_.Announce();
  }

 private:
  std::atomic<Job*> job_{nullptr};
  std::atomic<int> helpers_{0};  // that may be looking at job_
  Signal helpers_left_;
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
    desk_.Run(job, 0, posted_);
    taken_ = false;
  }

 private:
  void Serve(int thread) {
    for (uint64_t seen = 0;;) {
      seen = posted_.AwaitMoreThan(seen);
      desk_.Help(thread);
    }
  }

  std::atomic<bool> taken_{false};
  Desk desk_;
  Bell posted_;
};

// The threads of one NestedParallelFor.
class Crew {
 public:
  // Runs the inner job of the calling thread's task. False if the thread is in no such task.
  static bool TryRun(Job& job) {
    Crew* const crew = std::exchange(current_, nullptr);
    if (!crew) return false;
    if (job.tasks > 1) {
      crew->desks_[thread_].Run(job, thread_, crew->news_);
    } else {
      job.Work(thread_);
    }
    current_ = crew;
    return true;
  }

  void Join(Job& outer, int thread) {
    ++busy_;
    current_ = this, thread_ = thread;
    outer.Work(thread);
    current_ = nullptr;
    --busy_;
    news_.Ring();
    for (uint64_t seen = 0; seen = news_.AwaitMoreThan(seen), busy_ > 0;) {
      for (size_t i = 1; i < desks_.size(); ++i) desks_[(thread + i) % desks_.size()].Help(thread);
    }
  }

 private:
  static inline thread_local Crew* current_ = nullptr;
  static inline thread_local int thread_ = 0;

  std::vector<Desk> desks_ = std::vector<Desk>(ThreadCount());
  std::atomic<int> busy_{0};  // threads that may still be in an outer task
  Bell news_;                 // of an inner job, or of a thread that is no longer busy
};

void RunOnPool(Job& job) {
  if (std::min<int64_t>(job.tasks, ThreadCount()) <= 1) return job.Work(0);
  static Pool* const pool = new Pool(ThreadCount());  // never destroyed: its workers run until the process ends
  pool->Run(job);
}

}  // namespace

int ThreadCount() {
  static const int configured = ConfiguredThreads();
  return forked ? 1 : configured;
}

void ParallelFor(int64_t tasks, const std::function<void(int64_t, int)>& body) {
  Job job{tasks, body};
  if (!Crew::TryRun(job)) RunOnPool(job);
  if (job.failure) std::rethrow_exception(job.failure);
}

void NestedParallelFor(int64_t tasks, const std::function<void(int64_t)>& body) {
  const std::function<void(int64_t, int)> run = [&](int64_t task, int) { body(task); };
  Job outer{tasks, run};
  Crew crew;
  ParallelFor(ThreadCount(), [&](int64_t, int thread) { crew.Join(outer, thread); });
  if (outer.failure) std::rethrow_exception(outer.failure);
}

}  // namespace pmo
