#include "kernels/fused_moe/op/inputs.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "kernels/pairs/op_filter.h"

namespace pmo::fused_moe_op {
namespace {

constexpr int64_t kInt32Max = std::numeric_limits<int32_t>::max();
constexpr int kMaxRank = 256;  // MAX_RANK in paddle_moe_ops/ops/fused_moe.py

// The dtype of the result, and the argument that sets it.
struct LayerType {
  paddle::DataType dtype;
  const char* source;
};

LayerType LayerTypeOf(const Tensors& tensors, const Attributes& attributes) {
  return {ResultType(tensors.x.dtype(), attributes.out_dtype), attributes.out_dtype ? "out_dtype" : "x"};
}

void RequireLayerType(const Tensor& tensor, const char* name, LayerType type) {
  Require(tensor.dtype() == type.dtype, name, " is ", tensor.dtype(), " but must be ", type.dtype, ", like ",
          type.source);
}

bool HoldsBytes(const Tensor& x) {
  return x.dtype() == paddle::DataType::INT8 || x.dtype() == paddle::DataType::UINT8 || IsFloat8E4m3(x.dtype());
}

DType CheckedFloatType(const Tensor& x, const Tensor& x_scale, int out_dtype) {
  RequireUnused(out_dtype < 0 || out_dtype > 1 + static_cast<int>(DType::kBFloat16), "an out_dtype");
  if (Present(x_scale) || (HoldsBytes(x) && out_dtype && !Present(x))) {
    Require(out_dtype, "out_dtype is None but must be float32, float16 or bfloat16, since x_scale is given");
    return static_cast<DType>(out_dtype - 1);
  }
  Require(!HoldsBytes(x), "x is ", x.dtype(), " but must be float32, float16 or bfloat16, unless x_scale is given");
  const DType dtype = Float32Or16(x, "x");
  Require(ResultType(x.dtype(), out_dtype) == x.dtype(), "out_dtype is ", ResultType(x.dtype(), out_dtype),
          " but must be ", x.dtype(), ", like x, unless x_scale is given");
  return dtype;
}

const float* CheckedScales(const Tensor& scales, const char* name, const Shape& shape, const Shape& with_unit_axis,
                           const Tensor& x) {
  Require(scales.dtype() == paddle::DataType::FLOAT32, name, " is ", scales.dtype(),
          " but must be float32, float16 or bfloat16");
  const Shape found = scales.shape();
  Require(found == shape || found == with_unit_axis, name, " has shape ", Printed{found}, " but must have shape ",
          Printed{shape}, " or ", Printed{with_unit_axis});
  if (Present(x)) RequireSamePlace(scales, name, x, "x");
  return Data<float>(scales);
}

const float* CheckedTokenScales(const Tensor& scales, const Tensor& x, const ExpertWeights& w1) {
  if (!Present(scales) && !HoldsBytes(x)) return nullptr;
  Require(w1.eight_bit(), "x_scale is given, so w1 must be quantised to w8a8 or fp8");
  const bool fp8 = RowOf(w1.format).operand == Operand8::kFp8e4nv;
  Require(HoldsBytes(x) && (x.dtype() == paddle::DataType::INT8) != fp8, "x is ", x.dtype(), " but must be ",
          fp8 ? "float8_e4m3fn, or its bits as uint8," : "int8,", " since x_scale is given and w1 is ",
          RowOf(w1.format).name);
  if (!Present(scales)) return nullptr;  // no tokens
  const Shape shape = x.shape();
  return CheckedScales(scales, "x_scale", {shape.begin(), shape.end() - 1}, WithLastAxis(shape, 1), x);
}

const float* CheckedSmoothScale(const Tensor& scales, const Tensor& x, const MoeInputs& in) {
  if (!Present(scales)) return nullptr;
  Require(in.w2.eight_bit(), "smooth_scale is given, so w2 must be quantised to w8a8 or fp8");
  return CheckedScales(scales, "smooth_scale", {in.experts, in.intermediate()}, {in.experts, 1, in.intermediate()}, x);
}

// What the routed experts' matrices are called, or the shared one's. If those are plain, they have no expert axis.
struct Matrices {
  const char *w1, *w2, *expert_axis;
};
constexpr Matrices kRouted{"w1", "w2", "experts, "}, kShared{"shared.w1", "shared.w2", ""};

ExpertWeights PlainWeights(const Tensor& tensor, const char* name, const Matrices& kind, LayerType type) {
  const Shape shape = tensor.shape();
  Require(shape.size() == (*kind.expert_axis ? 3 : 2) && Present(tensor), name, " has shape ", Printed{shape},
          " but must have shape [", kind.expert_axis, "rows, columns], none of them 0");
  RequireLayerType(tensor, name, type);
  return {Data(tensor), Format::kPlain, shape.end()[-2], shape.back()};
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
  RequireUnused(attribute.size() != 4 || attribute[0] > kInt32Max || attribute[0] <= 0 ||
                    !RowOf(static_cast<Format>(attribute[0])).name,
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

ExpertWeights CheckedWeights(const Tensor& tensor, const std::vector<int64_t>& format, const char* name,
                             const Matrices& kind, LayerType type) {
  return format.empty() ? PlainWeights(tensor, name, kind, type) : QuantizedWeights(tensor, format, name);
}

void CheckWidths(const MoeInputs& in, int64_t hidden, const Matrices& kind) {
  Require(in.w1.rows == hidden, kind.w1, " has ", in.w1.rows, " rows but must have ", hidden,
          ", the width of x: its shape is [", kind.expert_axis, "hidden, intermediate or twice that]");
  Require(in.w2.columns == hidden, kind.w2, " has ", in.w2.columns, " columns but must have ", hidden,
          ", the width of x: its shape is [", kind.expert_axis, "intermediate, hidden]");
  Require(in.w1.columns == in.w2.rows || in.w1.columns == 2 * in.w2.rows, kind.w1, " has ", in.w1.columns,
          " columns but must have ", 2 * in.w2.rows, " (gated) or ", in.w2.rows, ", since ", kind.w2, " has ",
          in.w2.rows, " rows");
  const ActivationRow activation = RowOf(in.activation.kind);
  Require(in.gated() || !activation.needs_gate, kind.w1, " has ", in.w1.columns, " columns but must have ",
          2 * in.w2.rows, ", since ", activation.name, " is gated");
}

Adapter CheckedAdapter(const Tensor& a, const Tensor& b, int product, const MoeInputs& in, const Tensor& x) {
  const char *a_name = product ? "lora.a2" : "lora.a1", *b_name = product ? "lora.b2" : "lora.b1";
  for (const auto& [factor, name] : {std::pair{&a, a_name}, {&b, b_name}}) {
    Require(Present(*factor), name, " is empty but must be given with the other three factors");
    Require(factor->dtype() == paddle::DataType::FLOAT32, name, " is ", factor->dtype(),
            " but must be float32, float16 or bfloat16");
    if (Present(x)) RequireSamePlace(*factor, name, x, "x");
  }
  const ExpertWeights& w = in.WeightsOf(product);
  const Shape shape = a.shape();
  Require(shape.size() == 3 && shape[0] == in.experts && shape[1] == w.rows, a_name, " has shape ", Printed{shape},
          " but must have shape [", in.experts, ", ", w.rows, ", rank]");
  Require(shape[2] <= kMaxRank, a_name, " has a rank of ", shape[2], " but must have at most ", kMaxRank);
  RequireShape(b, b_name, {in.experts, shape[2], w.columns}, "for the rank of its other factor");
  return {Data<float>(a), Data<float>(b), static_cast<int>(shape[2])};
}

void AddAdapters(const Tensors& tensors, const Attributes& attributes, MoeInputs& in) {
  if (!Present(tensors.lora_a1) && !Present(tensors.lora_b1) && !Present(tensors.lora_a2) && !Present(tensors.lora_b2))
    return;
  Require(!HoldsBytes(tensors.x), "lora is given, so x must not be quantised already");
  in.adapters[0] = CheckedAdapter(tensors.lora_a1, tensors.lora_b1, 0, in, tensors.x);
  in.adapters[1] = CheckedAdapter(tensors.lora_a2, tensors.lora_b2, 1, in, tensors.x);
  in.adapter_scale = NumberAt(attributes, Number::kAdapterScale);
}

// Returns top_k.
int CheckRouting(const Tensor& topk_weights, const Tensor& topk_ids, const Shape& x_shape) {
  if (!topk_weights.defined() && !topk_ids.defined()) {  // as empty optional inputs arrive
    Require(std::count(x_shape.begin(), x_shape.end(), 0), "topk_ids is empty but x has shape ", Printed{x_shape});
    return 1;
  }
  Require(topk_weights.defined() && topk_ids.defined(), "only one of topk_weights and topk_ids is empty");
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

const void* CheckedBias(const Tensor& bias, const char* name, const Shape& shape, LayerType type) {
  if (!Present(bias)) return nullptr;
  RequireLayerType(bias, name, type);
  RequireShape(bias, name, shape, "one value for each expert and column");
  return Data(bias);
}

}  // namespace

paddle::DataType ResultType(paddle::DataType x, int out_dtype) {
  const paddle::DataType types[] = {x, paddle::DataType::FLOAT32, paddle::DataType::FLOAT16,
                                    paddle::DataType::BFLOAT16};
  return out_dtype >= 0 && out_dtype < 4 ? types[out_dtype] : x;
}

Activation CheckedActivation(int kind, const Options& parameter_bits) {
  const ActivationRow row = RowOf(static_cast<ActivationKind>(kind));
  RequireUnused(!row.name, "an activation");
  RequireUnused(!parameter_bits.empty() && parameter_bits.size() != row.parameter_count, "options of fused_moe");
  Activation activation = row.defaults;
  for (size_t i = 0; i < parameter_bits.size(); ++i)
    activation.parameters[i] = BitCast<float, int32_t>(parameter_bits[i]);
  return activation;
}

MoeInputs CheckedInputs(const Tensors& tensors, const Attributes& attributes) {
  const Tensor& x = tensors.x;
  const Options& options = attributes.options;
  if (!options.empty() && options[0]) RequireExportedDtype(x, {options[0]}, "fused_moe");
  const Shape x_shape = x.shape();
  Require(!x_shape.empty(), "x has shape [] but must have shape [..., hidden]");

  MoeInputs in{};
  in.dtype = CheckedFloatType(x, tensors.x_scale, attributes.out_dtype);
  const LayerType type = LayerTypeOf(tensors, attributes);
  in.x = Data(x);
  in.activation = CheckedActivation(attributes.activation, {options.begin() + !options.empty(), options.end()});
  in.w1 = CheckedWeights(tensors.w1, attributes.w1_format, kRouted.w1, kRouted, type);
  in.w2 = CheckedWeights(tensors.w2, attributes.w2_format, kRouted.w2, kRouted, type);
  CheckWidths(in, x_shape.back(), kRouted);
  in.tokens = x.numel() / in.hidden();

  const int64_t experts = tensors.w1.shape()[0];
  Require(experts <= kMaxExperts, "w1 has ", experts, " experts but must have at most ", kMaxExperts);
  Require(tensors.w2.shape()[0] == experts, "w2 has ", tensors.w2.shape()[0], " experts but must have ", experts,
          ", like w1");
  in.experts = in.all_experts = experts;
  in.b1 = CheckedBias(tensors.b1, "b1", {experts, in.w1.columns}, type);
  in.b2 = CheckedBias(tensors.b2, "b2", {experts, in.hidden()}, type);
  in.x_scale = CheckedTokenScales(tensors.x_scale, x, in.w1);
  in.smooth_scale = CheckedSmoothScale(tensors.smooth_scale, x, in);
  AddAdapters(tensors, attributes, in);

  if (Present(tensors.router_weight)) {
    in.top_k = attributes.top_k;
  } else {
    in.top_k = CheckRouting(tensors.topk_weights, tensors.topk_ids, x_shape);
    in.topk_weights = Data<float>(tensors.topk_weights);
    in.topk_ids = Data(tensors.topk_ids);
    in.wide_ids = in.topk_ids && tensors.topk_ids.dtype() == paddle::DataType::INT64;
  }

  if (in.tokens == 0) return in;
  RequireSamePlace(tensors.w1, "w1", x, "x");
  RequireSamePlace(tensors.w2, "w2", x, "x");
  RequireSamePlace(tensors.topk_weights, "topk_weights", x, "x");
  RequireSamePlace(tensors.topk_ids, "topk_ids", x, "x");
  RequireSamePlace(tensors.b1, "b1", x, "x");
  RequireSamePlace(tensors.b2, "b2", x, "x");
  return in;
}

MoeInputs CheckedSharedInputs(const Tensors& tensors, const Attributes& attributes, const MoeInputs& routed) {
  const LayerType type = LayerTypeOf(tensors, attributes);
  MoeInputs in{.dtype = routed.dtype, .x = routed.x, .tokens = routed.tokens, .experts = 1, .top_k = 1};
  in.activation = routed.activation, in.all_experts = 1;
  const auto checked = [&](const Tensor& tensor, const std::vector<int64_t>& format, const char* name) {
    Require(Present(tensor), name, " is empty but must be given with the rest of the shared expert");
    const ExpertWeights weights = CheckedWeights(tensor, format, name, kShared, type);
    Require(format.empty() || tensor.shape()[0] == 1, name, " is quantised and must hold one expert");
    if (in.tokens) RequireSamePlace(tensor, name, tensors.x, "x");
    return weights;
  };
  in.w1 = checked(tensors.shared_w1, attributes.shared_w1_format, kShared.w1);
  in.w2 = checked(tensors.shared_w2, attributes.shared_w2_format, kShared.w2);
  CheckWidths(in, routed.hidden(), kShared);
  return in;
}

float NumberAt(const Attributes& attributes, Number place) {
  RequireUnused(attributes.numbers.size() != static_cast<size_t>(Number::kCount), "numbers of moe_block");
  return attributes.numbers[static_cast<int>(place)];
}

MoeInputs Filtered(MoeInputs in, const Tensors& tensors, const Device& device) {
  const Tensor& x = tensors.x;
  const PairFilter filter = CheckedFilter(tensors.expert_mask, tensors.num_tokens, in.experts, x, "x");
  if (filter.keeps_all() || in.tokens == 0) return in;
  const int pairs = in.pairs();
  const LocalIdsArgs args{
      in.topk_ids, in.wide_ids, pairs, in.top_k, in.experts, filter, device.Scratch<int32_t>(pairs)};
  PMO_ON_DEVICE_OF(x, LocalIds(args, device));
  in.topk_ids = args.local_ids;
  in.wide_ids = false;
  in.all_experts = filter.all_experts;
  return in;
}

}  // namespace pmo::fused_moe_op
