#include "kernels/fused_moe/op_inputs.h"

#include <cstring>
#include <limits>

#include "kernels/routing/op_filter.h"

namespace pmo {
namespace {

constexpr int64_t kInt32Max = std::numeric_limits<int32_t>::max();

void RequireLikeTokens(const Tensor& tensor, const char* name, const Tensor& x) {
  Require(tensor.dtype() == x.dtype(), name, " is ", tensor.dtype(), " but must be ", x.dtype(), ", like x");
}

ExpertWeights PlainWeights(const Tensor& tensor, const char* name, const Tensor& x) {
  const Shape shape = tensor.shape();
  Require(shape.size() == 3 && Present(tensor), name, " has shape ", Printed{shape},
          " but must have shape [experts, rows, columns], none of them 0");
  RequireLikeTokens(tensor, name, x);
  return {Data(tensor), Format::kPlain, shape[1], shape[2]};
}

// Only on the CPU: reading a GPU's memory would make the op wait for the device.
void CheckHeader(const ExpertWeights& weights, const char* name) {
  QuantizedHeader header;
  std::memcpy(&header, weights.data, sizeof(header));
  Require(header.layout == kLayoutVersion && header.format == weights.format && header.rows == weights.rows &&
              header.columns == weights.columns,
          name, " holds bytes that were not packed for its format and shape; make it with quantize or from_packed");
}

ExpertWeights QuantizedWeights(const Tensor& tensor, const std::vector<int64_t>& attribute, const char* name) {
  RequireUnused(attribute.size() != 4 || attribute[0] < static_cast<int>(Format::kWint2) ||
                    attribute[0] > static_cast<int>(Format::kWint2_75),
                "a weight format");
  Require(attribute[1] == kLayoutVersion, name, " is packed in layout ", attribute[1],
          " but this version reads layout ", kLayoutVersion, "; export the model again with this version");
  const int64_t rows = attribute[2], columns = attribute[3];
  Require(rows > 0 && rows <= kInt32Max && rows % kGroupRows == 0 && columns > 0 && columns <= kInt32Max, name, " has ",
          rows, " rows and ", columns, " columns but must have columns, and a multiple of ", kGroupRows, " rows");
  Require(tensor.dtype() == paddle::DataType::UINT8, name, " is quantised and its data is ", tensor.dtype(),
          " but must be uint8");
  const ExpertWeights weights{Data(tensor), static_cast<Format>(attribute[0]), rows, columns};
  const Shape shape = tensor.shape();
  const int64_t bytes = weights.layout().expert_bytes;
  Require(shape.size() == 2 && shape[0] > 0 && shape[1] == bytes, name, " is quantised and its data has shape ",
          Printed{shape}, " but must have shape [experts, ", bytes, "]");
  if (tensor.is_cpu()) CheckHeader(weights, name);
  return weights;
}

ExpertWeights CheckedWeights(WeightArgument weight, const char* name, const Tensor& x) {
  return weight.format.empty() ? PlainWeights(weight.tensor, name, x)
                               : QuantizedWeights(weight.tensor, weight.format, name);
}

void CheckWidths(const MoeInputs& in, int64_t hidden) {
  Require(in.w1.rows == hidden, "w1 has ", in.w1.rows, " rows but must have ", hidden,
          ", the width of x: its shape is [experts, hidden, intermediate or twice that]");
  Require(in.w2.columns == hidden, "w2 has ", in.w2.columns, " columns but must have ", hidden,
          ", the width of x: its shape is [experts, intermediate, hidden]");
  Require(in.w1.columns == in.w2.rows || in.w1.columns == 2 * in.w2.rows, "w1 has ", in.w1.columns,
          " columns but must have ", 2 * in.w2.rows, " (gated) or ", in.w2.rows, ", since w2 has ", in.w2.rows,
          " rows");
  Require(in.gated() || in.activation != Activation::kSwigluClamped, "w1 has ", in.w1.columns,
          " columns but must have ", 2 * in.w2.rows, ", since swiglu_clamped is gated");
}

// Returns top_k.
int CheckRouting(const Tensor& topk_weights, const Tensor& topk_ids, const Shape& x_shape) {
  Require(topk_ids.dtype() == paddle::DataType::INT32 || topk_ids.dtype() == paddle::DataType::INT64, "topk_ids is ",
          topk_ids.dtype(), " but must be int32 or int64");
  Require(topk_weights.dtype() == paddle::DataType::FLOAT32, "topk_weights is ", topk_weights.dtype(),
          " but must be float32, float16 or bfloat16");
  const Shape shape = topk_ids.shape();
  Require(!shape.empty() && shape == WithLastAxis(x_shape, shape.back()), "topk_ids has shape ", Printed{shape},
          " but must have the leading axes of x, which has shape ", Printed{x_shape});
  RequireShape(topk_weights, "topk_weights", shape, "like topk_ids");
  Require(shape.back() >= 1 && shape.back() <= kMaxTopK, "topk_ids has ", shape.back(),
          " experts for each token but must have 1 to ", kMaxTopK);
  Require(topk_ids.numel() <= kInt32Max, "topk_ids has ", topk_ids.numel(), " elements but must have under 2^31");
  return shape.back();
}

const void* CheckedBias(const Tensor& bias, const char* name, const Shape& shape, const Tensor& x) {
  if (!Present(bias)) return nullptr;
  RequireLikeTokens(bias, name, x);
  RequireShape(bias, name, shape, "one value for each expert and column");
  return Data(bias);
}

}  // namespace

MoeInputs CheckedMoeInputs(const Tensor& x, WeightArgument w1, WeightArgument w2, const Tensor& topk_weights,
                           const Tensor& topk_ids, const Tensor& b1, const Tensor& b2, int activation) {
  RequireUnused(activation < 0 || activation > static_cast<int>(Activation::kSwigluClamped), "an activation");
  const Shape x_shape = x.shape();
  Require(!x_shape.empty(), "x has shape [] but must have shape [..., hidden]");

  MoeInputs in{};
  in.dtype = Float32Or16(x, "x");
  in.x = Data(x);
  in.activation = static_cast<Activation>(activation);
  in.w1 = CheckedWeights(w1, "w1", x);
  in.w2 = CheckedWeights(w2, "w2", x);
  CheckWidths(in, x_shape.back());
  in.tokens = x.numel() / in.hidden();

  const int64_t experts = w1.tensor.shape()[0];
  Require(experts <= kMaxExperts, "w1 has ", experts, " experts but must have at most ", kMaxExperts);
  Require(w2.tensor.shape()[0] == experts, "w2 has ", w2.tensor.shape()[0], " experts but must have ", experts,
          ", like w1");
  in.experts = in.all_experts = experts;
  in.b1 = CheckedBias(b1, "b1", {experts, in.w1.columns}, x);
  in.b2 = CheckedBias(b2, "b2", {experts, in.hidden()}, x);

  in.top_k = CheckRouting(topk_weights, topk_ids, x_shape);
  in.topk_weights = Data<float>(topk_weights);
  in.topk_ids = Data(topk_ids);
  in.wide_ids = topk_ids.dtype() == paddle::DataType::INT64;

  if (in.tokens == 0) return in;
  RequireSamePlace(w1.tensor, "w1", x, "x");
  RequireSamePlace(w2.tensor, "w2", x, "x");
  RequireSamePlace(topk_weights, "topk_weights", x, "x");
  RequireSamePlace(topk_ids, "topk_ids", x, "x");
  RequireSamePlace(b1, "b1", x, "x");
  RequireSamePlace(b2, "b2", x, "x");
  return in;
}

MoeInputs Filtered(MoeInputs in, const Tensor& expert_mask, const Tensor& num_tokens, const Tensor& x,
                   const Device& device) {
  const PairFilter filter = CheckedFilter(expert_mask, num_tokens, in.experts, x, "x");
  if (filter.keeps_all() || in.tokens == 0) return in;
  const int pairs = in.pairs();
  const LocalIdsArgs args{
      in.topk_ids, in.wide_ids, pairs, in.top_k, in.experts, filter, device.Scratch<int32_t>(pairs)};
  PMO_ON_DEVICE_OF(x, LocalIds(args, device));
  in.topk_ids = args.local_ids;
  in.wide_ids = false;
  in.all_experts = filter.all_experts;
  in.num_tokens = filter.num_tokens;
  return in;
}

}  // namespace pmo
