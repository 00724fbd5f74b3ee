#include "kernels/fused_moe/gpu_plan.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>

namespace pmo::gpu {
namespace {

constexpr int kMaxSplits = 8;        // MAX_SPLITS in activate_kernel.py
constexpr int kDecodeColumns = 128;  // of one program in decode_product_kernel.py
constexpr int64_t kPrefetchBytes = 12 << 20;
constexpr double kMostRowsToDecode = 256;

struct {
  int decode, tile_rows, splits[2], chunk_tokens;
} forced;

bool IsAligned(const MoeInputs& in, const void* y_grad = nullptr) {
  for (const void* pointer : {y_grad, in.x, in.w1.data, in.w2.data, in.b1, in.b2}) {
    if (reinterpret_cast<uintptr_t>(pointer) % 16) return false;
  }
  return in.hidden() % 8 == 0 && in.intermediate() % 8 == 0;
}

double MeanRows(const MoeInputs& in, int64_t tokens) { return static_cast<double>(tokens) * in.top_k / in.experts; }

// Under even routing an expert's count is near Poisson; a tile should hold most experts whole.
double RowsToFit(const MoeInputs& in, int64_t tokens) {
  const double mean = MeanRows(in, tokens);
  return forced.tile_rows ? forced.tile_rows : std::min<double>(tokens, mean + std::sqrt(mean));
}

int SmallestFit(std::initializer_list<int> sizes, double rows) {
  for (const int size : sizes) {
    if (rows <= size) return size;
  }
  return std::max(sizes);
}

int PlainBlockM(const MoeInputs& in, bool aligned, double rows) {
  if (!aligned) return 32;
  return in.dtype == DType::kFloat32 ? SmallestFit({16, 64}, rows) : SmallestFit({16, 64, 128}, rows);
}

// Splitting K gives a few tiles enough programs to fill the GPU.
int Splits(const ExpertWeights& w, double tiles, const Properties& gpu, int wanted) {
  const int steps = CeilDiv(w.rows, kStepRows);
  const double programs = tiles * CeilDiv(w.columns, kDecodeColumns);
  const int filling = std::lround(7.0 * gpu.multiprocessors / programs);
  return std::clamp(wanted ? wanted : filling, 1, std::min(steps, kMaxSplits));
}

}  // namespace

Plan ChoosePlan(const MoeInputs& in, const Properties& gpu) {
  Plan plan;
  plan.aligned = IsAligned(in);
  const bool can_decode = (in.w1.quantized() || in.w2.quantized()) && plan.aligned && in.dtype != DType::kFloat32;
  plan.decode = can_decode && (forced.decode ? forced.decode > 0 : MeanRows(in, in.tokens) <= kMostRowsToDecode);

  const int64_t pair_bytes = plan.decode ? 4 * (in.w1.columns + in.hidden()) + 2 * (in.hidden() + 2 * in.intermediate())
                                         : SizeOf(in.dtype) * (in.intermediate() + in.hidden());
  const int64_t most_tokens = std::max<int64_t>(1, kWorkspaceBytes / ((pair_bytes + 32) * in.top_k));
  plan.chunk_tokens = CeilDiv(in.tokens, CeilDiv(in.tokens, forced.chunk_tokens ? forced.chunk_tokens : most_tokens));
  plan.sorted = plan.chunk_tokens > 1 || plan.Expands(in.w1) || plan.Expands(in.w2);

  const double mean_rows = MeanRows(in, plan.chunk_tokens), rows = RowsToFit(in, plan.chunk_tokens);
  plan.tile_rows = plan.decode ? SmallestFit({8, 16, 32, 64}, rows) : PlainBlockM(in, plan.aligned, rows);
  plan.plain_block_m = PlainBlockM(in, plan.aligned, plan.tile_rows);

  const double busy_experts = in.experts * -std::expm1(-mean_rows);
  const double tiles = std::max(busy_experts, mean_rows * in.experts / plan.tile_rows);
  plan.splits[0] = plan.Decodes(in.w1) ? Splits(in.w1, tiles, gpu, forced.splits[0]) : 1;
  plan.splits[1] = plan.Decodes(in.w2) ? Splits(in.w2, tiles, gpu, forced.splits[1]) : 1;
  const int64_t second_bytes = in.w2.rows * in.w2.columns * SizeOf(in.dtype);
  const bool brief = plan.aligned && !in.w2.quantized() && in.pairs() <= 32;
  plan.ahead = brief ? std::min(kPrefetchBytes / in.pairs(), second_bytes) : 0;
  return plan;
}

Plan ChooseGradientPlan(const MoeInputs& in, const MoeGradients& gradients) {
  const bool aligned = IsAligned(in, gradients.y_grad);
  const int tile_rows = PlainBlockM(in, aligned, RowsToFit(in, in.tokens));
  return {in.tokens, aligned, /*decode=*/false, /*sorted=*/true, tile_rows, tile_rows, {1, 1}, /*ahead=*/0};
}

int ExpandedExperts(const MoeInputs& in, const ExpertWeights& w) {
  const int64_t fitting = kExpandedBytes / (w.rows * w.columns * SizeOf(in.dtype));
  const int64_t most = std::clamp<int64_t>(fitting, 1, CeilDiv(in.experts, 2));
  return CeilDiv(in.experts, CeilDiv(in.experts, most));
}

}  // namespace pmo::gpu

void pmo_override_plan(int decode, int tile_rows, int first_splits, int second_splits, int chunk_tokens) {
  pmo::gpu::forced = {decode, tile_rows, {first_splits, second_splits}, chunk_tokens};
}
