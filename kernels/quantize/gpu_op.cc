// The GPU's encoders: whole experts, into the stored layout. These ops run eagerly and are never exported.
#include "kernels/common/paddle/checks.h"
#include "kernels/quantize/metric_check.h"
#include "kernels/trellis_search/trellis_search.h"

namespace pmo {
namespace {

template <typename Encoder>
std::vector<Tensor> Encode(const Tensor& w, Format format, bool permuted, Encoder encoder) {
  const DType dtype = Float32Or16(w, "w");
  const Shape shape = w.shape();
  Require(shape.size() == 3 && shape[1] % kGroupRows == 0 && Present(w), "w must be [E, K, N], K a multiple of 64");
  Require(w.is_gpu(), "w is on ", w.place(), " but must be on a GPU");

  const QuantizedLayout layout(format, shape[1], shape[2]);
  const Tensor stored = NewOutput({shape[0], layout.expert_bytes}, paddle::DataType::UINT8, w.place());
  const Tensor not_finite = NewOutput({shape[0]}, paddle::DataType::INT32, w.place());
  encoder(StackedQuantizeArgs{format, dtype, permuted, shape[0], shape[1], shape[2], Data(w), Data<uint8_t>(stored),
                              Data<int32_t>(not_finite)},
          DeviceOf(w, "w"));
  return {stored, not_finite};
}

std::vector<Tensor> EncodeWindows(const Tensor& w, int format_id, bool permuted) {
  return Guarded([&]() -> std::vector<Tensor> {
    const Format format = static_cast<Format>(format_id);
    RequireUnused(format < Format::kWint2 || format > Format::kWint2_75, "a format");
    return Encode(w, format, permuted, gpu::Quantize);
  });
}

std::vector<Tensor> EncodeTrellis(const Tensor& w, const OptionalTensor& given_metric, int format_id) {
  return Guarded([&]() -> std::vector<Tensor> {
    const Format format = static_cast<Format>(format_id);
    RequireUnused(!RowOf(format).window_bits, "a format");
    return Encode(w, format, false, [&](const StackedQuantizeArgs& args, const Device& device) {
      gpu::EncodeTrellis(args, Data<float>(CheckedMetric(given_metric, w)), device);
    });
  });
}

std::vector<Shape> InferShape(const Shape&) { return {{-1, -1}, {-1}}; }
std::vector<Shape> InferTrellisShape(const Shape& w, const paddle::optional<Shape>&) { return InferShape(w); }

std::vector<paddle::DataType> InferDtype(const paddle::DataType&) {
  return {paddle::DataType::UINT8, paddle::DataType::INT32};
}
std::vector<paddle::DataType> InferTrellisDtype(const paddle::DataType& w, const paddle::optional<paddle::DataType>&) {
  return InferDtype(w);
}

}  // namespace
}  // namespace pmo

PD_BUILD_OP(pmo_quantize_on_gpu)
    .Inputs({"W"})
    .Outputs({"Stored", "NotFinite"})
    .Attrs({"format: int", "permuted: bool"})
    .SetKernelFn(PD_KERNEL(pmo::EncodeWindows))
    .SetInferShapeFn(PD_INFER_SHAPE(pmo::InferShape))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmo::InferDtype));

PD_BUILD_OP(pmo_encode_trellis_on_gpu)
    .Inputs({"W", paddle::Optional("Metric")})
    .Outputs({"Stored", "NotFinite"})
    .Attrs({"format: int"})
    .SetKernelFn(PD_KERNEL(pmo::EncodeTrellis))
    .SetInferShapeFn(PD_INFER_SHAPE(pmo::InferTrellisShape))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmo::InferTrellisDtype));
