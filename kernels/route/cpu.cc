#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/common/cpu/threads.h"
#include "kernels/route/counts.h"
#include "kernels/route/route_grad.h"

namespace pmo::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int kLogitsPerTask = 8192;

float Rank(float value) { return value == value ? value : -kInfinity; }

// The best `capacity` of the candidates offered, best first. Among equals the earlier offer wins.
template <int kMaxCapacity>
struct Leaders {
  int capacity, count = 0;
  float ranks[kMaxCapacity];
  int32_t ids[kMaxCapacity];

  explicit Leaders(int capacity) : capacity(capacity) {}

  void Offer(int32_t id, float rank) {
    if (count == capacity && rank <= ranks[count - 1]) return;
    int place = count < capacity ? count++ : count - 1;
    for (; place > 0 && ranks[place - 1] < rank; --place) {
      ranks[place] = ranks[place - 1];
      ids[place] = ids[place - 1];
    }
    ranks[place] = rank;
    ids[place] = id;
  }
};

template <typename T>
void Score(const RouteArgs& args, const T* logits, float* scores) {
  float* const end = std::transform(logits, logits + args.experts, scores, [](T z) { return static_cast<float>(z); });
  if (args.scoring == Scoring::kSigmoid) {
    for (float* score = scores; score != end; ++score) *score = 1 / (1 + std::exp(-*score));
  } else if (args.scoring == Scoring::kSoftmax) {
    const float peak = *std::max_element(scores, end);
    double sum = 0;
    for (float* score = scores; score != end; ++score) sum += * score = std::exp(*score - peak);
    for (float* score = scores; score != end; ++score) *score /= static_cast<float>(sum);
  }
}

void Choose(const RouteArgs& args, const float* ranks, int32_t* ids) {
  const int size = args.experts / args.num_groups;
  Leaders<kMaxExperts> groups(args.top_groups);
  for (int group = 0; group < args.num_groups; ++group) {
    Leaders<2> best(args.group_score == GroupScore::kMax ? 1 : 2);
    for (int i = 0; i < size && args.top_groups < args.num_groups; ++i) best.Offer(i, ranks[group * size + i]);
    groups.Offer(group, Rank((best.count > 0 ? best.ranks[0] : 0) + (best.count > 1 ? best.ranks[1] : 0)));
  }
  std::sort(groups.ids, groups.ids + groups.count);
  Leaders<kMaxTopK> experts(args.top_k);
  for (int kept = 0; kept < groups.count; ++kept) {
    const int first = groups.ids[kept] * size;
    for (int expert = first; expert < first + size; ++expert) experts.Offer(expert, ranks[expert]);
  }
  std::copy_n(experts.ids, args.top_k, ids);
}

// What the chosen scores are divided by.
struct Divisor {
  float value = 1;
  bool follows_scores = false;

  Divisor(const RouteArgs& args, const float* scores, const int32_t* ids) {
    if (!args.renormalize) return;
    float sum = 0;
    for (int slot = 0; slot < args.top_k; ++slot) sum += scores[ids[slot]];
    const bool softmax = args.scoring == Scoring::kSoftmax;
    follows_scores = !(softmax && sum < kSoftmaxSumFloor);
    value = softmax ? std::max(sum, kSoftmaxSumFloor) : sum + kSumEpsilon;
  }
};

template <typename T>
void RouteToken(const RouteArgs& args, const T* logits, int32_t* ids, float* weights) {
  float scores[kMaxExperts], ranks[kMaxExperts];
  Score(args, logits, scores);
  const bool by_logit = !args.bias && args.num_groups == 1;
  for (int expert = 0; expert < args.experts; ++expert) {
    const float bias = args.bias ? args.bias[expert] : 0;
    ranks[expert] = Rank(by_logit ? static_cast<float>(logits[expert]) : scores[expert] + bias);
  }
  Choose(args, ranks, ids);
  const Divisor divisor(args, scores, ids);
  for (int slot = 0; slot < args.top_k; ++slot) weights[slot] = scores[ids[slot]] / divisor.value * args.scale;
}

template <typename T>
void RouteTokenGrad(const RouteArgs& args, const RouteGradients& gradients, const T* logits, int64_t token) {
  const int32_t* const ids = args.ids + token * args.top_k;
  float scores[kMaxExperts], weights_grad[kMaxTopK];
  for (int slot = 0; slot < args.top_k; ++slot) weights_grad[slot] = gradients.OfWeight(token * args.top_k + slot);
  Score(args, logits, scores);
  const Divisor divisor(args, scores, ids);
  double mean = 0;
  for (int slot = 0; slot < args.top_k; ++slot) mean += double{weights_grad[slot]} * scores[ids[slot]] / divisor.value;
  double gradient[kMaxExperts];
  std::fill_n(gradient, args.experts, 0);
  for (int slot = 0; slot < args.top_k; ++slot) {
    const int expert = ids[slot];
    double slope = args.scoring == Scoring::kNone ? 1 : scores[expert];
    if (args.scoring == Scoring::kSigmoid) slope /= 1 + std::exp(double{static_cast<float>(logits[expert])});
    gradient[expert] = (weights_grad[slot] - (divisor.follows_scores ? mean : 0)) * slope / divisor.value;
  }
  // Renormalising cancels the softmax's own divisor, and with it the influence of the experts not chosen.
  const bool all_experts = args.scoring == Scoring::kSoftmax && !divisor.follows_scores;
  for (int expert = 0; expert < args.experts; ++expert) {
    const int64_t index = token * args.experts + expert;
    const double own = (gradient[expert] - (all_experts ? mean * scores[expert] : 0)) * args.scale;
    static_cast<T*>(gradients.logits)[index] = T(static_cast<float>(own + gradients.MoreOfLogit(index)));
  }
}

// Calls body(logits of the token, token) for every token.
template <typename Body>
void ForEachToken(const RouteArgs& args, Body&& body) {
  const int64_t step = kLogitsPerTask / args.experts;
  VisitFloat(args.dtype, [&](auto type) {
    const auto* logits = static_cast<const decltype(type)*>(args.logits);
    ParallelFor(CeilDiv(args.tokens, step), [&](int64_t task, int) {
      const int64_t end = std::min(args.tokens, (task + 1) * step);
      for (int64_t token = task * step; token < end; ++token) body(logits + token * args.experts, token);
    });
  });
}

}  // namespace

void Route(const RouteArgs& args, const Device&) {
  ForEachToken(args, [&](const auto* logits, int64_t token) {
    RouteToken(args, logits, args.ids + token * args.top_k, args.weights + token * args.top_k);
  });
}

void RouteGrad(const RouteArgs& args, const RouteGradients& gradients, const Device&) {
  ForEachToken(args, [&](const auto* logits, int64_t token) { RouteTokenGrad(args, gradients, logits, token); });
}

void RouteToOneExpert(const RouteArgs& args, const Device&) {
  std::fill_n(args.weights, args.tokens, 1.f);
  std::fill_n(args.ids, args.tokens, 0);
}

void CountPairs(const RouteArgs& args, const bool* token_mask, int32_t* counts, const Device&) {
  std::fill_n(counts, args.experts, 0);
  for (int64_t pair = 0; pair < args.tokens * args.top_k; ++pair) {
    counts[args.ids[pair]] += !token_mask || token_mask[pair / args.top_k];
  }
}

}  // namespace pmo::cpu
