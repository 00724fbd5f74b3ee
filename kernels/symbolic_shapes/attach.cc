// Tells Paddle 3's compiler, CINN, how the open axes of our results follow those of the inputs. PD_BUILD_OP has no
// place for that, so the interface is attached to the ops once they are registered.
#if PMO_PADDLE_MAJOR != 2
#include <string_view>

#include "kernels/common/base/dtype.h"
#include "paddle/common/ddim.h"
#include "paddle/pir/include/core/builtin_type.h"
#include "paddle/pir/include/core/ir_context.h"
#include "paddle/pir/include/dialect/shape/interface/infer_symbolic_shape/infer_symbolic_shape.h"

namespace pmo {
namespace {

using Interface = pir::InferSymbolicShapeInterface;
constexpr std::string_view kPrefix = "custom_op.pmo_";
constexpr size_t kEveryAxis = SIZE_MAX;

// The leading axes of a result equal an input's. Any other open axis gets a symbol of its own, which is always safe.
struct SameAxes {
  std::string_view op;
  uint32_t result, input;
  size_t axes = kEveryAxis;
};

constexpr SameAxes kSameAxes[] = {
    {"fused_moe", 0, 0},
    {"fused_moe_grad", 0, 0},
    {"fused_moe_grad", 3, 3},
    {"moe_block", 0, 0},
    {"moe_block", 1, 0},  // as for route
    {"moe_block", 2, 0},
    {"moe_block", 3, 0},
    {"moe_block_grad", 0, 0},
    {"moe_block_grad", 3, 3},
    {"moe_block_grad", 15, 20},  // router_x
    {"route", 0, 0},             // the last axis differs, but is never open
    {"route", 1, 0},
    {"route_grad", 0, 0},
    {"moe_gate_dispatch", 1, 0, 1},
    {"moe_gate_dispatch", 4, 0, 1},
    {"moe_gate_dispatch_grad", 0, 0},
    {"moe_gate_dispatch_grad", 1, 1},
    {"moe_combine", 0, 1, 1},
    {"moe_combine_grad", 0, 0},
    {"moe_combine_grad", 1, 1},
    {"index_fill", 0, 0},
    {"index_fill_grad", 0, 1},
    {"dot_interaction", 0, 0, 1},
    {"dot_interaction_grad", 0, 0},
};

symbol::ShapeOrDataDimExprs ShapeOfResult(pir::Operation* op, uint32_t result,
                                          pir::InferSymbolicShapeContext* context) {
  const pir::Type type = op->result(result).type();
  if (!type) return symbol::NullShapeOrDataDimExpr();
  std::vector<symbol::DimExpr> followed, shape;
  for (const SameAxes& same : kSameAxes) {
    if (same.result != result || same.op != op->name().substr(kPrefix.size())) continue;
    followed = context->GetShapeOrDataForValue(op->operand_source(same.input)).shape();
    if (followed.size() > same.axes) followed.erase(followed.begin() + same.axes, followed.end());
  }
  for (const int64_t size : common::vectorize(type.dyn_cast<pir::DenseTensorType>().dims())) {
    if (size >= 0) {
      shape.emplace_back(size);
    } else {
      shape.push_back(shape.size() < followed.size() ? followed[shape.size()] : context->GetNextSymName());
    }
  }
  return symbol::TensorShapeOrDataDimExprs(shape);
}

// Calls with equal attributes and input shapes have equal results' shapes, and Paddle warns unless they share symbols.
pir::InferSymbolicShapeCacheKey KeyOf(pir::Operation* op, pir::InferSymbolicShapeContext* context) {
  std::vector<symbol::ShapeOrDataDimExprs> inputs;
  for (const pir::Value input : op->operands_source()) inputs.push_back(context->GetShapeOrDataForValue(input));
  std::map<std::string, pir::Attribute> attributes;
  for (const std::string& name : op->info().GetAttributesName()) attributes[name] = op->attribute(name);
  return {op->name(), inputs, attributes};
}

bool InferShapes(pir::Operation* op, pir::InferSymbolicShapeContext* context) {
  const pir::InferSymbolicShapeCacheKey key = KeyOf(op, context);
  auto shapes = context->GetOpInferSymbolicShapeCache(key).value_or(pir::InferSymbolicShapeCacheValue());
  for (uint32_t result = 0; result < op->num_results(); ++result) {
    if (result == shapes.size()) shapes.push_back(ShapeOfResult(op, result, context));
    if (op->result(result).type()) context->SetShapeOrDataForValue(op->result(result), shapes[result]);
  }
  context->SetOpInferSymbolicShapeCache(key, shapes);
  return true;
}

struct Model : Interface::Concept {
  Model() : Concept(InferShapes) {}
};

}  // namespace
}  // namespace pmo

PMO_EXPORT void pmo_attach_symbolic_shapes() {
  for (const auto& [name, registered] : pir::IrContext::Instance()->registered_op_info_map()) {
    pir::OpInfo op = registered;
    if (name.rfind(pmo::kPrefix, 0) != 0 || op.HasInterface<pmo::Interface>()) continue;
    op.AttachInterface(pir::InterfaceValue::Get<pmo::Interface, pmo::Model>());
  }
}
#endif
