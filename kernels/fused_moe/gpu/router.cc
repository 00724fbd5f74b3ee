#include "kernels/fused_moe/router.h"

#include "kernels/common/gpu/launch.h"
#include "kernels/fused_moe/triton/thin/add_low_rank_kernel.h"
#include "kernels/fused_moe/triton/thin/shrink_kernel.h"
#include "kernels/fused_moe/triton/thin/sum_parts_kernel.h"
#include "kernels/fused_moe/triton/thin/thin_grad_kernel.h"

namespace pmo::gpu {
namespace {

// A sum that is cut into parts fills the GPU, but another kernel must add them up.
constexpr int64_t kLeastPartLength = 256;

bool IsAligned(const RouterInputs& in, const float* logits) {
  const auto address = [](const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  return in.hidden % 8 == 0 && (address(in.x) | address(in.weight) | address(logits)) % 16 == 0;
}

int64_t PartsFor(int64_t length, int64_t programs, int64_t wanted_programs) {
  return std::clamp<int64_t>(std::min(wanted_programs / programs, length / kLeastPartLength), 1, LogitParts::kMost);
}

void Sum(const float* parts, int64_t count, int64_t size, void* out, DType dtype, const Device& device) {
  SumParts::Launch(device, {dtype, size % 8 == 0}, {.source = parts, .out = out, .parts = count, .size = size});
}

void GradientOfTokens(const RouterInputs& in, const RouterGradients& gradients, const Device& device) {
  const bool aligned = IsAligned(in, gradients.logits_grad), large = aligned && in.experts % 8 == 0 && in.tokens > 64;
  const int tile = !large ? 16 : in.dtype == DType::kBFloat16 && in.experts > 32 ? 128 : 64;
  AddLowRank::Launch(device, {in.dtype, in.dtype, in.weight_dtype, /*transposed=*/true, aligned, tile},
                     {.lows = gradients.logits_grad,
                      .matrices = in.weight,
                      .out = gradients.x,
                      .tile_rows = in.tokens,
                      .rank = in.experts,
                      .width = in.hidden,
                      .out_stride = in.hidden,
                      .adds = gradients.adds_to_x,
                      .max_tiles = 1});
}

void GradientOfParameters(const RouterInputs& in, const RouterGradients& gradients, const Device& device) {
  const bool aligned = IsAligned(in, gradients.logits_grad), vectors = aligned && in.experts % 8 == 0;
  const int tile = !vectors || in.experts <= 16 ? 16 : in.experts > 64 && in.dtype == DType::kBFloat16 ? 128 : 64;
  const int64_t size = in.hidden * in.experts, programs = CeilDiv(in.experts, tile) * CeilDiv(in.hidden, 256);
  const int64_t parts = PartsFor(in.tokens, programs, 2 * PropertiesOf(device).multiprocessors);
  float* const weight = device.Scratch<float>(gradients.weight ? parts * size : 0);
  float* const bias = device.Scratch<float>(gradients.bias ? parts * in.experts : 0);
  ThinGrad::Launch(device, {in.dtype, /*transposed=*/true, aligned, vectors ? 8 : 1, tile},
                   {.source = in.x,
                    .lows = gradients.logits_grad,
                    .out = weight,
                    .low_sums = bias,
                    .rows = in.tokens,
                    .width = in.hidden,
                    .rank = in.experts,
                    .experts = parts});
  if (weight) Sum(weight, parts, size, gradients.weight, in.weight_dtype, device);
  if (bias) Sum(bias, parts, in.experts, gradients.bias, in.weight_dtype, device);
}

}  // namespace

void Logits(const RouterInputs& in, float* logits, const Device& device) {
  const int multiprocessors = PropertiesOf(device).multiprocessors;
  const auto programs = [&](int tile) { return CeilDiv(in.tokens, tile) * CeilDiv(in.experts, tile); };
  const bool aligned = IsAligned(in, logits), vectors = aligned && in.experts % 8 == 0;
  const bool largest = in.weight_dtype != DType::kFloat32 && in.experts > 64 && programs(128) >= multiprocessors;
  const int tile = !vectors || 4 * programs(16) <= multiprocessors ? 16 : largest ? 128 : 64;
  const int64_t depth =
      RoundUp(CeilDiv(in.hidden, PartsFor(in.hidden, programs(tile), 2 * multiprocessors)), kLeastPartLength);
  const int64_t parts = CeilDiv(in.hidden, depth), size = in.tokens * in.experts;
  float* const out = parts > 1 ? device.Scratch<float>(parts * size) : logits;
  Shrink::Launch(device,
                 {in.dtype, in.weight_dtype, /*router=*/true, /*transposed=*/false, aligned, vectors ? 8 : 1, tile},
                 {.source = in.x,
                  .matrices = in.weight,
                  .bias = in.bias,
                  .out = out,
                  .tile_rows = in.tokens,
                  .depth = in.hidden,
                  .rank = in.experts,
                  .scale = 1,
                  .split_depth = depth,
                  .split_stride = size,
                  .max_tiles = 1});
  if (parts == 1) return;
  if (in.unsummed && in.experts <= LogitParts::kMostExperts) {
    *in.unsummed = {out, static_cast<int>(parts)};
  } else {
    Sum(out, parts, size, logits, DType::kFloat32, device);
  }
}

void LogitsGrad(const RouterInputs& in, const RouterGradients& gradients, const Device& device) {
  if (gradients.x) GradientOfTokens(in, gradients, device);
  if (gradients.weight || gradients.bias) GradientOfParameters(in, gradients, device);
}

}  // namespace pmo::gpu
