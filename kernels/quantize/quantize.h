// Encodes a [K, N] matrix as wint2, wint2.5 or wint2.75. Columns are independent of each other.
#pragma once

#include <cstdint>

#include "kernels/common/base/device.h"
#include "kernels/common/base/dtype.h"
#include "kernels/common/cpu/isa.h"
#include "kernels/formats/layout.h"

namespace pmo {

// The code words of a group: one for each row of the format's public qweight.
constexpr int CodeWords(Format format) { return format == Format::kWint2 ? 16 : format == Format::kWint2_5 ? 10 : 22; }

struct QuantizeArgs {
  Format format;
  DType dtype;
  int64_t rows, columns;
  const void* weights;  // [K, N], finite
  // Null, or the metric of the error e = weights - decoded as [K / 64, K, 64], where [g, i, j] is F[i, 64 * g + j]:
  //   error = sum over j of F[j, j] * (e[j] + sum over i < j of F[i, j] * e[i])^2
  const float* metric;
  int32_t* words;         // [K / 64, CodeWords, N]; where L belongs in the last word, those bits are 0
  int32_t* group_scales;  // [K / 64, N]: L
  float* column_values;   // [3, N]: super_scale, which is exact in bfloat16; wint2's code_scale and code_zp
};

struct StackedQuantizeArgs {
  Format format;
  DType dtype;
  bool permuted;  // wint2's k_order
  int64_t experts, rows, columns;
  const void* weights;  // [E, K, N]
  uint8_t* stored;      // [E, expert_bytes], as formats/layout.h says
  int32_t* not_finite;  // [E]: 1 where an expert has such a weight, and so meaningless bytes
};

// Encodes the columns from `first` on that fill one vector.
// clang-format off
PMO_DECLARE_FOR_EACH_ISA(
  int EncoderColumns();
  void EncodeColumns(const QuantizeArgs& args, int64_t first);
  // In args.metric. `scratch` holds 2K aligned vectors.
  void EncodeColumnsWithFeedback(const QuantizeArgs& args, int64_t first, void* scratch);
)
// clang-format on

namespace cpu {
void Quantize(const QuantizeArgs& args, const Device& device);
}
namespace gpu {
void Quantize(const StackedQuantizeArgs& args, const Device& device);
}

}  // namespace pmo
