// The op pmo_fused_moe_eager: pmo_fused_moe for an eager call that records a gradient. Paddle spends about a
// microsecond on each input and attribute, given or not, so this has one list of each. No graph stores it, so it may
// change.
//
//   Given     those of pmo_fused_moe's inputs that the call has, in order
//   settings  a bit for each of them that it has, activation, out_dtype, wanted_gradients, the length of w1_format,
//             w1_format and w2_format
#include "kernels/fused_moe/op.h"

namespace pmo {
namespace {

using Settings = std::vector<int64_t>;
using fused_moe_op::WeightFormat;

constexpr int kInputs = 11, kRequiredBits = 0b11111, kFixedSettings = 5;
constexpr int kGradientOf[kInputs] = {0, 1, 2, 3, -1, 4, 5, -1, -1, -1, -1};

// Calls Forward or Backward, with `more` between the inputs and the attributes.
template <typename Function, typename... More>
std::vector<Tensor> CallUnpacked(Function function, const std::vector<Tensor>& given, const Settings& settings,
                                 const More&... more) {
  Guarded([&] {
    const int64_t formats = static_cast<int64_t>(settings.size()) - kFixedSettings;
    Require(formats >= 0 && settings[4] >= 0 && settings[4] <= formats &&
                (settings[0] & kRequiredBits) == kRequiredBits && settings[0] >> kInputs == 0 &&
                __builtin_popcount(settings[0]) == static_cast<int>(given.size()),
            "the settings of pmo_fused_moe_eager do not describe its inputs; call fused_moe instead");
  });
  const auto optional = [&](int place) {
    const int earlier = __builtin_popcount(settings[0] & ((1 << place) - 1));
    return settings[0] >> place & 1 ? OptionalTensor(given[earlier]) : OptionalTensor();
  };
  const auto w1_format = settings.begin() + kFixedSettings, w2_format = w1_format + settings[4];
  return function(given[0], given[1], given[2], given[3], given[4], optional(5), optional(6), optional(7), optional(8),
                  optional(9), optional(10), more..., settings[1], WeightFormat(w1_format, w2_format),
                  WeightFormat(w2_format, settings.end()), settings[2], settings[3], Options());
}

std::vector<Tensor> Forward(const std::vector<Tensor>& given, const Settings& settings) {
  return CallUnpacked(fused_moe_op::Forward<>, given, settings);
}

std::vector<Tensor> Backward(const std::vector<Tensor>& given, const Tensor& preactivation, const Tensor& y_grad,
                             const Settings& settings) {
  const std::vector<Tensor> six = CallUnpacked(fused_moe_op::Backward, given, settings, preactivation, y_grad);
  const Tensor none = NewOutput({0}, y_grad.dtype(), given[0].place());
  std::vector<Tensor> gradients;
  for (int place = 0; place < kInputs; ++place) {
    if (settings[0] >> place & 1) gradients.push_back(kGradientOf[place] < 0 ? none : six[kGradientOf[place]]);
  }
  return gradients;
}

// Paddle registers no op without these, though only a graph would call them.
template <typename Property>
std::vector<Property> InferNothing(const std::vector<Property>&, const std::vector<std::vector<Property>>&,
                                   const std::vector<paddle::any>&) {
  return {Property(), Property()};
}

}  // namespace
}  // namespace pmo

PD_BUILD_OP(pmo_fused_moe_eager)
    .Inputs({paddle::Vec("Given")})
    .Outputs({"Y", "Preactivation"})
    .Attrs({"settings: std::vector<int64_t>"})
    .SetKernelFn(PD_KERNEL(pmo::Forward))
    .SetInferShapeFn(pmo::InferNothing<pmo::Shape>)
    .SetInferDtypeFn(pmo::InferNothing<paddle::DataType>);

PD_BUILD_GRAD_OP(pmo_fused_moe_eager)
    .Inputs({paddle::Vec("Given"), "Preactivation", paddle::Grad("Y")})
    .Outputs({paddle::Grad(paddle::Vec("Given"))})
    .Attrs({"settings: std::vector<int64_t>"})
    .SetKernelFn(PD_KERNEL(pmo::Backward));
