// The fused layer, as its CPU and GPU kernels see it. A pair is a token's choice of one expert, numbered
// token * top_k + slot:
//
//   y[token] = sum over slots of topk_weights[pair] * (activate(x[token] @ w1[e] + b1[e]) @ w2[e] + b2[e])
//
// A pair whose id is outside [0, experts) adds nothing, whatever its weight.
//
// Before a product with eight_bit() weights, each row v is quantised in float32: s = max|v| / 127 (fp8: 448), and
// q = v / s rounded to nearest even. A zero row has s = 0 and q = 0; one with NaN or Inf makes its token's result NaN.
// The second product's v is the activation rounded to `dtype`, times smooth_scale. Gradients pass straight through q.
#pragma once

#include <algorithm>

#include "kernels/activations/table.h"
#include "kernels/common/base/device.h"
#include "kernels/common/base/dtype.h"
#include "kernels/formats/layout.h"

namespace pmo {

// One [rows, columns] matrix per expert: row-major in the tokens' dtype, or laid out as formats/layout.h says.
struct ExpertWeights {
  const void* data;
  Format format;
  int64_t rows, columns;

  bool quantized() const { return format != Format::kPlain; }
  bool eight_bit() const { return IsEightBit(format); }
  QuantizedLayout layout() const { return {format, rows, columns}; }
};

// Low-rank factors that stand for w + adapter_scale * a @ b. They meet a product's input before it is smoothed or
// quantised.
struct Adapter {
  const float *a, *b;  // [experts, w.rows, rank], [experts, rank, w.columns]
  int rank;
};

// All sizes are positive: the op answers empty calls itself.
struct MoeInputs {
  DType dtype;                // of x, y, the biases and plain weights
  const void* x;              // [tokens, hidden]
  const float* x_scale;       // [tokens], or null. If given, x is already quantised, to the 8-bit type of w1.
  const float* smooth_scale;  // [experts, intermediate], or null. Only with an eight_bit() w2.
  ExpertWeights w1, w2;       // [hidden, intermediate or twice that, gate first], [intermediate, hidden]
  const void *b1, *b2;        // [experts, w1.columns], [experts, hidden]; each may be null
  const float* topk_weights;  // [tokens, top_k]
  const void* topk_ids;       // [tokens, top_k]
  bool wide_ids;              // int64, not int32
  int64_t tokens;
  int experts, top_k;
  Activation activation;
  int all_experts;      // over which the router spread the pairs, for choosing tiles: topk_ids is already local
  Adapter adapters[2];  // of w1 and of w2: both or neither, and neither with x_scale
  float adapter_scale;

  int64_t hidden() const { return w1.rows; }
  int64_t intermediate() const { return w2.rows; }
  int64_t pairs() const { return tokens * top_k; }
  bool gated() const { return w1.columns != w2.rows; }
  const ExpertWeights& WeightsOf(int product) const { return product ? w2 : w1; }
  bool adapted() const { return adapters[0].rank > 0; }
  int64_t largest_rank() const { return std::max(adapters[0].rank, adapters[1].rank); }
  int64_t low_rank_floats() const { return pairs() * (adapters[0].rank + adapters[1].rank); }
  // One product's part of MoeOutputs::lows, or null.
  template <typename Float>
  Float* LowsOf(int product, Float* lows) const {
    return lows ? lows + product * pairs() * adapters[0].rank : nullptr;
  }
};

struct MoeOutputs {
  void* y;  // [tokens, hidden]; every element is written
  // [pairs, w1.columns], b1 included, kept for the gradient; or null. A GPU keeps the rows sorted by expert. Pairs with
  // no expert leave rows unwritten.
  void* preactivation;
  // With adapters, kept beside it and in its order: adapter_scale * input @ a, as [pairs, rank] for each product in
  // turn.
  float* lows = nullptr;
  bool adds_to_y = false;
};

// Only x, the routing and what MoeOutputs names are kept from the forward pass: with u = y_grad[token] @ w2[e]^T, a
// routing weight's gradient is <u, activation> + <y_grad[token], b2[e]>.
//
// Each gradient has the shape and dtype of its input. A null one is not wanted and costs nothing; those of quantised
// weights are always null. Every element of a wanted one is written: zero for an expert with no tokens and for a pair
// with no expert. Where a derivative jumps it is as in PyTorch: 0 for relu at 0, and 1 for a clamp at its limit.
struct MoeGradients {
  const void* y_grad;         // [tokens, hidden]
  const void* preactivation;  // as MoeOutputs has it
  void *x, *w1, *w2, *b1, *b2;
  float* topk_weights;
  // [experts, columns], on the CPU only: the gradient of the logarithm of a factor on each column of w1 and of w2. Both
  // or neither are wanted, and only with x's.
  float *w1_columns = nullptr, *w2_columns = nullptr;
  const float* lows = nullptr;  // as MoeOutputs has them
  struct {
    float *a, *b;
  } adapters[2] = {};
  bool adds_to_x = false;

  bool of_adapters() const { return adapters[0].a || adapters[0].b || adapters[1].a || adapters[1].b; }
  bool through_activation() const { return x || w1 || b1 || of_adapters(); }
};

using MoeForward = void(const MoeInputs& in, const MoeOutputs& out, const Device& device);
using MoeBackward = void(const MoeInputs& in, const MoeGradients& gradients, const Device& device);

namespace cpu {
MoeForward FusedMoe;
MoeBackward FusedMoeGrad;
}  // namespace cpu
namespace gpu {
MoeForward FusedMoe;
MoeBackward FusedMoeGrad;
}  // namespace gpu

}  // namespace pmo
