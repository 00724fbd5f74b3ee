// The CPU kernels' threads. They are our own count: importing Paddle sets OMP_NUM_THREADS to 1.
#pragma once

#include <cstdint>
#include <functional>

namespace pmo {

// PADDLE_MOE_OPS_NUM_THREADS, else the cores that this process may use; 1 in a forked child.
int ThreadCount();

// Runs body(task, thread) for each task in [0, tasks), handing tasks out in order as threads come free.
// thread is below ThreadCount(). The first exception from a body is thrown again here.
void ParallelFor(int64_t tasks, const std::function<void(int64_t task, int thread)>& body);

// Likewise for tasks that call ParallelFor themselves. Each runs those loops on its own thread, until threads that have
// found no task left join in.
void NestedParallelFor(int64_t tasks, const std::function<void(int64_t task)>& body);

}  // namespace pmo
