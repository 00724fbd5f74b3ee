// For the ops of the encoders.
#pragma once

#include "kernels/common/paddle/checks.h"
#include "kernels/formats/table.h"

namespace pmo {

// The `metric` of quantize.h for weights [..., K, N]. It may be absent.
inline Tensor CheckedMetric(const OptionalTensor& given, const Tensor& w) {
  const Tensor metric = OrAbsent(given);
  if (Present(metric)) {
    const int64_t rows = w.shape().end()[-2];
    RequireShape(metric, "metric", {rows / kGroupRows, rows, kGroupRows}, "that is [K / 64, K, 64]");
    Require(metric.dtype() == paddle::DataType::FLOAT32, "metric is ", metric.dtype(), " but must be float32");
    RequireSamePlace(metric, "metric", w, "w");
  }
  return metric;
}

}  // namespace pmo
