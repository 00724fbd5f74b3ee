// The op pmo_moe_sorting.
#include <algorithm>

#include "kernels/pairs/op_filter.h"
#include "kernels/sorting/sorting.h"

namespace pmo {
namespace {

using Type = paddle::DataType;

// CK's size, which assumes that a token's experts differ; with more slots than experts it could be too small.
int64_t Entries(int64_t tokens, int64_t top_k, int64_t experts, int64_t block_m) {
  return tokens * top_k + experts * block_m - std::min(top_k, experts);
}

SortingArgs Checked(const Tensor& ids, const Tensor& weights, int experts, int block_m) {
  Require(experts >= 1 && experts <= kMaxExperts, "num_experts is ", experts, " but must be from 1 to ", kMaxExperts);
  Require(block_m >= 1, "block_m is ", block_m, " but must be positive");
  Require(ids.dtype() == Type::INT32 || ids.dtype() == Type::INT64, "topk_ids is ", ids.dtype(),
          " but must be int32 or int64");
  Require(weights.dtype() == Type::FLOAT32, "topk_weights is ", weights.dtype(),
          " but must be float32, float16 or bfloat16");
  const Shape shape = ids.shape();
  Require(!shape.empty() && shape.back() >= 1 && shape.back() <= kMaxSlots, "topk_ids has shape ", Printed{shape},
          " but must have shape [..., k], with k from 1 to ", kMaxSlots);
  RequireShape(weights, "topk_weights", shape, "like topk_ids");
  RequireSamePlace(weights, "topk_weights", ids, "topk_ids");
  const int top_k = shape.back();
  const int64_t tokens = ids.numel() / top_k, entries = Entries(tokens, top_k, experts, block_m);
  Require(tokens < 1 << kSlotShift, "topk_ids has ", tokens, " tokens but must have under 2^", kSlotShift);
  Require(entries + top_k <= INT32_MAX, "block_m is ", block_m, " and topk_ids has ", ids.numel(),
          " elements, but the padded result must have under 2^31");
  return {
      Data(ids), ids.dtype() == Type::INT64, Data<float>(weights), nullptr, static_cast<int>(tokens), top_k, experts,
      block_m,   static_cast<int>(entries)};
}

std::vector<Tensor> Forward(const Tensor& ids, const Tensor& weights, const OptionalTensor& optional_mask,
                            const OptionalTensor& num_tokens, int experts, int block_m, const Options& options) {
  return Guarded([&]() -> std::vector<Tensor> {
    RequireUnused(!options.empty(), "options of moe_sorting");
    SortingArgs args = Checked(ids, weights, experts, block_m);
    const Tensor mask = OrAbsent(optional_mask);
    if (Present(mask)) RequireShape(mask, "expert_mask", {experts}, "one value for each expert");
    const PairFilter filter = CheckedFilter(mask, OrAbsent(num_tokens), experts, ids, "topk_ids");

    const std::vector<Tensor> outputs{NewOutput({args.entries}, Type::INT32, ids.place()),
                                      NewOutput({args.entries}, Type::FLOAT32, ids.place()),
                                      NewOutput({CeilDiv(args.entries, block_m)}, Type::INT32, ids.place()),
                                      NewOutput({1}, Type::INT32, ids.place())};
    args.sorted_tokens = Data<int32_t>(outputs[0]);
    args.sorted_weights = Data<float>(outputs[1]);
    args.block_experts = Data<int32_t>(outputs[2]);
    args.used_entries = Data<int32_t>(outputs[3]);
    const Device device = DeviceOf(outputs[3], "topk_ids");
    if (args.tokens && !filter.keeps_all()) {
      int32_t* local = device.Scratch<int32_t>(args.pairs());
      PMO_ON_DEVICE_OF(ids,
                       LocalIds({args.ids, args.wide_ids, args.pairs(), args.top_k, experts, filter, local}, device));
      args.ids = local;
      args.wide_ids = false;
      args.num_tokens = filter.num_tokens;
    }
    PMO_ON_DEVICE_OF(outputs[3], Sorting(args, device));
    return outputs;
  });
}

std::vector<Shape> InferShape(const Shape& ids, const Shape&, const paddle::optional<Shape>&,
                              const paddle::optional<Shape>&, int experts, int block_m) {
  int64_t tokens = 1;
  for (size_t axis = 0; axis + 1 < ids.size(); ++axis) tokens = tokens < 0 || ids[axis] < 0 ? -1 : tokens * ids[axis];
  if (tokens < 0 || ids.empty() || ids.back() < 1 || experts < 1 || block_m < 1) return {{-1}, {-1}, {-1}, {1}};
  const int64_t entries = Entries(tokens, ids.back(), experts, block_m);
  return {{entries}, {entries}, {CeilDiv(entries, block_m)}, {1}};
}

std::vector<Type> InferDtype(const Type&, const Type&, const paddle::optional<Type>&, const paddle::optional<Type>&) {
  return {Type::INT32, Type::FLOAT32, Type::INT32, Type::INT32};
}

}  // namespace
}  // namespace pmo

PD_BUILD_OP(pmo_moe_sorting)
    .Inputs({"TopkIds", "TopkWeights", paddle::Optional("ExpertMask"), paddle::Optional("NumTokens")})
    .Outputs({"SortedTokenIds", "SortedWeights", "SortedExpertIds", "NumSortedTiles"})
    .Attrs({"num_experts: int", "block_m: int", "options: std::vector<int64_t>"})
    .SetKernelFn(PD_KERNEL(pmo::Forward))
    .SetInferShapeFn(PD_INFER_SHAPE(pmo::InferShape))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmo::InferDtype));
