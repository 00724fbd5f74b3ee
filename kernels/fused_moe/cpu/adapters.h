// The adapters' share of a wave's work, forward and backward. It is all in float32.
#pragma once

#include "kernels/fused_moe/cpu/gemm/thin.h"
#include "kernels/fused_moe/cpu/waves.h"

namespace pmo::cpu {

// `product` is 0 for w1's adapter and 1 for w2's.
class Adapters {
 public:
  Adapters(const MoeInputs& in, const Stages& stages, bool backward);

  // Where the caller puts what the next step takes: a product's input, or the gradient of its result.
  Rows rows() const { return rows_; }

  // From the input: adds to the product's sums, and to `lows` unless that is null.
  void Add(const Wave& wave, int product, Rows sums, float* lows) const;

  void ZeroGradients(const MoeGradients& gradients) const;
  // From the result's gradient: adds to b's gradient, and prepares the two steps below.
  void BackThroughB(const Wave& wave, int product, const MoeGradients& gradients) const;
  // Adds to the gradient of the product's input.
  void BackThroughA(const Wave& wave, int product, Rows sums) const;
  // From the input, weighted by the routing for w2: adds to a's gradient.
  void AddGradientOfA(const Wave& wave, int product, const MoeGradients& gradients) const;

 private:
  // to[row] (+)= factor * from[row] @ the row's expert's matrix, of which each has [depth, width], or the transpose.
  void Project(const Wave& wave, Rows from, const float* matrices, int64_t depth, int64_t width, bool transposed,
               float factor, Rows to, bool accumulate) const;
  // totals[expert] += left[its rows]^T @ right[its rows], of [height, width].
  void AddOuterProducts(const Wave& wave, Rows left, int64_t height, Rows right, int64_t width, float* totals) const;

  const MoeInputs& in_;
  Rows rows_{}, low_{};
  Rows transposed_{};  // room for one matrix of each thread
};

}  // namespace pmo::cpu
