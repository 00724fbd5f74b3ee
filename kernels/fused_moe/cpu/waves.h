// Pairs are sorted by expert and handled a wave at a time, so that the buffers between the products have a fixed size
// and stay in the cache. Each stage below runs over a wave or a part of one, on the threads that are free.
#pragma once

#include <functional>
#include <vector>

#include "kernels/fused_moe/cpu/gemm/product.h"
#include "kernels/fused_moe/fused_moe.h"
#include "kernels/pairs/ids.h"

namespace pmo::cpu {

constexpr int kWaveRows = 1024;

// One expert's rows of a wave. Only an expert with more than kWaveRows pairs is cut, and each of its segments then
// comes first in its wave.
struct Segment {
  int expert, first_row, rows;
  bool first, last;  // among the expert's segments
};

// A wave, or a part of one.
struct Wave {
  std::vector<Segment> segments;
  const int64_t* pairs;  // of each row; rising within a segment
  int first_row, rows;
  int threads;  // for how many its work is cut
};

// -1 for a pair with no expert.
inline int ExpertOf(const MoeInputs& in, int64_t pair) { return ExpertAt(in.topk_ids, in.wide_ids, pair, in.experts); }

// Null if there is none.
inline const float* SmoothScaleOf(const MoeInputs& in, int expert) {
  return in.smooth_scale ? in.smooth_scale + expert * in.intermediate() : nullptr;
}

inline Rows RowsOf(const void* tensor, DType dtype, int64_t width) { return {const_cast<void*>(tensor), dtype, width}; }

// Of our own buffers: an odd number of cache lines, so that the rows of a tile fall in different cache sets.
constexpr int64_t PaddedStride(DType dtype, int64_t width) {
  return RoundUp(width, kColumnUnit) + kCacheLine / SizeOf(dtype);
}

// Calls body(begin, end) on ranges that cover [0, rows), on all threads if rows of this width make that worth it.
void ForEachRowRange(int64_t rows, int64_t width, const std::function<void(int64_t, int64_t)>& body);

// Calls body(row) on each of the wave's rows, likewise.
template <typename Body>
void ForEachRow(const Wave& wave, int64_t width, Body body) {
  ForEachRowRange(wave.rows, width, [&](int64_t begin, int64_t end) {
    for (int64_t row = wave.first_row + begin; row < wave.first_row + end; ++row) body(row);
  });
}

class Stages {
 public:
  Stages(const MoeInputs& in, const Device& device);

  // Calls body on each wave of the pairs of tokens [begin, end).
  void ForEachWave(int64_t begin, int64_t end, const std::function<void(const Wave&)>& body) const;

  // Calls body on parts that cover the wave, perhaps on several at once.
  void ForEachPart(const Wave& wave, const std::function<void(const Wave&)>& body) const;

  // Uninitialised, with rows padded as products need.
  Rows Buffer(DType dtype, int64_t rows, int64_t width) const;
  // A wave's rows: of float32 sums, or of a product's left operand.
  Rows Sums(int64_t width) const { return Buffer(DType::kFloat32, wave_rows_, width); }
  Rows Operand(int64_t width) const;

  // to[row] = tokens[the row's token]
  void Gather(const Wave& wave, const void* tokens, Rows to) const;
  // sums[row] = left[row] @ weights[the row's expert], or its transpose
  void Project(const Wave& wave, Rows left, const ExpertWeights& weights, bool transposed, Rows sums) const;
  // Calls body(product, its first row) on each share of that work.
  void ForEachProduct(const Wave& wave, Rows left, const ExpertWeights& weights, bool transposed, Rows sums,
                      const std::function<void(const Product&, int)>& body) const;
  // totals[the row's token - first_token] += (rows[row] + bias[the row's expert]) * weights[the row's pair], in the
  // order of the rows. The bias and the weights may be null.
  void Combine(const Wave& wave, Rows rows, const void* bias, const float* weights, int64_t first_token,
               Rows totals) const;

  void* Workspace(int thread) const { return workspaces_.From(thread).data; }
  int wave_rows() const { return wave_rows_; }
  DType operand_type() const { return operand_type_; }

 private:
  const MoeInputs& in_;
  const Device& device_;
  int wave_rows_;
  DType operand_type_;
  Rows workspaces_;
  int most_slices_;    // into which a product's depth is cut
  Rows slice_sums_{};  // of all slices but the first
};

// Float32 sums that end up in a tensor: the tensor itself if it is float32, else a buffer of at most `rows` rows.
class Totals {
 public:
  Totals(const Stages& stages, Rows tensor, int64_t rows);

  // Returns sums for rows [begin, end) of the tensor. They start at zero or, with `adds`, at its values.
  Rows Open(int64_t begin, int64_t end, bool adds = false) const;
  void Close(int64_t begin, int64_t end) const;

 private:
  Rows tensor_, buffer_;
};

}  // namespace pmo::cpu
