#include "kernels/fused_moe/cpu/weight_gradient.h"

#include <algorithm>

#include "kernels/common/cpu/huge_pages.h"
#include "kernels/common/cpu/threads.h"

namespace pmo::cpu {
namespace {

// Each product packs the right operand again, so it takes as many rows as it can.
constexpr int64_t kLeastRows = 128, kMostRows = 512, kMostColumns = 256;
constexpr int64_t kLeastStreamedBytes = 8 << 20;  // a smaller gradient may stay in the cache until it is used

}  // namespace

WeightGradient::WeightGradient(const MoeInputs& in, const Stages& stages, const ExpertWeights& weights, void* gradient)
    : stages_(stages), gradient_(RowsOf(gradient, in.dtype, weights.columns)), rows_(weights.rows) {
  if (!gradient) return;
  const int64_t expert_bytes = rows_ * weights.columns * SizeOf(in.dtype);
  FaultIn(gradient, in.experts * expert_bytes);
  streams_ = in.dtype == DType::kFloat32 && in.experts * expert_bytes >= kLeastStreamedBytes &&
             (reinterpret_cast<uintptr_t>(gradient) | weights.columns * sizeof(float)) % kCacheLine == 0;
  std::vector<int64_t> counts(in.experts + 1);
  for (int64_t pair = 0; pair < in.pairs(); ++pair) ++counts[ExpertOf(in, pair) + 1];
  ParallelFor(in.experts, [&](int64_t expert, int) {
    if (counts[expert + 1] == 0) std::memset(gradient_.From(expert * rows_).data, 0, expert_bytes);
  });
  const int64_t most_pairs = *std::max_element(counts.begin() + 1, counts.end());
  const int64_t longest_row = PaddedStride(stages.operand_type(), std::min<int64_t>(most_pairs, kWaveRows));
  transposed_ = stages.Buffer(stages.operand_type(), ThreadCount(), kMostRows * longest_row);
  sums_ = stages.Buffer(DType::kFloat32, ThreadCount(), kMostRows * PaddedStride(DType::kFloat32, kMostColumns));
  if (most_pairs > kWaveRows) carried_ = stages.Buffer(DType::kFloat32, rows_, weights.columns);
}

void WeightGradient::Add(const Wave& wave, Rows left, Rows right) const {
  struct Task {
    const Segment& segment;
    int64_t first_row, rows;
  };
  std::vector<Task> tasks;
  int64_t work_left = wave.rows * rows_;
  for (const Segment& segment : wave.segments) {
    for (int64_t row = 0; row < rows_; row += tasks.back().rows) {
      // Tasks shrink towards the end, so that the threads finish together.
      const int64_t fair = work_left / segment.rows / wave.threads / kLeastRows * kLeastRows;
      tasks.push_back({segment, row, std::min(std::clamp(fair, kLeastRows, kMostRows), rows_ - row)});
      work_left -= segment.rows * tasks.back().rows;
    }
  }
  ParallelFor(tasks.size(), [&](int64_t task, int thread) {
    AddRows(tasks[task].segment, tasks[task].first_row, tasks[task].rows, left, right, thread);
  });
}

void WeightGradient::AddRows(const Segment& segment, int64_t first_row, int rows, Rows left, Rows right,
                             int thread) const {
  const int64_t columns = gradient_.stride;
  const Rows transposed{transposed_.From(thread).data, left.dtype, PaddedStride(left.dtype, segment.rows)};
  const Rows own_sums{sums_.From(thread).data, DType::kFloat32, PaddedStride(DType::kFloat32, kMostColumns)};
  PMO_FOR_BEST_ISA(TransposeOperand)(left.From(segment.first_row, first_row), segment.rows, rows, transposed);
  const Matrix matrix{right.From(segment.first_row), Format::kPlain, segment.rows, columns, false};
  for (int64_t column = 0; column < columns; column += kMostColumns) {
    const int64_t width = std::min(kMostColumns, columns - column);
    const Rows sums = segment.first && segment.last ? own_sums : carried_.From(first_row, column);
    const Rows result = segment.last ? gradient_.From(segment.expert * rows_ + first_row, column) : Rows{};
    PMO_FOR_BEST_ISA(Multiply)(
        {transposed, rows, matrix, column, width, sums, !segment.first, stages_.Workspace(thread), result, streams_});
  }
}

}  // namespace pmo::cpu
