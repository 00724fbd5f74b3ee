// The small steps between a whole model's products, on the CPU. Each product empties the processor's caches, after
// which the thirty operators of Paddle's that these replace take longer than the products themselves.
#pragma once

#include "kernels/fused_moe/cpu/gemm/product.h"

namespace pmo {

// One new token of each sequence. Every array is contiguous.
struct AttentionStep {
  const float* qkv;         // [batch, heads + 2 * kv_heads, width]
  const float* cosines;     // [width]
  const float* sines;       // [width]
  const int32_t* partners;  // [width]: the channel that each one turns with
  const float* sinks;       // [heads], or null
  float* keys;              // [batch, kv_heads, slots, width]
  float* values;            // likewise
  float* out;               // [batch, heads, width]
  int64_t heads, kv_heads, slots, width;
  int64_t first, slot;  // the token goes into `slot`, and sees the slots from `first` to that one
};

// clang-format off
PMO_DECLARE_FOR_EACH_ISA(
  // out = x / sqrt(mean(x * x) + epsilon) * weight, for each row.
  void NormalizeRows(const float* x, const float* weight, float epsilon, int64_t rows, int64_t width, cpu::Rows out);

  // out = x + update * scale, where `update` is one row.
  void AddScaled(const float* x, cpu::Rows update, float scale, int64_t count, float* out);

  // One key head of one sequence, with the query heads that share it. `scratch` holds width + slots floats.
  void AttendGroup(const AttentionStep& step, int64_t sequence, int64_t kv_head, float* scratch);
)
// clang-format on

}  // namespace pmo
