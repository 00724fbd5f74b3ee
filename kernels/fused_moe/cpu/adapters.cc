#include "kernels/fused_moe/cpu/adapters.h"

#include <algorithm>

#include "kernels/common/cpu/threads.h"

namespace pmo::cpu {
namespace {

constexpr int64_t kTaskRows = 128, kTaskColumns = 256;

Rows FloatRows(const float* data, int64_t width) { return RowsOf(data, DType::kFloat32, width); }

// Calls body(segment, block, thread) for each of blocks_of(segment) blocks.
template <typename Count, typename Body>
void ForEachBlock(const Wave& wave, Count blocks_of, Body body) {
  std::vector<std::pair<const Segment*, int64_t>> tasks;
  for (const Segment& segment : wave.segments) {
    for (int64_t block = 0; block < blocks_of(segment); ++block) tasks.emplace_back(&segment, block);
  }
  ParallelFor(tasks.size(), [&](int64_t task, int thread) { body(*tasks[task].first, tasks[task].second, thread); });
}

Rows Transposed(Rows from, int64_t rows, int64_t columns, void* room) {
  const Rows to{room, DType::kFloat32, PaddedStride(DType::kFloat32, rows)};
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) to.Row<float>(column)[row] = from.Row<float>(row)[column];
  }
  return to;
}

}  // namespace

Adapters::Adapters(const MoeInputs& in, const Stages& stages, bool backward) : in_(in) {
  if (!in.adapted()) return;
  const int64_t width = std::max(in.w1.columns, in.hidden()), rank = std::max(in.adapters[0].rank, in.adapters[1].rank);
  rows_ = stages.Sums(width);
  low_ = stages.Sums(rank);
  const int64_t room =
      std::max(width * PaddedStride(DType::kFloat32, rank), rank * PaddedStride(DType::kFloat32, width));
  if (backward) transposed_ = stages.Buffer(DType::kFloat32, ThreadCount(), room);
}

void Adapters::Add(const Wave& wave, int product, Rows sums, float* lows) const {
  const auto [a, b, rank] = in_.adapters[product];
  Project(wave, rows_, a, in_.WeightsOf(product).rows, rank, false, in_.adapter_scale, low_, false);
  Project(wave, low_, b, rank, in_.WeightsOf(product).columns, false, 1, sums, true);
  if (!lows) return;
  const Rows kept = FloatRows(in_.LowsOf(product, lows), rank);
  ForEachRow(wave, rank, [&, rank = rank](int64_t row) {
    std::copy_n(low_.Row<float>(row), rank, kept.Row<float>(wave.pairs[row]));
  });
}

void Adapters::ZeroGradients(const MoeGradients& gradients) const {
  for (const int product : {0, 1}) {
    const int64_t rows = int64_t{in_.experts} * in_.adapters[product].rank;
    const auto [a, b] = gradients.adapters[product];
    if (a) std::fill_n(a, rows * in_.WeightsOf(product).rows, 0.f);
    if (b) std::fill_n(b, rows * in_.WeightsOf(product).columns, 0.f);
  }
}

void Adapters::BackThroughB(const Wave& wave, int product, const MoeGradients& gradients) const {
  const int64_t rank = in_.adapters[product].rank, columns = in_.WeightsOf(product).columns;
  if (float* const b_grad = gradients.adapters[product].b) {
    const Rows kept = FloatRows(in_.LowsOf(product, gradients.lows), rank);
    ForEachRow(wave, rank, [&](int64_t row) {
      const int64_t pair = wave.pairs[row];
      const float weight = product ? in_.topk_weights[pair] : 1;
      for (int64_t i = 0; i < rank; ++i) low_.Row<float>(row)[i] = weight * kept.Row<float>(pair)[i];
    });
    AddOuterProducts(wave, low_, rank, rows_, columns, b_grad);
  }
  Project(wave, rows_, in_.adapters[product].b, columns, rank, true, in_.adapter_scale, low_, false);
}

void Adapters::BackThroughA(const Wave& wave, int product, Rows sums) const {
  const Adapter& adapter = in_.adapters[product];
  Project(wave, low_, adapter.a, adapter.rank, in_.WeightsOf(product).rows, true, 1, sums, true);
}

void Adapters::AddGradientOfA(const Wave& wave, int product, const MoeGradients& gradients) const {
  AddOuterProducts(wave, rows_, in_.WeightsOf(product).rows, low_, in_.adapters[product].rank,
                   gradients.adapters[product].a);
}

void Adapters::Project(const Wave& wave, Rows from, const float* matrices, int64_t depth, int64_t width,
                       bool transposed, float factor, Rows to, bool accumulate) const {
  const auto blocks_of = [](const Segment& segment) { return CeilDiv(segment.rows, kTaskRows); };
  ForEachBlock(wave, blocks_of, [&](const Segment& segment, int64_t block, int thread) {
    const int64_t row = segment.first_row + block * kTaskRows;
    const int64_t rows = std::min(kTaskRows, segment.rows - block * kTaskRows);
    Rows matrix = FloatRows(matrices + segment.expert * depth * width, transposed ? depth : width);
    if (transposed) matrix = Transposed(matrix, width, depth, transposed_.From(thread).data);
    PMO_FOR_BEST_ISA(MultiplyThin)(
        {from.From(row), false, matrix, to.From(row), rows, depth, width, factor, accumulate});
  });
}

void Adapters::AddOuterProducts(const Wave& wave, Rows left, int64_t height, Rows right, int64_t width,
                                float* totals) const {
  const int64_t across = CeilDiv(width, kTaskColumns), blocks = CeilDiv(height, kTaskRows) * across;
  const auto blocks_of = [=](const Segment&) { return blocks; };
  ForEachBlock(wave, blocks_of, [&](const Segment& segment, int64_t block, int) {
    const int64_t row = block / across * kTaskRows, column = block % across * kTaskColumns;
    PMO_FOR_BEST_ISA(MultiplyThin)({.left = left.From(segment.first_row, row),
                                    .transposed = true,
                                    .right = right.From(segment.first_row, column),
                                    .out = FloatRows(totals, width).From(segment.expert * height + row, column),
                                    .rows = std::min(kTaskRows, height - row),
                                    .depth = segment.rows,
                                    .width = std::min(kTaskColumns, width - column),
                                    .factor = 1,
                                    .accumulate = true});
  });
}

}  // namespace pmo::cpu
