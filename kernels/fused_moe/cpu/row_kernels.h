// The work between the products, one row at a time. Each Rows argument stands for its first row.
#pragma once

#include "kernels/fused_moe/cpu/gemm/product.h"
#include "kernels/fused_moe/fused_moe.h"

namespace pmo::cpu {

struct ActivationGradRow {
  Rows preactivation;
  const float* upstream;  // the activation's gradient, not yet weighted; null if only weighted_activation is wanted
  float weight;
  Rows weighted_activation, preactivation_grad;  // operands; the data of either may be null
};

}  // namespace pmo::cpu

namespace pmo {
// clang-format off
PMO_DECLARE_FOR_EACH_ISA(
  void CopyRow(cpu::Rows from, int64_t count, cpu::Rows to);
  // sums += factor * from
  void AddRow(cpu::Rows from, int64_t count, float factor, float* sums);
  // sums += a * (b - offset), where the data of `offset` may be null
  void AddProducts(cpu::Rows a, cpu::Rows b, cpu::Rows offset, int64_t count, float* sums);
  float DotRows(cpu::Rows a, cpu::Rows b, int64_t count);
  void ActivateRow(const MoeInputs& in, const float* preactivation, cpu::Rows activation);
  // Returns <upstream, activation>.
  float ActivateRowGrad(const MoeInputs& in, const cpu::ActivationGradRow& row);
)
// clang-format on
}  // namespace pmo
