// Sums left^T @ right over each expert's rows into a [experts, rows, columns] tensor.
#pragma once

#include "kernels/fused_moe/cpu/waves.h"

namespace pmo::cpu {

class WeightGradient {
 public:
  // Zeroes the experts that have no pairs. Does nothing if `gradient` is null.
  WeightGradient(const MoeInputs& in, const Stages& stages, const ExpertWeights& weights, void* gradient);

  void Add(const Wave& wave, Rows left, Rows right) const;

 private:
  // Adds to `rows` rows of the segment's expert.
  void AddRows(const Segment& segment, int64_t first_row, int rows, Rows left, Rows right, int thread) const;

  const Stages& stages_;
  Rows gradient_;
  int64_t rows_;
  bool streams_ = false;
  Rows transposed_{}, sums_{};  // a row for each thread
  Rows carried_{};              // from wave to wave, for the one expert that is cut
};

}  // namespace pmo::cpu
