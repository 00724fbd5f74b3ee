// The ops pmo_moe_block and, for the routed experts alone, pmo_fused_moe. paddle_moe_ops/ops/signature.py lists their
// arguments.
#include "kernels/common/paddle/direct_call.h"
#include "kernels/common/paddle/gradients.h"
#include "kernels/fused_moe/op/inputs.h"
#include "kernels/fused_moe/op/passes.h"

namespace pmo::fused_moe_op {
namespace {

using Type = paddle::DataType;

// Gives Y and, if Counts is wanted, the routing.
std::vector<Tensor> DirectForward(const Tensors& tensors, const Attributes& attributes) {
  for (const Tensor* floats : {&tensors.topk_weights, &tensors.x_scale, &tensors.smooth_scale, &tensors.lora_a1}) {
    // It declines these without the cost of an error, and Python widens them.
    if (floats->defined() && floats->dtype() != Type::FLOAT32) return {};
  }
  const Results out = Forward(tensors, attributes, /*direct=*/true);
  if (!out.counts.defined()) return {out.y};
  return {out.y, out.logits, out.weights, out.ids, out.counts};
}

std::vector<Tensor> RoutedForward(const Tensors& tensors, const Attributes& attributes) {
  const Results out = Forward(tensors, attributes, /*direct=*/false);
  return {out.y, out.preactivation};
}

std::vector<Type> BlockTypes(Type layer) {
  return {layer, Type::FLOAT32, Type::FLOAT32, Type::INT32, Type::INT32, layer, layer, Type::FLOAT32};
}

std::vector<Tensor> BlockForward(const Tensors& tensors, const Attributes& attributes) {
  const Results out = Forward(tensors, attributes, /*direct=*/false);
  std::vector results{
      out.y, out.logits, out.weights, out.ids, out.counts, out.preactivation, out.shared_preactivation, out.lows};
  const std::vector<Type> types = BlockTypes(out.y.dtype());
  for (size_t place = 0; place < results.size(); ++place) {
    if (!results[place].defined()) results[place] = NewOutput({0}, types[place], out.y.place());
  }
  return results;
}

std::vector<Tensor> DoubleBackward(const Tensor&) { return NoSecondOrder("fused_moe"); }

// Inference is in Paddle's raw form, because PD_INFER_SHAPE would take a std::vector<int64_t> attribute for an input's
// shape. Paddle 2 leaves such attributes out, so the others are found by their place among the ints.
using RawAttributes = std::vector<paddle::any>;

int IntAttribute(int wanted, const RawAttributes& attributes) {
  int place = 0;
  for (const paddle::any& attribute : attributes) {
    const int* value = paddle::any_cast<int>(&attribute);
    if (value && place++ == wanted) return *value;
  }
  return 0;
}

std::vector<Shape> RoutedShapes(const std::vector<Shape>& inputs, const std::vector<std::vector<Shape>>&,
                                const RawAttributes& attributes) {
  const Shape& w1 = inputs[InputAt::w1];
  const int64_t kept_rows = IntAttribute(IntAt::wanted_gradients, attributes) ? -1 : 0;
  return {inputs[InputAt::x], {kept_rows, w1.size() == 3 ? w1[2] : -1}};
}

std::vector<Shape> BlockShapes(const std::vector<Shape>& inputs, const std::vector<std::vector<Shape>>& lists,
                               const RawAttributes& attributes) {
  const Shape &x = inputs[InputAt::x], &router = inputs[InputAt::router_weight], open{-1};
  const Shape preactivation = RoutedShapes(inputs, lists, attributes)[1];
  if (router.size() != 2) return {x, {0}, {0}, {0}, {0}, preactivation, open, open};
  const Shape chosen = WithLastAxis(x, IntAttribute(IntAt::top_k, attributes));
  return {x, WithLastAxis(x, router[1]), chosen, chosen, {router[1]}, preactivation, open, open};
}

std::vector<Type> RoutedDtypes(const std::vector<Type>& inputs, const std::vector<std::vector<Type>>&,
                               const RawAttributes& attributes) {
  const Type dtype = ResultType(inputs[InputAt::x], IntAttribute(IntAt::out_dtype, attributes));
  return {dtype, dtype};
}

std::vector<Type> BlockDtypes(const std::vector<Type>& inputs, const std::vector<std::vector<Type>>& lists,
                              const RawAttributes& attributes) {
  return BlockTypes(RoutedDtypes(inputs, lists, attributes)[0]);
}

}  // namespace

PMO_EXPORT_DIRECT_CALL(pmo_fused_moe, PmoFusedMoe::FlatForward<DirectForward>)
PMO_EXPORT_DIRECT_CALL(pmo_moe_block, PmoMoeBlock::FlatForward<DirectForward>)

}  // namespace pmo::fused_moe_op

namespace op = pmo::fused_moe_op;
using op::PmoFusedMoe, op::PmoMoeBlock;
using paddle::Grad;

PD_BUILD_OP(pmo_fused_moe)
    .Inputs(PmoFusedMoe::InputNames())
    .Outputs({"Y", "Preactivation"})
    .Attrs(PmoFusedMoe::AttributeNames())
    .SetKernelFn(PD_KERNEL(PmoFusedMoe::FlatForward<op::RoutedForward>))
    .SetInferShapeFn(op::RoutedShapes)
    .SetInferDtypeFn(op::RoutedDtypes);

PD_BUILD_GRAD_OP(pmo_fused_moe)
    .Inputs(PmoFusedMoe::KeptNames("Preactivation", Grad("Y")))
    .Outputs(PmoFusedMoe::GradientNames())
    .Attrs(PmoFusedMoe::AttributeNames())
    .SetKernelFn(PMO_GRADIENT_KERNEL(PmoFusedMoe::FlatBackward<op::Backward>));

PD_BUILD_DOUBLE_GRAD_OP(pmo_fused_moe)
    .Inputs({"X"})
    .Outputs(PmoFusedMoe::GradientNames(Grad(Grad("Y"))))
    .SetKernelFn(PMO_GRADIENT_KERNEL(op::DoubleBackward));

PD_BUILD_OP(pmo_moe_block)
    .Inputs(PmoMoeBlock::InputNames())
    .Outputs({"Y", "Logits", "Weights", "Ids", "Counts", "Preactivation", "SharedPreactivation", "Lows"})
    .Attrs(PmoMoeBlock::AttributeNames())
    .SetKernelFn(PD_KERNEL(PmoMoeBlock::FlatForward<op::BlockForward>))
    .SetInferShapeFn(op::BlockShapes)
    .SetInferDtypeFn(op::BlockDtypes);

PD_BUILD_GRAD_OP(pmo_moe_block)
    .Inputs(PmoMoeBlock::KeptNames("Logits", "Weights", "Ids", "Preactivation", "SharedPreactivation", "Lows",
                                   Grad("Y"), Grad("Logits"), Grad("Weights")))
    .Outputs(PmoMoeBlock::GradientNames())
    .Attrs(PmoMoeBlock::AttributeNames())
    .SetKernelFn(PMO_GRADIENT_KERNEL(PmoMoeBlock::FlatBackward<op::Backward>));

PD_BUILD_DOUBLE_GRAD_OP(pmo_moe_block)
    .Inputs({"X"})
    .Outputs(PmoMoeBlock::GradientNames(Grad(Grad("Y")), Grad(Grad("Logits")), Grad(Grad("Weights"))))
    .SetKernelFn(PMO_GRADIENT_KERNEL(op::DoubleBackward));
