#include "kernels/activations/functions.h"
#include "kernels/attention/attention.h"

namespace pmo::PMO_ISA {

// Rows are padded to whole vectors.
void Softmax(float* scores, int64_t first, int64_t end, int64_t count, float sink) {
  constexpr float kHidden = -__builtin_inff();
  for (int64_t i = 0; i < first; ++i) scores[i] = kHidden;
  for (int64_t i = end; i < RoundUp(count, kLanes); ++i) scores[i] = kHidden;
  Floats peaks = Broadcast(sink), sums{};
  for (int64_t i = 0; i < count; i += kLanes) peaks = Max(peaks, Load(scores + i));
  float highest = sink;
  for (int lane = 0; lane < kLanes; ++lane) highest = peaks[lane] > highest ? peaks[lane] : highest;
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats gaps = Load(scores + i) - highest;
    const Floats shares = gaps < -50.f ? Floats{} : ExpOfNegative(gaps);  // subnormal products are slow
    Store(scores + i, shares);
    sums += shares;
  }
  const float factor = 1 / (Sum(sums) + __builtin_expf(sink - highest));
  for (int64_t i = 0; i < count; i += kLanes) Store(scores + i, Load(scores + i) * factor);
}

void SoftmaxGrad(const float* probabilities, float* gradient, int64_t count) {
  Floats sums{};
  for (int64_t i = 0; i < count; i += kLanes) sums += Load(probabilities + i) * Load(gradient + i, count - i);
  const float mean = Sum(sums);
  for (int64_t i = 0; i < count; i += kLanes) {
    Store(gradient + i, Load(probabilities + i) * (Load(gradient + i, count - i) - mean));
  }
}

}  // namespace pmo::PMO_ISA
