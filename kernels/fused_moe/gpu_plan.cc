#include "kernels/fused_moe/gpu_plan.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "kernels/common/errors.h"

namespace pmo::gpu {
namespace {

constexpr int kMaxSplits = 4;  // MAX_SPLITS in activate_kernel.py
constexpr int kColumns = 128;  // of one program with few rows
constexpr double kMostRowsToDecode = 176;
constexpr int64_t kLeastColumnsToSpread = 2048;  // gathering costs a tenth of the product; the copy, less
constexpr int64_t kMostPairsAtOnce = 1 << 30;    // of RaggedRows
constexpr int kFirstArchWithFp8 = 89;

struct {
  int decode, tile_rows, splits[2], chunk_tokens;
} forced;

bool IsAligned(const MoeInputs& in, const void* y_grad = nullptr) {
  const void* smooth_scale = in.smooth_scale;
  for (const void* pointer : {y_grad, in.x, in.w1.data, in.w2.data, in.b1, in.b2, smooth_scale}) {
    if (reinterpret_cast<uintptr_t>(pointer) % 16) return false;
  }
  return in.hidden() % 8 == 0 && in.intermediate() % 8 == 0;
}

double MeanRows(const MoeInputs& in, int64_t tokens) { return static_cast<double>(tokens) * in.top_k / in.all_experts; }

int SmallestFit(std::initializer_list<int> sizes, double rows) {
  for (const int size : sizes) {
    if (rows <= size) return size;
  }
  return std::max(sizes);
}

// The tiles of grouped.py and decode_product_kernel.py.
int BlockFor(const MoeInputs& in, const Plan& plan, const ExpertWeights& w, double rows) {
  const bool float32 = in.dtype == DType::kFloat32;
  if (plan.Decodes(w)) return SmallestFit({8, 16, 32}, rows);
  if (!plan.aligned || (float32 && plan.Quantizes(w))) return 32;
  if (plan.Quantizes(w)) return SmallestFit({16, 128}, rows);
  return float32 ? SmallestFit({16, 64}, rows) : SmallestFit({16, 32, 64, 128}, rows);
}

// Under even routing an expert's count is near Poisson; a tile should hold most experts whole.
int TileRows(const MoeInputs& in, const Plan& plan) {
  const double mean = MeanRows(in, plan.chunk_tokens);
  // Spare rows cost decoding the most, and 16-bit products next to nothing.
  const double usual = mean + std::sqrt(mean) * (plan.decode ? 0.5 : plan.Quantizes(in.w1) ? 1 : 2);
  const double rows = forced.tile_rows ? forced.tile_rows : std::min<double>(plan.chunk_tokens, usual);
  return std::min(BlockFor(in, plan, in.w1, rows), BlockFor(in, plan, in.w2, rows));
}

// Splitting K fills the GPU, and spreads a single wave of programs more evenly. Five fit on a multiprocessor.
int Splits(const ExpertWeights& w, double tiles, const Properties& gpu, int wanted) {
  const double load = tiles * CeilDiv(w.columns, kColumns) / gpu.multiprocessors;
  const int filling = load > 5.5 ? 1 : std::lround(std::clamp<double>(2 / load, 2, kMaxSplits));
  return std::min<int64_t>({wanted ? wanted : filling, CeilDiv(w.rows, kStepRows), kMaxSplits});
}

int64_t ChunkTokens(const MoeInputs& in, const Plan& plan) {
  // An upper bound of the workspace, with the sort's share.
  const int64_t rows = in.hidden() + in.intermediate();
  const int64_t pair_bytes = 32 + (plan.decode ? 4 * (in.w1.columns + in.hidden()) + 4 * rows
                                               : (SizeOf(in.dtype) + (in.w1.eight_bit() || in.w2.eight_bit())) * rows);
  const int64_t most = forced.chunk_tokens ? forced.chunk_tokens : kWorkspaceBytes / (pair_bytes * in.top_k);
  return CeilDiv(in.tokens, CeilDiv(in.tokens, std::max<int64_t>(1, most)));
}

}  // namespace

int Plan::BlockM(const MoeInputs& in, const ExpertWeights& w) const { return BlockFor(in, *this, w, tile_rows); }

Plan ChoosePlan(const MoeInputs& in, const MoeOutputs& out, const Properties& gpu) {
  Require(gpu.arch >= kFirstArchWithFp8 || (in.w1.format != Format::kFp8 && in.w2.format != Format::kFp8),
          "fp8 needs a GPU of sm_", kFirstArchWithFp8, " or newer, but this one is sm_", gpu.arch, "; use w8a8");
  Require(!out.preactivation || in.pairs() <= kMostPairsAtOnce, "topk_ids has ", in.pairs(),
          " elements but must have at most 2^30 for a gradient on a GPU");
  Plan plan{.aligned = IsAligned(in), .decode = true, .quantize = true};
  plan.decode = (plan.Decodes(in.w1) || plan.Decodes(in.w2)) && plan.aligned && in.dtype != DType::kFloat32 &&
                (forced.decode ? forced.decode > 0 : MeanRows(in, in.tokens) <= kMostRowsToDecode);
  // The gradient sorts all tokens at once, and must find the pre-activation in that order.
  plan.chunk_tokens = out.preactivation ? in.tokens : ChunkTokens(in, plan);
  plan.tile_rows = TileRows(in, plan);
  plan.sorted =
      plan.chunk_tokens > 1 || out.preactivation || plan.Expands(in.w1) || plan.Expands(in.w2) || forced.tile_rows > 16;
  plan.spread = gpu.arch >= 90 && plan.tile_rows == 128 && in.w1.columns >= kLeastColumnsToSpread;

  const double mean_rows = MeanRows(in, plan.chunk_tokens);
  const double tiles = in.experts * std::max(-std::expm1(-mean_rows), mean_rows / plan.tile_rows);
  const int block_m = plan.BlockM(in, in.w1);
  const bool crowded = tiles * CeilDiv(in.w1.columns, kColumns) > gpu.multiprocessors;
  plan.wide = plan.aligned && in.dtype != DType::kFloat32 && !in.w1.eight_bit() &&
              (block_m == 32 || (block_m == 16 && crowded));
  plan.splits[0] = plan.Decodes(in.w1) ? Splits(in.w1, tiles, gpu, forced.splits[0]) : 1;
  plan.splits[1] = plan.Decodes(in.w2) ? Splits(in.w2, tiles, gpu, forced.splits[1]) : 1;
  return plan;
}

Plan ChooseGradientPlan(const MoeInputs& in, const MoeGradients& gradients) {
  Plan plan{.chunk_tokens = in.tokens, .aligned = IsAligned(in, gradients.y_grad), .sorted = true};
  plan.tile_rows = TileRows(in, plan);
  return plan;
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
