#include "kernels/fused_moe/router.h"

#include <algorithm>

#include "kernels/fused_moe/cpu/row_kernels.h"
#include "kernels/fused_moe/cpu/waves.h"
#include "kernels/linear/linear.h"

namespace pmo::cpu {
namespace {

constexpr int64_t kChunkTokens = 2048;  // that are held in float32 at once

// Calls body(first token, tokens, room for them in float32, a device whose scratch lasts for that call).
template <typename Body>
void ForEachChunk(const RouterInputs& in, const Device& device, Body body) {
  float* const room = device.Scratch<float>(std::min(kChunkTokens, in.tokens) * in.hidden);
  for (int64_t first = 0; first < in.tokens; first += kChunkTokens) {
    body(first, std::min(kChunkTokens, in.tokens - first), RowsOf(room, DType::kFloat32, in.hidden), Device(device));
  }
}

void CopyRows(Rows from, int64_t rows, Rows to) {
  ForEachRowRange(rows, from.stride, [&](int64_t begin, int64_t end) {
    PMO_FOR_BEST_ISA(CopyRow)(from.From(begin), (end - begin) * from.stride, to.From(begin));
  });
}

Matrix WeightOf(const RouterInputs& in, bool transposed) {
  return {RowsOf(in.weight, in.weight_dtype, in.experts), Format::kPlain, transposed ? in.experts : in.hidden,
          transposed ? in.hidden : in.experts, transposed};
}

float* Transposed(const float* from, int64_t rows, int64_t columns, const Device& device) {
  float* const to = device.Scratch<float>(rows * columns);
  ForEachRowRange(rows, columns, [&](int64_t begin, int64_t end) {
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t row = begin; row < end; ++row) to[column * rows + row] = from[row * columns + column];
    }
  });
  return to;
}

void TokensGradient(const RouterInputs& in, const RouterGradients& gradients, const Device& device) {
  ForEachChunk(in, device, [&](int64_t first, int64_t tokens, Rows sums, const Device& chunk_device) {
    const Rows out = RowsOf(gradients.x, in.dtype, in.hidden).From(first);
    Linear(gradients.logits_grad + first * in.experts, tokens, WeightOf(in, true), sums.Row<float>(0), chunk_device);
    if (gradients.adds_to_x) PMO_FOR_BEST_ISA(AddRow)(out, tokens * in.hidden, 1, sums.Row<float>(0));
    CopyRows(sums, tokens, out);
  });
}

// As its transpose, so that the tokens are the right operand, which may have any dtype.
void WeightGradient(const RouterInputs& in, const RouterGradients& gradients, const Device& device) {
  float* const sums = device.Scratch<float>(in.experts * in.hidden);
  Linear(Transposed(gradients.logits_grad, in.tokens, in.experts, device), in.experts,
         {RowsOf(in.x, in.dtype, in.hidden), Format::kPlain, in.tokens, in.hidden, false}, sums, device);
  CopyRows(RowsOf(Transposed(sums, in.experts, in.hidden, device), DType::kFloat32, in.experts), in.hidden,
           RowsOf(gradients.weight, in.weight_dtype, in.experts));
}

void BiasGradient(const RouterInputs& in, const RouterGradients& gradients) {
  std::vector<double> sums(in.experts);
  for (int64_t token = 0; token < in.tokens; ++token) {
    for (int expert = 0; expert < in.experts; ++expert)
      sums[expert] += gradients.logits_grad[token * in.experts + expert];
  }
  const std::vector<float> rounded(sums.begin(), sums.end());
  CopyRows(RowsOf(rounded.data(), DType::kFloat32, in.experts), 1, RowsOf(gradients.bias, in.weight_dtype, in.experts));
}

}  // namespace

void Logits(const RouterInputs& in, float* logits, const Device& device) {
  ForEachChunk(in, device, [&](int64_t first, int64_t tokens, Rows widened, const Device& chunk_device) {
    CopyRows(RowsOf(in.x, in.dtype, in.hidden).From(first), tokens, widened);
    Linear(widened.Row<float>(0), tokens, WeightOf(in, false), logits + first * in.experts, chunk_device);
  });
  for (int64_t token = 0; in.bias && token < in.tokens; ++token) {
    PMO_FOR_BEST_ISA(AddRow)(RowsOf(in.bias, in.weight_dtype, in.experts), in.experts, 1, logits + token * in.experts);
  }
}

void LogitsGrad(const RouterInputs& in, const RouterGradients& gradients, const Device& device) {
  if (gradients.x) TokensGradient(in, gradients, device);
  if (gradients.weight) WeightGradient(in, gradients, device);
  if (gradients.bias) BiasGradient(in, gradients);
}

}  // namespace pmo::cpu
