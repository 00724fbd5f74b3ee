#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/common/threads.h"
#include "kernels/fused_moe/fused_moe.h"

namespace pmo::cpu {
namespace {

void DecodeGroup(const ExpertWeights& w, int64_t expert, int64_t group, int64_t column, float* rows) {
  const QuantizedLayout layout = w.layout();
  const uint8_t* base = static_cast<const uint8_t*>(w.data) + expert * layout.expert_bytes;
  const int64_t tile = column / kStripColumns * layout.groups + group, lane = column % kStripColumns;
  const uint8_t* tail = base + layout.tails_offset + tile * layout.tail_bytes;
  const float* scales = reinterpret_cast<const float*>(base + layout.columns_offset) + column;
  uint8_t bytes[22];
  for (int i = 0; i < layout.words_per_group; ++i) {
    std::memcpy(bytes + 4 * i, base + layout.words_offset + ((tile * layout.words_per_group + i) * 32 + lane) * 4, 4);
  }
  if (w.format == Format::kWint2) {
    const bool permuted = reinterpret_cast<const QuantizedHeader*>(base)->permuted;
    const float step = (tail[lane / 2] >> lane % 2 * 4 & 15) * scales[0];
    for (int p = 0; p < kGroupRows; ++p) {
      const volatile float product = bytes[p / 4] * scales[layout.strips * 32];
      const int code = std::floor(product + scales[layout.strips * 64] + 0.5f);
      rows[permuted ? PermutedRow(p) : p] = ((code >> (9 - p % 4 * 3) & 63) - 32) * step;
    }
  } else if (w.format == Format::kWint2_5) {
    const auto word = [&](int i) { return bytes[2 * i] | bytes[2 * i + 1] << 8; };
    constexpr int kShifts[] = {13, 11, 9, 6, 4, 2, 0};
    const float step = (word(9) & 8191) * scales[0];
    for (int r = 0; r < kGroupRows; ++r) rows[r] = ((word(r / 7) >> kShifts[r % 7] & 7) - 4) * step;
  } else {
    std::memcpy(bytes + 20, tail + 2 * lane, 2);
    const float step = (bytes[21] & 15) * scales[0];
    for (int r = 0; r < kGroupRows; ++r) rows[r] = ((bytes[r / 3] >> (4 - r % 3 * 2) & 15) - 8) * step;
  }
}

template <typename T>
std::vector<float> Affine(const std::vector<float>& x, const ExpertWeights& w, const void* bias, int64_t expert) {
  std::vector<float> y(w.columns);
  for (int64_t n = 0; bias && n < w.columns; ++n) y[n] = float(static_cast<const T*>(bias)[expert * w.columns + n]);
  for (int64_t k = 0; k < w.rows; k += w.quantized() ? kGroupRows : 1) {
    if (w.quantized()) {
      for (int64_t n = 0; n < w.columns; ++n) {
        float rows[kGroupRows];
        DecodeGroup(w, expert, k / kGroupRows, n, rows);
        for (int r = 0; r < kGroupRows; ++r) y[n] += x[k + r] * rows[r];
      }
    } else {
      const T* row = static_cast<const T*>(w.data) + (expert * w.rows + k) * w.columns;
      for (int64_t n = 0; n < w.columns; ++n) y[n] += x[k] * float(row[n]);
    }
  }
  return y;
}

float Activate(Activation activation, float gate, float up) {
  switch (activation) {
    case Activation::kSilu:
      return up * gate / (1 + std::exp(-gate));
    case Activation::kGelu:
      return up * gate / 2 * std::erfc(-gate * 0.70710678f);
    case Activation::kGeluTanh:
      return up * gate / (1 + std::exp(-1.59576912f * gate * (1 + 0.044715f * gate * gate)));
    case Activation::kRelu:
      return up * std::max(gate, 0.f);
    default:
      gate = std::min(gate, 7.f);
      return (std::clamp(up, -7.f, 7.f) + 1) * gate / (1 + std::exp(-1.702f * gate));
  }
}

template <typename T>
void RunToken(const MoeInputs& in, const MoeOutputs& out, int64_t token) {
  std::vector<float> x(in.hidden()), y(in.hidden()), h(in.intermediate());
  for (int64_t i = 0; i < in.hidden(); ++i) x[i] = float(static_cast<const T*>(in.x)[token * in.hidden() + i]);
  for (int64_t pair = token * in.top_k; pair < (token + 1) * in.top_k; ++pair) {
    const int64_t expert =
        in.wide_ids ? static_cast<const int64_t*>(in.topk_ids)[pair] : static_cast<const int32_t*>(in.topk_ids)[pair];
    if (expert < 0 || expert >= in.experts) continue;
    const std::vector<float> z = Affine<T>(x, in.w1, in.b1, expert);
    for (size_t i = 0; out.preactivation && i < z.size(); ++i) {
      static_cast<T*>(out.preactivation)[pair * z.size() + i] = T(z[i]);
    }
    for (size_t i = 0; i < h.size(); ++i) h[i] = Activate(in.activation, z[i], in.gated() ? z[h.size() + i] : 1);
    const std::vector<float> result = Affine<T>(h, in.w2, in.b2, expert);
    for (int64_t i = 0; i < in.hidden(); ++i) y[i] += in.topk_weights[pair] * result[i];
  }
  for (int64_t i = 0; i < in.hidden(); ++i) static_cast<T*>(out.y)[token * in.hidden() + i] = T(y[i]);
}

}  // namespace

void FusedMoe(const MoeInputs& in, const MoeOutputs& out, const Device&) {
  VisitFloat(in.dtype, [&](auto type) {
    ParallelFor(in.tokens, [&](int64_t token, int) { RunToken<decltype(type)>(in, out, token); });
  });
}

}  // namespace pmo::cpu
