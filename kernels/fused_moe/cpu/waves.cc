#include "kernels/fused_moe/cpu/waves.h"

#include <algorithm>
#include <numeric>

#include "kernels/common/cpu/huge_pages.h"
#include "kernels/common/cpu/threads.h"
#include "kernels/fused_moe/cpu/row_kernels.h"
#include "kernels/fused_moe/cpu/shares.h"

namespace pmo::cpu {
namespace {

constexpr int64_t kElementsPerTask = 16384;
// A call with few pairs has too few products to keep threads evenly busy, and narrow shares of a plain matrix read
// memory badly. So their depth is cut, into about this many slices in all.
constexpr int kSlicesPerCall = 32, kLeastSliceDepth = 128;

Rows RowsOfExpert(const ExpertWeights& weights, DType dtype, int64_t expert) {
  const int64_t bytes =
      weights.quantized() ? weights.layout().expert_bytes : weights.rows * weights.columns * SizeOf(dtype);
  return RowsOf(static_cast<const char*>(weights.data) + expert * bytes, dtype, weights.columns);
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
      workspaces_(Buffer(DType::kFloat32, ThreadCount(), kProductWorkspaceBytes / sizeof(float))),
      most_slices_(std::max(kSlicesPerCall / wave_rows_, 1)) {
  if (most_slices_ > 1 && !(in.w1.quantized() && in.w2.quantized())) {
    slice_sums_ = Buffer(DType::kFloat32, (most_slices_ - 1) * wave_rows_, std::max(in.w1.columns, in.hidden()));
  }
}

void Stages::ForEachWave(int64_t begin, int64_t end, const std::function<void(const Wave&)>& body) const {
  // A counting sort, in which pairs with no expert come first.
  std::vector<int64_t> next(in_.experts + 2), pairs((end - begin) * in_.top_k);
  for (int64_t pair = begin * in_.top_k; pair < end * in_.top_k; ++pair) ++next[ExpertOf(in_, pair) + 2];
  std::partial_sum(next.begin(), next.end(), next.begin());
  for (int64_t pair = begin * in_.top_k; pair < end * in_.top_k; ++pair) pairs[next[ExpertOf(in_, pair) + 1]++] = pair;

  Wave wave{{}, pairs.data() + next[0], 0, 0, ThreadCount()};
  for (int expert = 0; expert < in_.experts; ++expert) {
    const int64_t count = next[expert + 1] - next[expert];
    for (int64_t done = 0; done < count; done += kWaveRows) {
      const int rows = std::min<int64_t>(kWaveRows, count - done);
      if (wave.rows + rows > kWaveRows) {
        body(wave);
        wave = {{}, wave.pairs + wave.rows, 0, 0, wave.threads};
      }
      wave.segments.push_back({expert, wave.rows, rows, done == 0, done + rows == count});
      wave.rows += rows;
    }
  }
  if (wave.rows > 0) body(wave);
}

// With an expert for each thread, a thread takes its expert through every stage. The rows then stay in its cache, and
// its pauses between products stay short: after a millisecond's pause, a core takes several to regain its full rate.
void Stages::ForEachPart(const Wave& wave, const std::function<void(const Wave&)>& body) const {
  if (static_cast<int>(wave.segments.size()) < wave.threads || most_slices_ > 1) return body(wave);
  std::vector<Segment> segments = wave.segments;
  std::sort(segments.begin(), segments.end(), [](const Segment& a, const Segment& b) { return a.rows > b.rows; });
  std::vector<Wave> parts;
  int64_t later_cost = 0;
  for (const Segment& segment : segments) later_cost += CostOfRows(segment.rows);
  for (const Segment& segment : segments) {
    later_cost -= CostOfRows(segment.rows);
    const bool others_stay_busy = later_cost >= (wave.threads - 1.25) * CostOfRows(segment.rows);
    parts.push_back({{segment}, wave.pairs, segment.first_row, segment.rows, others_stay_busy ? 1 : wave.threads});
  }
  NestedParallelFor(parts.size(), [&](int64_t part) { body(parts[part]); });
}

Rows Stages::Buffer(DType dtype, int64_t rows, int64_t width) const {
  const int64_t stride = PaddedStride(dtype, width), bytes = rows * stride * SizeOf(dtype);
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
  ForEachRow(wave, in_.hidden(), [&](int64_t row) {
    PMO_FOR_BEST_ISA(CopyRow)(from.From(wave.pairs[row] / in_.top_k), in_.hidden(), to.From(row));
  });
}

void Stages::Project(const Wave& wave, Rows left, const ExpertWeights& weights, bool transposed, Rows sums) const {
  const bool fixed_point = weights.quantized() && in_.dtype != DType::kFloat32;
  const int few = fixed_point ? kFixedPointRows : weights.quantized() ? kFewRows : kFewPlainRows;
  ForEachProduct(wave, left, weights, transposed, sums, [&](const Product& product, int) {
    if (transposed || product.rows > few) return PMO_FOR_BEST_ISA(Multiply)(product);
    (fixed_point ? PMO_FOR_BEST_ISA(MultiplyFixedPoint) : PMO_FOR_BEST_ISA(MultiplyFewRows))(product);
  });
}

void Stages::ForEachProduct(const Wave& wave, Rows left, const ExpertWeights& weights, bool transposed, Rows sums,
                            const std::function<void(const Product&, int)>& body) const {
  const bool by_row = !weights.quantized() && !transposed;
  const int64_t depth = transposed ? weights.columns : weights.rows,
                columns = transposed ? weights.rows : weights.columns;
  const int64_t slice_depth = by_row ? RoundUp(CeilDiv(depth, most_slices_), kLeastSliceDepth) : depth;
  const int slices = CeilDiv(depth, slice_depth);
  const auto sums_of = [&](int slice) { return slice ? slice_sums_.From((slice - 1) * wave.rows) : sums; };
  const std::vector<Share> shares = ShareOut(wave, slices, columns, by_row ? SizeOf(in_.dtype) : 0);
  ParallelFor(shares.size(), [&](int64_t task, int thread) {
    const Share& share = shares[task];
    const int64_t first = share.slice * slice_depth;
    const Matrix right{RowsOfExpert(weights, in_.dtype, share.expert).From(first), weights.format,
                       std::min(slice_depth, depth - first), columns, transposed};
    body({left.From(share.first_row, first), share.rows, right, share.first_column, share.width,
          sums_of(share.slice).From(share.first_row, share.first_column), false, Workspace(thread)},
         share.first_row);
  });
  if (slices == 1) return;
  ForEachRow(wave, slices * columns, [&](int64_t row) {
    for (int slice = 1; slice < slices; ++slice) {
      PMO_FOR_BEST_ISA(AddRow)(sums_of(slice).From(row), columns, 1, sums.Row<float>(row));
    }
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

Rows Totals::Open(int64_t begin, int64_t end, bool adds) const {
  if (!tensor_.data) return {};
  const Rows sums = buffer_.data ? buffer_ : tensor_.From(begin);
  ForEachRowRange(end - begin, tensor_.stride, [&](int64_t first, int64_t last) {
    if (!adds) return std::fill(sums.Row<float>(first), sums.Row<float>(last), 0.f);
    for (int64_t row = first; row < last && buffer_.data; ++row) {
      PMO_FOR_BEST_ISA(CopyRow)(tensor_.From(begin + row), tensor_.stride, buffer_.From(row));
    }
  });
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
