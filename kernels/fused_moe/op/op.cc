// Registers the op pmo_fused_moe.
#include "kernels/fused_moe/op.h"

#include "kernels/common/paddle/direct_call.h"
#include "kernels/common/paddle/gradients.h"

namespace pmo::fused_moe_op {
namespace {

std::vector<std::string> Attributes() {
  return {"activation: int", "w1_format: std::vector<int64_t>", "w2_format: std::vector<int64_t>",
          "out_dtype: int",  "wanted_gradients: int",           "options: std::vector<int64_t>"};
}

// Inference is in Paddle's raw form, because PD_INFER_SHAPE would take a std::vector<int64_t> attribute for an input's
// shape. Paddle 2 leaves such attributes out, so the others are found by their place among the ints.
enum IntAttribute { kOutDtype = 1, kWantedGradients = 2 };

int Find(IntAttribute wanted, const std::vector<paddle::any>& attributes) {
  int place = 0;
  for (const paddle::any& attribute : attributes) {
    const int* value = paddle::any_cast<int>(&attribute);
    if (value && place++ == wanted) return *value;
  }
  return 0;
}

std::vector<Shape> InferShape(const std::vector<Shape>& inputs, const std::vector<std::vector<Shape>>&,
                              const std::vector<paddle::any>& attributes) {
  const Shape &x = inputs[0], &w1 = inputs[1];
  return {x, {Find(kWantedGradients, attributes) ? -1 : 0, w1.size() == 3 ? w1[2] : -1}};
}

std::vector<paddle::DataType> InferDtype(const std::vector<paddle::DataType>& inputs,
                                         const std::vector<std::vector<paddle::DataType>>&,
                                         const std::vector<paddle::any>& attributes) {
  const paddle::DataType dtype = ResultType(inputs[0], Find(kOutDtype, attributes));
  return {dtype, dtype};
}

std::vector<Tensor> DoubleBackward(const Tensor&) { return NoSecondOrder("fused_moe"); }

}  // namespace
}  // namespace pmo::fused_moe_op

PMO_EXPORT_DIRECT_CALL(pmo_fused_moe, pmo::fused_moe_op::Forward<true>)

PD_BUILD_OP(pmo_fused_moe)
    .Inputs({"X", "W1", "W2", "TopkWeights", "TopkIds", paddle::Optional("B1"), paddle::Optional("B2"),
             paddle::Optional("ExpertMask"), paddle::Optional("NumTokens"), paddle::Optional("XScale"),
             paddle::Optional("SmoothScale")})
    .Outputs({"Y", "Preactivation"})
    .Attrs(pmo::fused_moe_op::Attributes())
    .SetKernelFn(PD_KERNEL(pmo::fused_moe_op::Forward<>))
    .SetInferShapeFn(pmo::fused_moe_op::InferShape)
    .SetInferDtypeFn(pmo::fused_moe_op::InferDtype);

PD_BUILD_GRAD_OP(pmo_fused_moe)
    .Inputs({"X", "W1", "W2", "TopkWeights", "TopkIds", paddle::Optional("B1"), paddle::Optional("B2"),
             paddle::Optional("ExpertMask"), paddle::Optional("NumTokens"), paddle::Optional("XScale"),
             paddle::Optional("SmoothScale"), "Preactivation", paddle::Grad("Y")})
    .Outputs({paddle::Grad("X"), paddle::Grad("W1"), paddle::Grad("W2"), paddle::Grad("TopkWeights"),
              paddle::Grad(paddle::Optional("B1")), paddle::Grad(paddle::Optional("B2"))})
    .Attrs(pmo::fused_moe_op::Attributes())
    .SetKernelFn(PMO_GRADIENT_KERNEL(pmo::fused_moe_op::Backward));

PD_BUILD_DOUBLE_GRAD_OP(pmo_fused_moe)
    .Inputs({"X"})
    .Outputs({paddle::Grad("X"), paddle::Grad("W1"), paddle::Grad("W2"), paddle::Grad("TopkWeights"),
              paddle::Grad(paddle::Optional("B1")), paddle::Grad(paddle::Optional("B2")),
              paddle::Grad(paddle::Grad("Y"))})
    .SetKernelFn(PMO_GRADIENT_KERNEL(pmo::fused_moe_op::DoubleBackward));
