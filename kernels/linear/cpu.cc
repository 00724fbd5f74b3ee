#include <algorithm>

#include "kernels/common/cpu/threads.h"
#include "kernels/linear/linear.h"

namespace pmo::cpu {
namespace {

constexpr int64_t kTaskRows = 256, kTaskColumns = 256;
constexpr int64_t kSumsStride = kTaskColumns + kCacheLine / sizeof(float);  // so that rows fall in different cache sets

}  // namespace

void Linear(const float* x, int64_t rows, const Matrix& w, float* out, const Device& device) {
  const Rows left{const_cast<float*>(x), DType::kFloat32, w.depth}, result{out, DType::kFloat32, w.columns};
  if (w.transposed && rows <= kMostDottedRows) {
    const int64_t tasks = std::min<int64_t>(CeilDiv(w.columns, kTaskColumns), 2 * ThreadCount());
    return ParallelFor(tasks, [&](int64_t task, int) {
      const int64_t first = w.columns * task / tasks, end = w.columns * (task + 1) / tasks;
      PMO_FOR_BEST_ISA(DotRowsWithRows)(left, rows, w.stored.From(first), end - first, w.depth, result.From(0, first));
    });
  }
  const int64_t blocks = CeilDiv(w.columns, kTaskColumns), height = CeilDiv(rows, CeilDiv(rows, kTaskRows));
  const int64_t thread_bytes = kProductWorkspaceBytes + height * kSumsStride * sizeof(float);
  char* scratch = device.Scratch<char>(ThreadCount() * thread_bytes + kCacheLine);
  scratch += -reinterpret_cast<uintptr_t>(scratch) % kCacheLine;
  ParallelFor(CeilDiv(rows, height) * blocks, [&](int64_t task, int thread) {
    const int64_t row = task / blocks * height, column = task % blocks * kTaskColumns;
    char* const workspace = scratch + thread * thread_bytes;
    PMO_FOR_BEST_ISA(Multiply)({.left = left.From(row),
                                .rows = static_cast<int>(std::min(height, rows - row)),
                                .right = w,
                                .first_column = column,
                                .width = std::min(kTaskColumns, w.columns - column),
                                .sums = {workspace + kProductWorkspaceBytes, DType::kFloat32, kSumsStride},
                                .workspace = workspace,
                                .result = result.From(row, column)});
  });
}

}  // namespace pmo::cpu
