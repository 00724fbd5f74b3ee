// The inputs expert_mask and num_tokens, which fused_moe and moe_sorting share.
#pragma once

#include "kernels/common/paddle/checks.h"
#include "kernels/pairs/local_ids.h"
#include "kernels/route/route.h"

namespace pmo {

// Without a mask, all_experts is `experts`. The tensors must lie where `lead` does, unless that is empty.
inline PairFilter CheckedFilter(const Tensor& expert_mask, const Tensor& num_tokens, int experts, const Tensor& lead,
                                const char* lead_name) {
  using Type = paddle::DataType;
  PairFilter filter{Data(expert_mask), 0, experts, Data<int32_t>(num_tokens)};
  if (Present(expert_mask)) {
    const Type type = expert_mask.dtype();
    Require(type == Type::BOOL || type == Type::INT32 || type == Type::INT64, "expert_mask is ", type,
            " but must be bool, int32 or int64");
    const Shape shape = expert_mask.shape();
    Require(shape.size() == 1 && shape[0] >= experts && shape[0] <= kMaxExperts, "expert_mask has shape ",
            Printed{shape}, " but must have one axis, with a value for each of ", experts, " to ", kMaxExperts,
            " experts");
    filter.mask_bytes = type == Type::BOOL ? 1 : type == Type::INT32 ? 4 : 8;
    filter.all_experts = shape[0];
  }
  if (Present(num_tokens)) {
    Require(num_tokens.dtype() == Type::INT32, "num_tokens is ", num_tokens.dtype(), " but must be int32");
    if (num_tokens.numel() != 1) RequireShape(num_tokens, "num_tokens", {1}, "one count");
  }
  if (Present(lead)) {
    RequireSamePlace(expert_mask, "expert_mask", lead, lead_name);
    RequireSamePlace(num_tokens, "num_tokens", lead, lead_name);
  }
  return filter;
}

}  // namespace pmo
