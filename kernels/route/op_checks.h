// The checks of how to route, which route and the whole block share.
#pragma once

#include "kernels/common/paddle/checks.h"
#include "kernels/route/route.h"

namespace pmo {

inline void CheckChoice(int64_t experts, int64_t top_k, int64_t num_groups, int64_t top_groups) {
  Require(experts >= 1 && experts <= kMaxExperts, "logits has ", experts, " experts but must have 1 to ", kMaxExperts);
  Require(top_k >= 1 && top_k <= kMaxTopK, "top_k is ", top_k, " but must be from 1 to ", kMaxTopK);
  Require(top_k <= experts, "top_k is ", top_k, " but must be at most the ", experts, " experts of logits");
  Require(num_groups >= 1 && experts % num_groups == 0, "num_groups is ", num_groups, " but must divide the ", experts,
          " experts of logits");
  Require(top_groups >= 1 && top_groups <= num_groups, "top_groups is ", top_groups, " but must be from 1 to ",
          num_groups);
  const int64_t eligible = experts / num_groups * top_groups;
  Require(top_k <= eligible, "top_k is ", top_k, " but must be at most the ", eligible,
          " experts in top_groups=", top_groups, " of num_groups=", num_groups);
}

inline Scoring CheckedScoring(int64_t number) {
  RequireUnused(number < 0 || number > static_cast<int>(Scoring::kNone), "a scoring");
  return static_cast<Scoring>(number);
}

inline GroupScore CheckedGroupScore(int64_t number) {
  RequireUnused(number < 0 || number > static_cast<int>(GroupScore::kMax), "options of route");
  return static_cast<GroupScore>(number);
}

inline void CheckSelectionBias(const Tensor& bias, const char* name, int64_t experts) {
  if (!Present(bias)) return;
  Require(bias.dtype() == paddle::DataType::FLOAT32, name, " is ", bias.dtype(), " but must be float32");
  RequireShape(bias, name, {experts}, "one value for each expert");
}

}  // namespace pmo
