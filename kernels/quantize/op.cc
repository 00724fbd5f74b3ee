// The op pmo_quantize: a piece of one expert, on the CPU. It runs eagerly and is never part of an exported graph.
#include "kernels/common/paddle/checks.h"
#include "kernels/quantize/metric_check.h"
#include "kernels/quantize/quantize.h"

namespace pmo {
namespace {

std::vector<Tensor> Forward(const Tensor& w, const OptionalTensor& given_metric, int format_id,
                            const Options& options) {
  return Guarded([&]() -> std::vector<Tensor> {
    const Format format = static_cast<Format>(format_id);
    RequireUnused(!options.empty(), "options of quantize");
    RequireUnused(format < Format::kWint2 || format > Format::kWint2_75, "a format");
    const DType dtype = Float32Or16(w, "w");
    const Shape shape = w.shape();
    Require(shape.size() == 2 && shape[0] % kGroupRows == 0 && Present(w), "w must be [K, N], K a multiple of 64");
    Require(w.is_cpu(), "w is on ", w.place(), " but must be on the CPU");

    const int64_t groups = shape[0] / kGroupRows, columns = shape[1];
    const Tensor metric = CheckedMetric(given_metric, w);
    const Tensor words = NewOutput({groups, CodeWords(format), columns}, paddle::DataType::INT32, w.place());
    const Tensor group_scales = NewOutput({groups, columns}, paddle::DataType::INT32, w.place());
    const Tensor column_values = NewOutput({3, columns}, paddle::DataType::FLOAT32, w.place());
    cpu::Quantize({format, dtype, shape[0], columns, Data(w), Data<float>(metric), Data<int32_t>(words),
                   Data<int32_t>(group_scales), Data<float>(column_values)},
                  DeviceOf(w, "w"));
    return {words, group_scales, column_values};
  });
}

std::vector<Shape> InferShape(const Shape&, const paddle::optional<Shape>&) {
  return {{-1, -1, -1}, {-1, -1}, {3, -1}};
}

std::vector<paddle::DataType> InferDtype(const paddle::DataType&, const paddle::optional<paddle::DataType>&) {
  return {paddle::DataType::INT32, paddle::DataType::INT32, paddle::DataType::FLOAT32};
}

}  // namespace
}  // namespace pmo

PD_BUILD_OP(pmo_quantize)
    .Inputs({"W", paddle::Optional("Metric")})
    .Outputs({"Words", "GroupScales", "ColumnValues"})
    .Attrs({"format: int", "options: std::vector<int64_t>"})
    .SetKernelFn(PD_KERNEL(pmo::Forward))
    .SetInferShapeFn(PD_INFER_SHAPE(pmo::InferShape))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmo::InferDtype));
