#include "kernels/common/cpu/simd.h"
#include "kernels/decoding/decoding.h"

namespace pmo::PMO_ISA {
namespace {

PMO_INLINE float Dot(const float* a, const float* b, int64_t width) {
  Floats sums{};
  for (int64_t i = 0; i < width; i += kLanes) sums = MultiplyAdd(Load(a + i, width - i), Load(b + i, width - i), sums);
  return Sum(sums);
}

PMO_INLINE void Turn(const AttentionStep& step, const float* head, float* out) {
  for (int64_t i = 0; i < step.width; ++i) out[i] = head[i] * step.cosines[i] + head[step.partners[i]] * step.sines[i];
}

// Replaces each score with its exponential, up to a common factor, and returns their sum with the sink's.
PMO_INLINE float Exponentiate(float* scores, int64_t count, float sink) {
  float highest = sink;
  for (int64_t i = 0; i < count; ++i) highest = scores[i] > highest ? scores[i] : highest;
  double total = __builtin_expf(sink - highest);
  for (int64_t i = 0; i < count; ++i) {
    const float gap = scores[i] - highest;
    total += scores[i] = gap < -64 ? 0 : __builtin_expf(gap);  // subnormal products are slow
  }
  return total;
}

}  // namespace

void NormalizeRows(const float* x, const float* weight, float epsilon, int64_t rows, int64_t width, cpu::Rows out) {
  VisitFloat(out.dtype, [&](auto type) {
    for (int64_t row = 0; row < rows; ++row, x += width) {
      const float factor = 1 / __builtin_sqrtf(Dot(x, x, width) / width + epsilon);
      for (int64_t i = 0; i < width; i += kLanes) {
        Store(out.Row<decltype(type)>(row) + i, Load(x + i, width - i) * factor * Load(weight + i, width - i),
              width - i);
      }
    }
  });
}

void AddScaled(const float* x, cpu::Rows update, float scale, int64_t count, float* out) {
  VisitFloat(update.dtype, [&](auto type) {
    for (int64_t i = 0; i < count; i += kLanes) {
      const Floats scaled = Unfused(Load(update.Row<decltype(type)>(0) + i, count - i) * scale);
      Store(out + i, Load(x + i, count - i) + scaled, count - i);
    }
  });
}

void AttendGroup(const AttentionStep& step, int64_t sequence, int64_t kv_head, float* scratch) {
  const int64_t width = step.width, group = step.heads / step.kv_heads, seen = step.slot + 1 - step.first;
  const float* const heads = step.qkv + sequence * (step.heads + 2 * step.kv_heads) * width;
  const int64_t offset = ((sequence * step.kv_heads + kv_head) * step.slots + step.first) * width;
  float *const keys = step.keys + offset, *const values = step.values + offset;
  Turn(step, heads + (step.heads + kv_head) * width, keys + (seen - 1) * width);
  __builtin_memcpy(values + (seen - 1) * width, heads + (step.heads + step.kv_heads + kv_head) * width,
                   width * sizeof(float));

  float *const query = scratch, *const scores = scratch + width;
  for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
    Turn(step, heads + head * width, query);
    for (int64_t slot = 0; slot < seen; ++slot) scores[slot] = Dot(query, keys + slot * width, width);
    const float total = Exponentiate(scores, seen, step.sinks ? step.sinks[head] : -__builtin_inff());
    for (int64_t i = 0; i < width; i += kLanes) {
      Floats sums{};
      for (int64_t slot = 0; slot < seen; ++slot) {
        sums = MultiplyAdd(Broadcast(scores[slot]), Load(values + slot * width + i, width - i), sums);
      }
      Store(step.out + (sequence * step.heads + head) * width + i, sums / total, width - i);
    }
  }
}

}  // namespace pmo::PMO_ISA
