// Choosing each token's experts from its logits.
#pragma once

#include "kernels/common/base/device.h"
#include "kernels/common/base/dtype.h"

namespace pmo {

constexpr int kMaxExperts = 1024;
constexpr int kMaxTopK = 32;

// Stored in graphs: never renumber.
enum class Scoring : int { kSoftmax = 0, kSigmoid = 1, kNone = 2 };
enum class GroupScore : int { kTop2 = 0, kMax = 1 };

// [count, tokens, experts], whose sum in order is the logits. Adding them up in Route saves a launch.
struct LogitParts {
  static constexpr int kMost = 16, kMostExperts = 128;

  const float* values = nullptr;
  int count = 0;
};

// Experts are ranked by score + bias; with no bias and no groups, by logit, which cannot tie by underflow.
// NaN ranks as -inf, and ties go to the lower number, among groups too. A group's rank is the sum of its two best
// (its best alone under kMax, and in groups of one). Experts of other groups are never chosen:
// top_k <= top_groups * experts / num_groups.
struct RouteArgs {
  DType dtype;
  const void* logits;  // [tokens, experts]
  const float* bias;   // [experts] or null
  int64_t tokens;
  int experts, top_k;
  Scoring scoring;
  bool renormalize;  // divide by max(sum, kSoftmaxSumFloor) under softmax, else by sum + kSumEpsilon
  int num_groups, top_groups;
  float scale;
  float* weights;                  // [tokens, top_k], best first
  int32_t* ids;                    // [tokens, top_k]
  int32_t* ids_by_slot = nullptr;  // on the GPU, if given: the same as [top_k, tokens]
  GroupScore group_score = GroupScore::kTop2;
  LogitParts parts = {};  // on the GPU, if given: then `logits`, in float32, is written
};

constexpr float kSoftmaxSumFloor = 1e-12f;  // ERNIE's moe_norm_min
constexpr float kSumEpsilon = 1e-20f;       // DeepSeek-V3's

namespace cpu {
void Route(const RouteArgs& args, const Device& device);
}
namespace gpu {
void Route(const RouteArgs& args, const Device& device);
}

}  // namespace pmo
