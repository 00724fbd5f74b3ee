// The op pmo_encode_trellis: a piece of one expert, on the CPU. It runs eagerly and is never exported.
#include "kernels/common/paddle/checks.h"
#include "kernels/quantize/metric_check.h"
#include "kernels/trellis_search/trellis_search.h"

namespace pmo {
namespace {

std::vector<Tensor> Forward(const Tensor& w, const OptionalTensor& given_metric, int format_id) {
  return Guarded([&]() -> std::vector<Tensor> {
    const Format format = static_cast<Format>(format_id);
    RequireUnused(!RowOf(format).window_bits, "a format");
    const DType dtype = Float32Or16(w, "w");
    const Shape shape = w.shape();
    Require(shape.size() == 2 && shape[0] % kGroupRows == 0 && Present(w), "w must be [K, N], K a multiple of 64");
    Require(w.is_cpu(), "w is on ", w.place(), " but must be on the CPU");
    const Tensor metric = CheckedMetric(given_metric, w);

    const int64_t rows = shape[0], columns = shape[1];
    const Tensor words =
        NewOutput({rows / kGroupRows * RowOf(format).words, columns}, paddle::DataType::INT32, w.place());
    const Tensor scales = NewOutput({columns}, paddle::DataType::FLOAT32, w.place());
    const TrellisArgs args{
        format, dtype, rows, columns, Data(w), Data<float>(metric), Data<uint32_t>(words), Data<float>(scales)};
    cpu::EncodeTrellis(args, DeviceOf(w, "w"));
    return {words, scales};
  });
}

std::vector<Shape> InferShape(const Shape&, const paddle::optional<Shape>&) { return {{-1, -1}, {-1}}; }

std::vector<paddle::DataType> InferDtype(const paddle::DataType&, const paddle::optional<paddle::DataType>&) {
  return {paddle::DataType::INT32, paddle::DataType::FLOAT32};
}

}  // namespace
}  // namespace pmo

PD_BUILD_OP(pmo_encode_trellis)
    .Inputs({"W", paddle::Optional("Metric")})
    .Outputs({"Words", "Scales"})
    .Attrs({"format: int"})
    .SetKernelFn(PD_KERNEL(pmo::Forward))
    .SetInferShapeFn(PD_INFER_SHAPE(pmo::InferShape))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmo::InferDtype));
