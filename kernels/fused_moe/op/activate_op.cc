// The op pmo_activate: the layer's activation alone, for calibration. It takes float32 on the CPU, runs eagerly and
// is never part of an exported graph.
#include "kernels/fused_moe/cpu/row_kernels.h"
#include "kernels/fused_moe/cpu/waves.h"
#include "kernels/fused_moe/op/inputs.h"

namespace pmo {
namespace {

std::vector<Tensor> Forward(const Tensor& preactivation, int activation, bool gated, const Options& parameter_bits) {
  return Guarded([&]() -> std::vector<Tensor> {
    const Shape shape = preactivation.shape();
    Require(preactivation.is_cpu() && preactivation.dtype() == paddle::DataType::FLOAT32 && Present(preactivation) &&
                shape.size() == 2 && shape[1] % (1 + gated) == 0,
            "preactivation must be a float32 matrix on the CPU, of an even width if gated");
    MoeInputs in{};
    in.w1.columns = shape[1];
    in.w2.rows = shape[1] / (1 + gated);
    in.activation = fused_moe_op::CheckedActivation(activation, parameter_bits);
    const Tensor result = NewOutput({shape[0], in.intermediate()}, preactivation.dtype(), preactivation.place());
    const float* const from = Data<float>(preactivation);
    const cpu::Rows to = cpu::RowsOf(Data(result), DType::kFloat32, in.intermediate());
    cpu::ForEachRowRange(shape[0], shape[1], [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row)
        PMO_FOR_BEST_ISA(ActivateRow)(in, from + row * shape[1], to.From(row));
    });
    return {result};
  });
}

std::vector<Shape> InferShape(const Shape& preactivation) { return {WithLastAxis(preactivation, -1)}; }

}  // namespace
}  // namespace pmo

PD_BUILD_OP(pmo_activate)
    .Inputs({"Preactivation"})
    .Outputs({"Activation"})
    .Attrs({"activation: int", "gated: bool", "options: std::vector<int64_t>"})
    .SetKernelFn(PD_KERNEL(pmo::Forward))
    .SetInferShapeFn(PD_INFER_SHAPE(pmo::InferShape));
