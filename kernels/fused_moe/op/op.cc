// The op pmo_fused_moe. paddle_moe_ops/ops/signature.py lists its arguments.
#include "kernels/common/paddle/direct_call.h"
#include "kernels/common/paddle/gradients.h"
#include "kernels/fused_moe/op/inputs.h"

namespace pmo::fused_moe_op {
namespace {

MoeKernels cpu_kernels{cpu::FusedMoe, cpu::FusedMoeGrad};

MoeKernels KernelsFor([[maybe_unused]] const Tensor& x) {
#ifdef PADDLE_WITH_CUDA
  if (x.is_gpu()) return {gpu::FusedMoe, gpu::FusedMoeGrad};
#endif
  return cpu_kernels;
}

// Gives Y and Preactivation. With kDirect it leaves that out, since even an empty tensor costs microseconds.
template <bool kDirect>
std::vector<Tensor> Forward(const Tensors& tensors, const Attributes& attributes) {
  const Tensor& x = tensors.x;
  for (const Tensor* floats : {&tensors.topk_weights, &tensors.x_scale, &tensors.smooth_scale}) {
    // A direct call declines these without the cost of an error, and Python widens them.
    if (kDirect && floats->defined() && floats->dtype() != paddle::DataType::FLOAT32) return {};
  }
  MoeInputs in = CheckedInputs(tensors, attributes);
  const Device device = in.tokens > 0 ? DeviceOf(x, "x") : Device{};
  in = Filtered(in, tensors, device);

  const paddle::DataType dtype = ResultType(x.dtype(), attributes.out_dtype);
  const Tensor y = NewOutput(x.shape(), dtype, x.place());
  const int64_t kept_rows = attributes.wanted_gradients ? in.pairs() : 0;
  const Tensor preactivation = kDirect ? Tensor() : NewOutput({kept_rows, in.w1.columns}, dtype, x.place());
  if (in.tokens > 0) KernelsFor(x).forward(in, {Data(y), Data(preactivation)}, device);
  if (kDirect) return {y};
  return {y, preactivation};
}

// A gradient that is not wanted is empty.
std::vector<Tensor> Backward(const Tensors& tensors, const Attributes& attributes, const Tensor& kept_preactivation,
                             const Tensor& y_grad) {
  const Tensor& x = tensors.x;
  MoeInputs in = CheckedInputs(tensors, attributes);
  const paddle::DataType dtype = ResultType(x.dtype(), attributes.out_dtype);
  const int wanted_bits = attributes.wanted_gradients;
  const bool flows = Present(y_grad);
  std::vector<Tensor> grads;
  for (const Tensor* input : tensors.Differentiable()) {
    const bool exists = input->defined() && (input->dtype() == dtype || grads.size() == GradientAt::topk_weights);
    const bool wanted = exists && (!wanted_bits || wanted_bits >> grads.size() & 1);
    grads.push_back(wanted ? NewGradient(*input, flows)
                           : NewOutput({0}, input->defined() ? input->dtype() : dtype, x.place()));
  }
  if (!flows) return grads;

  RequireGradientOf(y_grad, x.shape(), dtype, x, "fused_moe");
  const Device device = DeviceOf(x, "x");
  in = Filtered(in, tensors, device);
  void* preactivation = Data(kept_preactivation);
  if (!wanted_bits) {
    preactivation = device.allocate(in.pairs() * in.w1.columns * SizeOf(in.dtype));
    const Device again = DeviceOf(x, "x");  // whose scratch goes first
    KernelsFor(x).forward(in, {again.allocate(x.numel() * SizeOf(in.dtype)), preactivation}, again);
  }
  const MoeGradients gradients{.y_grad = Data(y_grad),
                               .preactivation = preactivation,
                               .x = Data(grads[GradientAt::x]),
                               .w1 = Data(grads[GradientAt::w1]),
                               .w2 = Data(grads[GradientAt::w2]),
                               .b1 = Data(grads[GradientAt::b1]),
                               .b2 = Data(grads[GradientAt::b2]),
                               .topk_weights = Data<float>(grads[GradientAt::topk_weights])};
  KernelsFor(x).backward(in, gradients, device);
  return grads;
}

std::vector<Tensor> DoubleBackward(const Tensor&) { return NoSecondOrder("fused_moe"); }

// Inference is in Paddle's raw form, because PD_INFER_SHAPE would take a std::vector<int64_t> attribute for an input's
// shape. Paddle 2 leaves such attributes out, so the others are found by their place among the ints.
int IntAttribute(int wanted, const std::vector<paddle::any>& attributes) {
  int place = 0;
  for (const paddle::any& attribute : attributes) {
    const int* value = paddle::any_cast<int>(&attribute);
    if (value && place++ == wanted) return *value;
  }
  return 0;
}

std::vector<Shape> InferShape(const std::vector<Shape>& inputs, const std::vector<std::vector<Shape>>&,
                              const std::vector<paddle::any>& attributes) {
  const Shape& w1 = inputs[InputAt::w1];
  const int64_t kept_rows = IntAttribute(IntAt::wanted_gradients, attributes) ? -1 : 0;
  return {inputs[InputAt::x], {kept_rows, w1.size() == 3 ? w1[2] : -1}};
}

std::vector<paddle::DataType> InferDtype(const std::vector<paddle::DataType>& inputs,
                                         const std::vector<std::vector<paddle::DataType>>&,
                                         const std::vector<paddle::any>& attributes) {
  const paddle::DataType dtype = ResultType(inputs[InputAt::x], IntAttribute(IntAt::out_dtype, attributes));
  return {dtype, dtype};
}

}  // namespace

// For tests, which run the GPU's host code on CPU tensors: these take the place of the CPU kernels, or null restores
// them.
PMO_EXPORT void pmo_replace_cpu_kernels(const MoeKernels* kernels) {
  cpu_kernels = kernels ? *kernels : MoeKernels{cpu::FusedMoe, cpu::FusedMoeGrad};
}

PMO_EXPORT_DIRECT_CALL(pmo_fused_moe, FlatForward<Forward<true>>)

}  // namespace pmo::fused_moe_op

namespace op = pmo::fused_moe_op;

PD_BUILD_OP(pmo_fused_moe)
    .Inputs(op::InputNames())
    .Outputs({"Y", "Preactivation"})
    .Attrs(op::AttributeNames())
    .SetKernelFn(PD_KERNEL(op::FlatForward<op::Forward<false>>))
    .SetInferShapeFn(op::InferShape)
    .SetInferDtypeFn(op::InferDtype);

PD_BUILD_GRAD_OP(pmo_fused_moe)
    .Inputs(op::InputNames("Preactivation", paddle::Grad("Y")))
    .Outputs(op::GradientNames())
    .Attrs(op::AttributeNames())
    .SetKernelFn(PMO_GRADIENT_KERNEL(op::FlatBackward<op::Backward>));

PD_BUILD_DOUBLE_GRAD_OP(pmo_fused_moe)
    .Inputs({"X"})
    .Outputs(op::GradientNames(paddle::Grad(paddle::Grad("Y"))))
    .SetKernelFn(PMO_GRADIENT_KERNEL(op::DoubleBackward));
