// The op pmo_quantize_on_gpu: whole experts, into the stored layout. It runs eagerly and is never exported.
#include "kernels/common/paddle/checks.h"
#include "kernels/quantize/quantize.h"

namespace pmo {
namespace {

std::vector<Tensor> Forward(const Tensor& w, int format_id, bool permuted) {
  return Guarded([&]() -> std::vector<Tensor> {
    const Format format = static_cast<Format>(format_id);
    RequireUnused(format < Format::kWint2 || format > Format::kWint2_75, "a format");
    const DType dtype = Float32Or16(w, "w");
    const Shape shape = w.shape();
    Require(shape.size() == 3 && shape[1] % kGroupRows == 0 && Present(w), "w must be [E, K, N], K a multiple of 64");
    Require(w.is_gpu(), "w is on ", w.place(), " but must be on a GPU");

    const QuantizedLayout layout(format, shape[1], shape[2]);
    const Tensor stored = NewOutput({shape[0], layout.expert_bytes}, paddle::DataType::UINT8, w.place());
    const Tensor not_finite = NewOutput({shape[0]}, paddle::DataType::INT32, w.place());
    gpu::Quantize({format, dtype, permuted, shape[0], shape[1], shape[2], Data(w), Data<uint8_t>(stored),
                   Data<int32_t>(not_finite)},
                  DeviceOf(w, "w"));
    return {stored, not_finite};
  });
}

std::vector<Shape> InferShape(const Shape&) { return {{-1, -1}, {-1}}; }

std::vector<paddle::DataType> InferDtype(const paddle::DataType&) {
  return {paddle::DataType::UINT8, paddle::DataType::INT32};
}

}  // namespace
}  // namespace pmo

PD_BUILD_OP(pmo_quantize_on_gpu)
    .Inputs({"W"})
    .Outputs({"Stored", "NotFinite"})
    .Attrs({"format: int", "permuted: bool"})
    .SetKernelFn(PD_KERNEL(pmo::Forward))
    .SetInferShapeFn(PD_INFER_SHAPE(pmo::InferShape))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmo::InferDtype));
