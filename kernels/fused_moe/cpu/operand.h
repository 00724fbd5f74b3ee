// A wave's rows as the left operand of a forward product: floats, or levels and scales for 8-bit weights.
#pragma once

#include "kernels/fused_moe/cpu/gemm/eight_bit.h"
#include "kernels/fused_moe/cpu/waves.h"

namespace pmo::cpu {

class Operand {
 public:
  Operand(const MoeInputs& in, const Stages& stages, const ExpertWeights& weights, const Device& device);

  // Fills each row with its token.
  void Gather(const Wave& wave) const;
  // Fills one row with the activation of `preactivation`.
  void Activate(int64_t row, int expert, const float* preactivation) const;
  // sums[row] = this[row] @ weights[the row's expert]
  void Project(const Wave& wave, Rows sums) const;

 private:
  LevelRow Levels(int64_t row) const {
    return {weights_.format, weights_.rows, bytes_, rows_.From(row), scales_ + row};
  }

  const MoeInputs& in_;
  const Stages& stages_;
  const ExpertWeights& weights_;
  bool bytes_;
  Rows rows_;
  RowScale* scales_ = nullptr;
  Rows rounded_{};  // the activation in the layer's dtype, before it is quantised
};

}  // namespace pmo::cpu
