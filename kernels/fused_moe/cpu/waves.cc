#include "kernels/fused_moe/cpu/waves.h"

#include <algorithm>
#include <numeric>

#include "kernels/common/huge_pages.h"
#include "kernels/common/threads.h"
#include "kernels/fused_moe/cpu/row_kernels.h"

namespace pmo::cpu {
namespace {

constexpr int64_t kElementsPerTask = 16384;
constexpr int kRowsPerProduct = 288;

struct Share {
  int expert, first_row, rows;
  int64_t first_column, width;
};

// Cuts a wave's products into shares that shrink towards the end: wide ones read memory best, and narrow ones let the
// threads finish together. The cut along the rows decides the order of sums, so it ignores the number of threads.
std::vector<Share> ShareOut(const Wave& wave, int64_t columns) {
  const auto cost_per_column = [](int rows) { return rows + 8; };  // reading the weights costs about eight rows
  std::vector<Share> blocks, shares;
  int64_t cost_left = 0;
  for (const Segment& segment : wave.segments) {
    const int step = CeilDiv(segment.rows, CeilDiv(segment.rows, kRowsPerProduct));
    for (int row = 0; row < segment.rows; row += step) {
      blocks.push_back({segment.expert, segment.first_row + row, std::min(step, segment.rows - row), 0, 0});
      cost_left += cost_per_column(blocks.back().rows) * columns;
    }
  }
  const int threads = ThreadCount();
  for (Share share : blocks) {
    const int64_t narrowest = (share.rows <= kFewRows ? 4 : 2) * kColumnUnit;
    for (; share.first_column < columns; share.first_column += share.width) {
      const int64_t fair = threads == 1 ? columns : cost_left / cost_per_column(share.rows) / (threads + 1);
      share.width = std::min(std::max(fair / narrowest, int64_t{1}) * narrowest, columns - share.first_column);
      cost_left -= cost_per_column(share.rows) * share.width;
      shares.push_back(share);
    }
  }
  return shares;
}

Matrix MatrixOf(const ExpertWeights& weights, DType dtype, int64_t expert, bool transposed) {
  const int64_t bytes =
      weights.quantized() ? weights.layout().expert_bytes : weights.rows * weights.columns * SizeOf(dtype);
  return {RowsOf(static_cast<const char*>(weights.data) + expert * bytes, dtype, weights.columns), weights.format,
          transposed ? weights.columns : weights.rows, transposed ? weights.rows : weights.columns, transposed};
}

}  // namespace

void ForEachRowRange(int64_t rows, int64_t width, const std::function<void(int64_t, int64_t)>& body) {
  const int64_t step = CeilDiv(kElementsPerTask, width);
  ParallelFor(CeilDiv(rows, step), [&](int64_t task, int) { body(task * step, std::min(rows, (task + 1) * step)); });
}

Stages::Stages(const MoeInputs& in, const Device& device)
    : in_(in),
      device_(device),
      wave_rows_(std::min<int64_t>(kWaveRows, in.pairs())),
      operand_type_(in.dtype == DType::kBFloat16 && HasBFloat16Dot() ? DType::kBFloat16 : DType::kFloat32),
      workspaces_(Buffer(DType::kFloat32, ThreadCount(), kProductWorkspaceBytes / sizeof(float))) {}

void Stages::ForEachWave(int64_t begin, int64_t end, const std::function<void(const Wave&)>& body) const {
  // A counting sort, in which pairs with no expert come first.
  std::vector<int64_t> next(in_.experts + 2), pairs((end - begin) * in_.top_k);
  for (int64_t pair = begin * in_.top_k; pair < end * in_.top_k; ++pair) ++next[ExpertOf(in_, pair) + 2];
  std::partial_sum(next.begin(), next.end(), next.begin());
  for (int64_t pair = begin * in_.top_k; pair < end * in_.top_k; ++pair) pairs[next[ExpertOf(in_, pair) + 1]++] = pair;

  Wave wave{{}, pairs.data() + next[0], 0};
  for (int expert = 0; expert < in_.experts; ++expert) {
    const int64_t count = next[expert + 1] - next[expert];
    for (int64_t done = 0; done < count; done += kWaveRows) {
      const int rows = std::min<int64_t>(kWaveRows, count - done);
      if (wave.rows + rows > kWaveRows) {
        body(wave);
        wave = {{}, wave.pairs + wave.rows, 0};
      }
      wave.segments.push_back({expert, wave.rows, rows, done == 0, done + rows == count});
      wave.rows += rows;
    }
  }
  if (wave.rows > 0) body(wave);
}

Rows Stages::Buffer(DType dtype, int64_t rows, int64_t width) const {
  // An odd number of cache lines, so that the rows of a tile fall in different cache sets.
  const int64_t stride = RoundUp(width, kColumnUnit) + kCacheLine / SizeOf(dtype),
                bytes = rows * stride * SizeOf(dtype);
  char* data = device_.Scratch<char>(bytes + kCacheLine);
  ExpectToFill(data, bytes);
  return {data + -reinterpret_cast<uintptr_t>(data) % kCacheLine, dtype, stride};
}

Rows Stages::Operand(int64_t width) const {
  const Rows operand = Buffer(operand_type_, wave_rows_, width);
  for (int row = 0; row < wave_rows_ && width % 2; ++row) {
    std::memset(operand.From(row, width).data, 0, SizeOf(operand_type_));
  }
  return operand;
}

void Stages::Gather(const Wave& wave, const void* tokens, Rows to) const {
  const Rows from = RowsOf(tokens, in_.dtype, in_.hidden());
  ForEachRowRange(wave.rows, in_.hidden(), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      PMO_FOR_BEST_ISA(CopyRow)(from.From(wave.pairs[row] / in_.top_k), in_.hidden(), to.From(row));
    }
  });
}

void Stages::Project(const Wave& wave, Rows left, const ExpertWeights& weights, bool transposed, Rows sums) const {
  const bool fixed_point = weights.quantized() && in_.dtype != DType::kFloat32;
  ForEachProduct(wave, left, weights, transposed, sums, [&](const Product& product, int) {
    if (transposed || product.rows > (fixed_point ? kFixedPointRows : kFewRows))
      return PMO_FOR_BEST_ISA(Multiply)(product);
    (fixed_point ? PMO_FOR_BEST_ISA(MultiplyFixedPoint) : PMO_FOR_BEST_ISA(MultiplyFewRows))(product);
  });
}

void Stages::ForEachProduct(const Wave& wave, Rows left, const ExpertWeights& weights, bool transposed, Rows sums,
                            const std::function<void(const Product&, int)>& body) const {
  const std::vector<Share> shares = ShareOut(wave, transposed ? weights.rows : weights.columns);
  ParallelFor(shares.size(), [&](int64_t task, int thread) {
    const Share& share = shares[task];
    body({left.From(share.first_row), share.rows, MatrixOf(weights, in_.dtype, share.expert, transposed),
          share.first_column, share.width, sums.From(share.first_row, share.first_column), false, Workspace(thread)},
         share.first_row);
  });
}

void Stages::Combine(const Wave& wave, Rows rows, const void* bias, const float* weights, int64_t first_token,
                     Rows totals) const {
  const int64_t width = in_.hidden();
  const int owners = std::min<int64_t>(ThreadCount(), CeilDiv(wave.rows * width, kElementsPerTask));
  const auto add = PMO_FOR_BEST_ISA(AddRow);
  ParallelFor(owners, [&](int64_t owner, int) {
    for (const Segment& segment : wave.segments) {
      for (int row = segment.first_row; row < segment.first_row + segment.rows; ++row) {
        const int64_t pair = wave.pairs[row], token = pair / in_.top_k;
        if (token % owners != owner) continue;
        if (bias) add(RowsOf(bias, in_.dtype, width).From(segment.expert), width, 1, rows.Row<float>(row));
        add(rows.From(row), width, weights ? weights[pair] : 1, totals.Row<float>(token - first_token));
      }
    }
  });
}

Totals::Totals(const Stages& stages, Rows tensor, int64_t rows)
    : tensor_(tensor),
      buffer_(tensor.data && tensor.dtype != DType::kFloat32 ? stages.Buffer(DType::kFloat32, rows, tensor.stride)
                                                             : Rows{}) {}

Rows Totals::Open(int64_t begin, int64_t end) const {
  if (!tensor_.data) return {};
  const Rows sums = buffer_.data ? buffer_ : tensor_.From(begin);
  ForEachRowRange(end - begin, tensor_.stride,
                  [&](int64_t first, int64_t last) { std::fill(sums.Row<float>(first), sums.Row<float>(last), 0.f); });
  return sums;
}

void Totals::Close(int64_t begin, int64_t end) const {
  if (!buffer_.data) return;
  ForEachRowRange(end - begin, tensor_.stride, [&](int64_t first, int64_t last) {
    for (int64_t row = first; row < last; ++row) {
      PMO_FOR_BEST_ISA(CopyRow)(buffer_.From(row), tensor_.stride, tensor_.From(begin + row));
    }
  });
}

}  // namespace pmo::cpu
