// One warp a token. Lane j holds slot j, in double, since renormalising makes the terms cancel.
#include "kernels/common/gpu/runtime.h"
#include "kernels/route/logits.cuh"
#include "kernels/route/route_grad.h"
#include "kernels/route/top_k.cuh"

namespace pmo::gpu {
namespace {

constexpr int kTokensPerBlock = 4;

__global__ void __launch_bounds__(kTokensPerBlock* kWarpSize)
    RouteGradKernel(const RouteArgs args, const RouteGradients gradients) {
  const int lane = threadIdx.x % kWarpSize;
  const int64_t token = int64_t{blockIdx.x} * kTokensPerBlock + threadIdx.x / kWarpSize;
  FollowPreviousKernel();
  if (token >= args.tokens) return;
  const auto logit_of = [&](int expert) { return LoadLogit(args.logits, args.dtype, token * args.experts + expert); };

  const bool softmax = args.scoring == Scoring::kSoftmax;
  float largest = -INFINITY, total = 0;
  if (softmax) {
    for (int expert = lane; expert < args.experts; expert += kWarpSize) largest = fmaxf(largest, logit_of(expert));
    largest = WarpMax(largest);
    for (int expert = lane; expert < args.experts; expert += kWarpSize) total += expf(logit_of(expert) - largest);
    total = WarpSum(total);
  }
  const auto score_of = [&](float logit) {
    return softmax ? expf(logit - largest) / total : args.scoring == Scoring::kSigmoid ? Sigmoid(logit) : logit;
  };

  const bool used = lane < args.top_k;
  const int chosen = used ? args.ids[token * args.top_k + lane] : 0;
  const double score = used ? score_of(logit_of(chosen)) : 0;
  const double upstream = used ? gradients.OfWeight(token * args.top_k + lane) : 0;
  const double sum = WarpSum(score);
  const bool divisor_follows_scores = args.renormalize && !(softmax && sum < kSoftmaxSumFloor);
  const double divisor = !args.renormalize ? 1 : softmax ? fmax(sum, double{kSoftmaxSumFloor}) : sum + kSumEpsilon;
  const double mean = WarpSum(upstream * score / divisor);
  const double slope = softmax ? score : args.scoring == Scoring::kSigmoid ? score * Sigmoid(-logit_of(chosen)) : 1;
  const double direct = (upstream - (divisor_follows_scores ? mean : 0)) * slope / divisor;

  // Renormalising cancels the softmax's own divisor, and with it the influence of the experts not chosen.
  const auto store = [&](int expert, double gradient) {
    if (softmax && !divisor_follows_scores) gradient -= mean * score_of(logit_of(expert));
    const int64_t index = token * args.experts + expert;
    StoreLogit(gradients.logits, args.dtype, index, gradient * args.scale + gradients.MoreOfLogit(index));
  };
  for (int expert = lane; expert < args.experts; expert += kWarpSize) store(expert, 0);
  __syncwarp();
  if (used) store(chosen, direct);
}

}  // namespace

void RouteGrad(const RouteArgs& args, const RouteGradients& gradients, const Device& device) {
  Launch(RouteGradKernel, CeilDiv(args.tokens, kTokensPerBlock), kTokensPerBlock * kWarpSize, 0, device, args,
         gradients);
}

}  // namespace pmo::gpu
