// Causal softmax attention for many tokens, in float32 on the CPU. It takes a block of queries at a time, so it never
// holds all the scores, and it skips the keys that a block cannot see.
#pragma once

#include "kernels/common/base/device.h"
#include "kernels/common/cpu/isa.h"

namespace pmo {

// Every array is contiguous. Neighbouring query heads share a key head.
struct AttentionInputs {
  const float* q;      // [batch, heads, tokens, width]
  const float* k;      // [batch, kv_heads, slots, width]
  const float* v;      // [batch, kv_heads, slots, value_width]
  const float* sinks;  // [heads], or null: one more score, which has no value
  int64_t batch, heads, kv_heads, tokens, slots, width, value_width;
  int64_t first_slot;  // that of the first token
  int64_t window;      // a token sees so many slots, its own the last
};

struct AttentionGradients {
  const float* y_grad;  // [batch, tokens, heads, value_width]
  float *q, *k, *v;
};

// clang-format off
PMO_DECLARE_FOR_EACH_ISA(
  // Turns scores[first:end] into probabilities, and the rest of scores[:count] into zeros.
  void Softmax(float* scores, int64_t first, int64_t end, int64_t count, float sink);
  // Turns the probabilities' gradient into the scores'.
  void SoftmaxGrad(const float* probabilities, float* gradient, int64_t count);
)
// clang-format on

namespace cpu {
// y is [batch, tokens, heads, value_width].
void Attention(const AttentionInputs& in, float* y, const Device& device);
void AttentionGrad(const AttentionInputs& in, const AttentionGradients& gradients, const Device& device);
}  // namespace cpu

}  // namespace pmo
