#include "kernels/fused_moe/cpu/operand.h"

#include "kernels/fused_moe/cpu/row_kernels.h"

namespace pmo::cpu {

Operand::Operand(const MoeInputs& in, const Stages& stages, const ExpertWeights& weights, const Device& device)
    : in_(in), stages_(stages), weights_(weights), bytes_(HasByteLevels(weights.format, weights.rows)) {
  if (!weights.eight_bit()) {
    rows_ = stages.Operand(weights.rows);
    return;
  }
  // bfloat16 holds every level exactly, so it serves whatever the layer's dtype.
  const DType dtype = !bytes_ && HasBFloat16Dot() ? DType::kBFloat16 : DType::kFloat32;
  rows_ = stages.Buffer(dtype, stages.wave_rows(), bytes_ ? weights.rows / 4 : weights.rows);
  scales_ = device.Scratch<RowScale>(stages.wave_rows());
  if (&weights == &in.w2) rounded_ = stages.Buffer(in.dtype, stages.wave_rows(), weights.rows);
}

void Operand::Gather(const Wave& wave) const {
  if (!scales_) return stages_.Gather(wave, in_.x, rows_);
  const int64_t width = in_.hidden();
  ForEachRow(wave, width, [&](int64_t row) {
    const int64_t token = wave.pairs[row] / in_.top_k;
    if (in_.x_scale) {
      PMO_FOR_BEST_ISA(CopyLevels)(static_cast<const char*>(in_.x) + token * width, in_.x_scale[token], Levels(row));
    } else {
      PMO_FOR_BEST_ISA(QuantizeRow)(RowsOf(in_.x, in_.dtype, width).From(token), nullptr, Levels(row));
    }
  });
}

void Operand::Activate(int64_t row, int expert, const float* preactivation) const {
  PMO_FOR_BEST_ISA(ActivateRow)(in_, preactivation, (scales_ ? rounded_ : rows_).From(row));
  if (scales_) PMO_FOR_BEST_ISA(QuantizeRow)(rounded_.From(row), SmoothScaleOf(in_, expert), Levels(row));
}

void Operand::Project(const Wave& wave, Rows sums) const {
  if (!scales_) return stages_.Project(wave, rows_, weights_, false, sums);
  stages_.ForEachProduct(wave, rows_, weights_, false, sums, [&](const Product& product, int first_row) {
    PMO_FOR_BEST_ISA(MultiplyLevels)(product, scales_ + first_row, bytes_);
  });
}

}  // namespace pmo::cpu
