// Choosing each token's experts and copying it into their queues, which have a capacity.
#pragma once

#include "kernels/common/base/device.h"
#include "kernels/common/base/dtype.h"
#include "kernels/route/route.h"

namespace pmo {

constexpr int64_t kMostPairs = 1 << 30;

// y has fewer than 2^31 rows.
struct DispatchArgs {
  const void* x;  // [tokens, row_bytes]
  int64_t tokens, row_bytes;
  const float* scores;  // [tokens, experts]
  const float* bias;    // [experts] or null
  int experts, top_k;
  int64_t capacity;
  bool padded;  // each expert has `capacity` rows, and first choices queue before second ones

  void* y;                 // [Rows(), row_bytes]
  float* weights;          // [tokens, top_k]; zero if dropped
  int32_t* scatter_index;  // [top_k, tokens]; zero if dropped
  int64_t* expert_offset;  // [experts]
  int32_t* ids;            // [tokens, top_k]
  int32_t* kept_rows;      // [tokens, top_k]; -1 if dropped, which a weight or a row of zero cannot tell

  int64_t Rows() const { return padded ? experts * capacity : tokens * top_k; }

  RouteArgs Choice() const {
    return {DType::kFloat32, scores, bias, tokens, experts, top_k, Scoring::kNone, false, 1, 1, 1, weights, ids};
  }

  // The pair, numbered token * top_k + slot, that is the nth to join a queue.
  int32_t NthPair(int32_t n) const {
    const int32_t count = tokens;
    return padded ? n % count * top_k + n / count : n;
  }

  // The inverse of NthPair.
  PMO_HOST_DEVICE int32_t TurnOf(int32_t pair) const { return padded ? pair % top_k * tokens + pair / top_k : pair; }

  // `starts` is [experts + 1]: how many pairs chose a lower expert.
  PMO_HOST_DEVICE int64_t FirstRow(int expert, const int32_t* starts) const {
    return padded ? expert * capacity : starts[expert];
  }

  // Records a pair's fate, given its place in its expert's queue.
  PMO_HOST_DEVICE void Place(int32_t pair, int32_t place, const int32_t* starts) const {
    const bool kept = place < capacity;
    const int32_t row = FirstRow(ids[pair], starts) + place;
    kept_rows[pair] = kept ? row : -1;
    scatter_index[pair % top_k * tokens + pair / top_k] = kept ? row : 0;
    if (!kept) weights[pair] = 0;
  }

  // An expert's rows that no kept pair fills.
  struct Holes {
    int64_t begin, end;
  };
  PMO_HOST_DEVICE Holes HolesOf(int expert, const int32_t* starts) const {
    const int64_t queued = starts[expert + 1] - starts[expert];
    return {FirstRow(expert, starts) + (queued < capacity ? queued : capacity), FirstRow(expert + 1, starts)};
  }
};

// The gradient of x is a Combine over kept_rows with weights of one. This is the gradient of the scores.
struct ScoreGradArgs {
  const int32_t* ids;         // [tokens, top_k]
  const int32_t* kept_rows;   // [tokens, top_k]
  const float* weights_grad;  // [tokens, top_k], or null for zeros
  int64_t tokens;
  int experts, top_k;
  float* scores_grad;  // [tokens, experts]
};

namespace cpu {
void GateDispatch(const DispatchArgs& args, const Device& device);
void ScoreGrad(const ScoreGradArgs& args, const Device& device);
}  // namespace cpu
namespace gpu {
void GateDispatch(const DispatchArgs& args, const Device& device);
void ScoreGrad(const ScoreGradArgs& args, const Device& device);
}  // namespace gpu

}  // namespace pmo
