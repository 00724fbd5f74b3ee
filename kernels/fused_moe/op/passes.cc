#include "kernels/fused_moe/op/passes.h"

#include "kernels/common/gpu/launch.h"
#include "kernels/common/paddle/gradients.h"
#include "kernels/fused_moe/gpu/persistent/block.h"
#include "kernels/fused_moe/op/block_inputs.h"

namespace pmo::fused_moe_op {
namespace {

using Type = paddle::DataType;

constexpr MoeKernels kCpuKernels{cpu::FusedMoe, cpu::FusedMoeGrad, cpu::Logits, cpu::LogitsGrad};
MoeKernels cpu_kernels = kCpuKernels;

// Runs the forward pass again, for a graph that has kept nothing.
void Recompute(const Block& block, const Tensor& x, const Device& device, BlockResults& results) {
  const MoeInputs& in = block.routed;
  const int size = SizeOf(in.dtype);
  results.preactivation = device.allocate(in.pairs() * in.w1.columns * size);
  results.shared_preactivation = device.allocate(block.shared ? in.tokens * block.shared->w1.columns * size : 0);
  results.lows = device.Scratch<float>(in.low_rank_floats());
  Block without_router = block;
  if (block.router) {
    without_router.router.reset();
    without_router.routed.topk_weights = results.weights, without_router.routed.topk_ids = results.ids;
  }
  const Device again = DeviceOf(x, "x");  // whose scratch goes first
  RunBlock(without_router, again.allocate(x.numel() * size), results, KernelsFor(x), again);
}

std::vector<Tensor> NewGradients(const Tensors& tensors, const Attributes& attributes, bool through_experts,
                                 bool through_router) {
  const Type dtype = ResultType(tensors.x.dtype(), attributes.out_dtype);
  const auto inputs = tensors.Differentiable();
  const int wanted_bits = attributes.wanted_gradients;
  std::vector<Tensor> grads;
  for (int place = 0; place < attributes.gradients; ++place) {
    const Tensor& input = *inputs[place];
    const Type type = input.defined() ? input.dtype() : dtype;
    const bool exists = input.defined() && (type == Type::FLOAT32 || type == Type::FLOAT16 || type == Type::BFLOAT16);
    const bool of_router = place == GradientAt::router_weight || place == GradientAt::router_bias ||
                           place == (Present(tensors.router_x) ? GradientAt::router_x : GradientAt::x);
    grads.push_back(exists && (!wanted_bits || wanted_bits >> place & 1)
                        ? NewGradient(input, through_experts || (of_router && through_router))
                        : NewOutput({0}, type, tensors.x.place()));
  }
  if (!tensors.topk_weights.defined() && !Present(tensors.router_weight)) {  // empty, so Paddle has dropped it
    const Shape shape = WithLastAxis(tensors.x.shape(), attributes.top_k);
    grads[GradientAt::topk_weights] = NewOutput(shape, Type::FLOAT32, tensors.x.place());
  }
  return grads;
}

}  // namespace

BlockKernels KernelsFor([[maybe_unused]] const Tensor& x) {
#ifdef PADDLE_WITH_CUDA
  if (x.is_gpu()) {
    return {{gpu::FusedMoe, gpu::FusedMoeGrad, gpu::Logits, gpu::LogitsGrad},
            gpu::Route,
            gpu::RouteGrad,
            gpu::RouteToOneExpert,
            gpu::CountPairs,
            /*route_sums_parts=*/true,
            gpu::LaunchTogether,
            gpu::Aside,
            gpu::persistent::TryBlock};
  }
#endif
  constexpr auto run = [](const std::function<void()>& body) { body(); };
  return {cpu_kernels, cpu::Route, cpu::RouteGrad, cpu::RouteToOneExpert, cpu::CountPairs, false, run, run, nullptr};
}

Results Forward(const Tensors& tensors, const Attributes& attributes, bool direct) {
  const Tensor& x = tensors.x;
  Block block = CheckedBlock(tensors, attributes);
  const Device device = block.routed.tokens > 0 ? DeviceOf(x, "x") : Device{};
  const MoeInputs& in = block.routed = Filtered(block.routed, tensors, device);

  const Type dtype = ResultType(x.dtype(), attributes.out_dtype);
  const Shape shape = x.shape();
  Results out{NewOutput(shape, dtype, x.place())};
  if (block.router && (!direct || WantsCounts(attributes))) {
    out.logits = NewOutput(WithLastAxis(shape, in.experts), Type::FLOAT32, x.place());
    out.weights = NewOutput(WithLastAxis(shape, in.top_k), Type::FLOAT32, x.place());
    out.ids = NewOutput(WithLastAxis(shape, in.top_k), Type::INT32, x.place());
  }
  if (block.router && WantsCounts(attributes)) {
    out.counts = in.tokens ? NewOutput({in.experts}, Type::INT32, x.place())
                           : paddle::full({in.experts}, 0, Type::INT32, x.place());
  }
  if (!direct) {
    const bool keeps = attributes.wanted_gradients;
    out.preactivation = NewOutput({keeps * in.pairs(), in.w1.columns}, dtype, x.place());
    if (keeps && block.shared)
      out.shared_preactivation = NewOutput({in.tokens * block.shared->w1.columns}, dtype, x.place());
    if (keeps && in.adapted()) out.lows = NewOutput({in.low_rank_floats()}, Type::FLOAT32, x.place());
  }
  if (in.tokens == 0) return out;

  BlockResults results{Data<float>(out.logits),   Data<float>(out.weights), Data<int32_t>(out.ids),
                       Data<int32_t>(out.counts), Data(out.preactivation),  Data(out.shared_preactivation),
                       Data<float>(out.lows)};
  if (block.router && !results.logits) {
    const int64_t room = RoomForLogits(in.tokens * in.experts);
    results.logits = device.Scratch<float>(room + 2 * in.pairs());
    results.weights = results.logits + room;
    results.ids = reinterpret_cast<int32_t*>(results.weights + in.pairs());
  }
  RunBlock(block, Data(out.y), results, KernelsFor(x), device);
  return out;
}

std::vector<Tensor> Backward(const Tensors& tensors, const Attributes& attributes, const GradientInputs& given) {
  const Tensor& x = tensors.x;
  Block block = CheckedBlock(tensors, attributes);
  const bool through_experts = Present(given.y_grad);
  const bool through_router = Present(given.logits_grad) || Present(given.weights_grad);
  const std::vector<Tensor> grads = NewGradients(tensors, attributes, through_experts, through_router);
  if (!through_experts && !through_router) return grads;

  const auto require_like = [&](const Tensor& gradient, const Shape& shape, Type dtype) {
    if (Present(gradient)) RequireGradientOf(gradient, shape, dtype, x, "fused_moe");
  };
  require_like(given.y_grad, x.shape(), ResultType(x.dtype(), attributes.out_dtype));
  require_like(given.logits_grad, WithLastAxis(x.shape(), block.routed.experts), Type::FLOAT32);
  require_like(given.weights_grad, WithLastAxis(x.shape(), block.routed.top_k), Type::FLOAT32);
  const Device device = DeviceOf(x, "x");
  block.routed = Filtered(block.routed, tensors, device);
  BlockResults results{Data<float>(given.logits), Data<float>(given.weights),       Data<int32_t>(given.ids), nullptr,
                       Data(given.preactivation), Data(given.shared_preactivation), Data<float>(given.lows)};
  if (!attributes.wanted_gradients && through_experts) Recompute(block, x, device, results);

  const auto at = [&](int place) { return place < attributes.gradients ? Data(grads[place]) : nullptr; };
  const auto floats_at = [&](int place) { return static_cast<float*>(at(place)); };
  const BlockGradients gradients{
      .y_grad = Data(given.y_grad),
      .logits_grad = Data<float>(given.logits_grad),
      .weights_grad = Data<float>(given.weights_grad),
      .routed = {.x = at(GradientAt::x),
                 .w1 = at(GradientAt::w1),
                 .w2 = at(GradientAt::w2),
                 .b1 = at(GradientAt::b1),
                 .b2 = at(GradientAt::b2),
                 .topk_weights = floats_at(GradientAt::topk_weights),
                 .adapters = {{floats_at(GradientAt::lora_a1), floats_at(GradientAt::lora_b1)},
                              {floats_at(GradientAt::lora_a2), floats_at(GradientAt::lora_b2)}}},
      .shared = {.w1 = at(GradientAt::shared_w1), .w2 = at(GradientAt::shared_w2)},
      .router_x = at(Present(tensors.router_x) ? GradientAt::router_x : GradientAt::x),
      .router_weight = at(GradientAt::router_weight),
      .router_bias = at(GradientAt::router_bias),
      .shared_gate = at(GradientAt::shared_gate)};
  RunBlockBackward(block, results, gradients, KernelsFor(x), device);
  return grads;
}

// For tests, which run the GPU's host code on CPU tensors: these take the place of the CPU kernels, or null restores
// them.
PMO_EXPORT void pmo_replace_cpu_kernels(const MoeKernels* kernels) { cpu_kernels = kernels ? *kernels : kCpuKernels; }

}  // namespace pmo::fused_moe_op
