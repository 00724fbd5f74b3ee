#include "kernels/fused_moe/router.h"

#include "kernels/common/gpu/launch.h"
#include "kernels/fused_moe/triton/thin/add_low_rank_kernel.h"
#include "kernels/fused_moe/triton/thin/shrink_kernel.h"
#include "kernels/fused_moe/triton/thin/thin_grad_kernel.h"

namespace pmo::gpu {
namespace {

constexpr int kLargeTile = 64;  // rows and columns of _LARGE in shrink_kernel.py

bool IsAligned(const RouterInputs& in) {
  return in.hidden % 8 == 0 && (reinterpret_cast<uintptr_t>(in.x) | reinterpret_cast<uintptr_t>(in.weight)) % 16 == 0;
}

}  // namespace

void Logits(const RouterInputs& in, float* logits, const Device& device) {
  const bool vectors = IsAligned(in) && in.experts % 8 == 0;
  const int64_t large_tiles = CeilDiv(in.tokens, kLargeTile) * CeilDiv(in.experts, kLargeTile);
  const bool large = vectors && 2 * large_tiles >= PropertiesOf(device).multiprocessors;
  Shrink::Launch(device, {in.dtype, in.weight_dtype, false, IsAligned(in), vectors ? 8 : 1, large ? kLargeTile : 32},
                 {.source = in.x,
                  .matrices = in.weight,
                  .bias = in.bias,
                  .out = logits,
                  .tile_rows = in.tokens,
                  .depth = in.hidden,
                  .rank = in.experts,
                  .scale = 1,
                  .max_tiles = 1});
}

void LogitsGrad(const RouterInputs& in, const RouterGradients& gradients, const Device& device) {
  const bool narrow = in.weight_dtype != DType::kFloat32;
  if (gradients.x) {
    AddLowRank::Launch(device, {in.dtype, IsAligned(in)},
                       {.lows = gradients.logits_grad,
                        .matrices = in.weight,
                        .out = gradients.x,
                        .tile_rows = in.tokens,
                        .rank = in.experts,
                        .width = in.hidden,
                        .out_stride = in.hidden,
                        .rank_stride = 1,
                        .column_stride = in.experts,
                        .narrow_matrices = narrow,
                        .adds = gradients.adds_to_x,
                        .max_tiles = 1});
  }
  if (!gradients.weight && !gradients.bias) return;
  ThinGrad::Launch(device, {in.dtype, IsAligned(in)},
                   {.source = in.x,
                    .lows = gradients.logits_grad,
                    .out = gradients.weight,
                    .low_sums = gradients.bias,
                    .rows = in.tokens,
                    .width = in.hidden,
                    .rank = in.experts,
                    .rank_stride = 1,
                    .column_stride = in.experts,
                    .narrow_out = narrow,
                    .experts = 1});
}

}  // namespace pmo::gpu
