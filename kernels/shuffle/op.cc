// The op pmo_shuffle. Given an Earlier result, which only eager calls do, it refreshes and returns that tensor.
#include "kernels/common/paddle/checks.h"
#include "kernels/route/route.h"
#include "kernels/shuffle/shuffle.h"

namespace pmo {
namespace {

std::vector<Tensor> Forward(const Tensor& qweight, const Tensor& scale, const OptionalTensor& given_earlier,
                            int format_id, int layout, int rows, int columns, const Options& options) {
  return Guarded([&]() -> std::vector<Tensor> {
    const Format format = static_cast<Format>(format_id);
    RequireUnused(!options.empty(), "options of shuffle");
    RequireUnused(format != Format::kWint4 && format != Format::kWint8, "a weight format");
    Require(layout == kLayoutVersion, "this graph packs weights in layout ", layout, " but this version reads layout ",
            kLayoutVersion, "; export the model again with this version");
    Require(rows > 0 && rows % kGroupRows == 0 && columns > 0 && columns % 4 == 0, "qweight stands for ", rows,
            " rows and ", columns, " columns, but they must be multiples of ", kGroupRows, " and 4");
    const int64_t experts = scale.numel() / columns, bytes = int64_t{rows} * columns * RowOf(format).words / 16;
    Require(experts >= 1 && experts <= kMaxExperts && scale.numel() == experts * columns, "scale has ", scale.numel(),
            " elements but must have ", columns, " for each of 1 to ", kMaxExperts, " experts");
    Require(qweight.dtype() == paddle::DataType::INT8 || qweight.dtype() == paddle::DataType::UINT8, "qweight is ",
            qweight.dtype(), " but must be int8");
    Require(qweight.numel() == experts * bytes, "qweight has ", qweight.numel(), " bytes but must have ",
            experts * bytes);
    RequireSamePlace(scale, "scale", qweight, "qweight");

    const Shape shape{experts, QuantizedLayout(format, rows, columns).expert_bytes};
    const Tensor earlier = OrAbsent(given_earlier);
    const bool refresh = Present(earlier) && earlier.shape() == shape && earlier.dtype() == paddle::DataType::UINT8 &&
                         earlier.place() == qweight.place();
    const Tensor data = refresh ? earlier : NewOutput(shape, paddle::DataType::UINT8, qweight.place());
    const ShuffleArgs args{format,
                           static_cast<int>(experts),
                           rows,
                           columns,
                           Data<uint8_t>(qweight),
                           Data(scale),
                           Float32Or16(scale, "scale"),
                           Data<uint8_t>(data),
                           refresh};
    PMO_ON_DEVICE_OF(qweight, Shuffle(args, DeviceOf(qweight, "qweight")));
    return {data};
  });
}

std::vector<Shape> InferShape(const Shape&, const Shape&, const paddle::optional<Shape>&) { return {{-1, -1}}; }

std::vector<paddle::DataType> InferDtype(const paddle::DataType&, const paddle::DataType&,
                                         const paddle::optional<paddle::DataType>&) {
  return {paddle::DataType::UINT8};
}

}  // namespace
}  // namespace pmo

PD_BUILD_OP(pmo_shuffle)
    .Inputs({"QWeight", "Scale", paddle::Optional("Earlier")})
    .Outputs({"Data"})
    .Attrs({"format: int", "layout: int", "rows: int", "columns: int", "options: std::vector<int64_t>"})
    .SetKernelFn(PD_KERNEL(pmo::Forward))
    .SetInferShapeFn(PD_INFER_SHAPE(pmo::InferShape))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmo::InferDtype));
