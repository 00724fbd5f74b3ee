#include "kernels/fused_moe/plan.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <initializer_list>

#include "kernels/common/base/errors.h"
#include "kernels/fused_moe/gpu/persistent/block.h"

namespace pmo::gpu {
namespace {

constexpr int kMaxSplits = 4;     // MAX_SPLITS in epilogue.py
constexpr int kMaxLowSplits = 8;  // MAX_LOW_SPLITS in thin/parts.py
constexpr int kColumns = 128;     // of one program with few rows
// An expert's mean rows, beyond which one expansion through memory costs less than unpacking for each tile.
constexpr double kMostRowsToDecode = 176, kMostRowsToDecodeOnHopper = 1100, kMostRowsToDecodeBackward = 176;
constexpr int kBackwardDecodingRows = 64;            // BLOCK_M in decode_transposed_kernel.py
constexpr double kMostRowsInSmallTiles = 42;         // decoding a tile of 32 rows and a short one beats a tile of 64
constexpr double kMostSharedRowsInSmallTiles = 256;  // in large ones, it would keep a few multiprocessors for long
constexpr double kLeastRowsForBlocks = 96, kLeastWavesForBlocks = 4;
constexpr int64_t kLeastColumnsToSpread = 4096;  // gathering costs a fifteenth of the product; the copy, then less
constexpr int64_t kMostPairsAtOnce = 1 << 30;    // of RaggedRows
constexpr int64_t kPrefetchedBytes = 12 << 10;
// One launch saves a few microseconds, but its narrow tiles stream weights a few percent slower.
constexpr int64_t kMostPersistentBytes = 400 << 20;

struct {
  Path path;
  int tile_rows, splits[2], chunk_tokens;
} forced;

bool IsAligned(const MoeInputs& in, const void* another = nullptr) {
  const auto& [first, second] = in.adapters;
  for (const void* pointer :
       std::initializer_list<const void*>{another, in.x, in.w1.data, in.w2.data, in.b1, in.b2, in.smooth_scale, first.a,
                                          first.b, second.a, second.b}) {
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
  if (plan.Decodes(w)) return plan.hopper && rows > kMostRowsInSmallTiles ? 128 : SmallestFit({8, 32}, rows);
  if (plan.blocks) return 128;
  if (!plan.aligned || (float32 && plan.Quantizes(w))) return 32;
  if (plan.Quantizes(w)) return SmallestFit({16, 128}, rows);
  return float32 ? SmallestFit({16, 64}, rows) : SmallestFit({16, 32, 64, 128}, rows);
}

// Under even routing an expert's count is near Poisson; a tile should hold most experts whole.
int TileRows(const MoeInputs& in, const Plan& plan) {
  const double mean = MeanRows(in, plan.chunk_tokens);
  // Spare rows cost decoding the most, and 16-bit products next to nothing.
  const double usual = mean + std::sqrt(mean) * (plan.decode ? 0.5 : plan.Quantizes(in.w1) ? 1 : 2);
  const bool shared =
      in.all_experts == 1 && mean <= kMostSharedRowsInSmallTiles && !plan.decode && !plan.Quantizes(in.w1);
  const double rows = forced.tile_rows ? forced.tile_rows : std::min<double>(plan.chunk_tokens, shared ? 64 : usual);
  return std::min(BlockFor(in, plan, in.w1, rows), BlockFor(in, plan, in.w2, rows));
}

// Splitting K fills the GPU, and spreads a single wave of programs more evenly.
int Splits(const ExpertWeights& w, double tiles, const GpuProperties& gpu, int wanted) {
  const double load = tiles * CeilDiv(w.columns, kColumns) / gpu.multiprocessors;
  int splits = load > 5.5 ? 1 : std::lround(std::clamp<double>(2 / load, 2, kMaxSplits));
  // A small second wave would run on a half-empty GPU. Shorter programs cut that time, most of all if they were long.
  const int64_t steps = CeilDiv(w.rows, kStepRows);
  const int words = RowOf(w.format).words, resident = words >= 16 ? 3 : words >= 8 ? 5 : 6;  // on a multiprocessor
  const double waves = load * splits / resident;
  if (splits > 1 && waves > 1 && waves < (steps < 32 ? 1.15 : 1.5)) splits = kMaxSplits;
  return CeilDiv(steps, CeilDiv(steps, std::min(wanted ? wanted : splits, kMaxSplits)));  // so that none is empty
}

int64_t ChunkTokens(const MoeInputs& in, const Plan& plan) {
  // An upper bound of the workspace, with the sort's share.
  const int64_t rows = in.hidden() + in.intermediate();
  const int64_t staged = RoundUp(in.hidden(), kStepRows) + RoundUp(in.intermediate(), kStepRows);
  const int64_t decoded_bytes =
      (plan.hopper ? 2 : 4) * (in.w1.columns + in.hidden()) + 2 * (staged + in.intermediate());
  const int64_t plain_bytes = (SizeOf(in.dtype) + (plan.Quantizes(in.w1) || plan.Quantizes(in.w2))) * rows;
  const int64_t sums_bytes = in.adapted() * SizeOf(in.dtype) * in.w1.columns;
  const int64_t lows_bytes = (sizeof(float) + SizeOf(in.dtype)) * in.largest_rank();  // exact, and rounded
  const int64_t pair_bytes = 32 + sums_bytes + lows_bytes + (plan.decode ? decoded_bytes : plain_bytes);
  const int64_t most = forced.chunk_tokens ? forced.chunk_tokens : kWorkspaceBytes / (pair_bytes * in.top_k);
  return CeilDiv(in.tokens, CeilDiv(in.tokens, std::max<int64_t>(1, most)));
}

// Rounding the rows costs exactness, so it is kept to inference, and to batches whose pace the tensor cores set.
bool WorthQuantizingForBlocks(const MoeInputs& in, const MoeOutputs& out, const Plan& plan, const GpuProperties& gpu) {
  static const bool refused = std::getenv("PADDLE_MOE_OPS_EXACT_FP8_BLOCK");
  if (in.w1.format != Format::kFp8Blocks || in.w2.format != Format::kFp8Blocks || !plan.hopper || !plan.aligned)
    return false;
  if (refused || in.dtype == DType::kFloat32 || out.preactivation || in.adapted() || !in.gated()) return false;
  if (forced.path != Path::kFree) return forced.path == Path::kBlocks;
  const double rows = MeanRows(in, in.tokens), programs = rows * in.experts / 128 * CeilDiv(in.hidden(), 256);
  return rows >= kLeastRowsForBlocks && programs >= kLeastWavesForBlocks * gpu.multiprocessors;
}

bool WorthDecoding(const MoeInputs& in, const MoeOutputs& out, const Plan& plan) {
  // The kernels index staged rows in 32 bits. Only a batch that is trained on, and so never cut, can have too many.
  const int64_t staged = in.pairs() * RoundUp(std::max(in.hidden(), in.intermediate()), kStepRows);
  if (!plan.aligned || in.dtype == DType::kFloat32 || (out.preactivation && staged > INT32_MAX)) return false;
  if (forced.path != Path::kFree) return forced.path != Path::kExpand;
  return MeanRows(in, in.tokens) <= (plan.hopper ? kMostRowsToDecodeOnHopper : kMostRowsToDecode);
}

bool WorthDecodingBackward(const MoeInputs& in, const Plan& plan) {
  for (const ExpertWeights& w : {in.w1, in.w2}) {
    if (!w.quantized() || w.eight_bit() || w.columns % kStripColumns) return false;
  }
  if (!plan.hopper || !plan.aligned || in.dtype != DType::kBFloat16) return false;
  if (forced.path != Path::kFree) return forced.path != Path::kExpand;
  return MeanRows(in, in.tokens) <= kMostRowsToDecodeBackward;
}

// Only Hopper's large 16-bit products can. They round both halves to the layer's dtype, and float16 lacks the range.
bool CanFoldAdapters(const MoeInputs& in, const Plan& plan) {
  for (const int product : {0, 1}) {
    const ExpertWeights& w = in.WeightsOf(product);
    const bool large = plan.tile_rows >= (plan.Decodes(w) ? kBackwardDecodingRows : 128);
    if (!large || plan.Quantizes(w) || in.adapters[product].rank % 8) return false;
  }
  return in.adapted() && plan.hopper && in.dtype == DType::kBFloat16 && !in.smooth_scale;
}

bool CanPersist(const Block& block, const GpuProperties& gpu) {
  using namespace persistent;
  const auto plain = [](const MoeInputs& in) {
    return !in.w1.quantized() && !in.w2.quantized() && !in.b1 && !in.b2 && !in.adapted() && in.gated() &&
           in.activation.kind == ActivationKind::kSilu && IsAligned(in) && in.intermediate() % kSliceWidth == 0;
  };
  const MoeInputs& in = block.routed;
  if (gpu.arch != 90 || gpu.multiprocessors < kLeastBlocks || gpu.multiprocessors > kMostBlocks) return false;
  if (in.tokens > kMostTokens || in.dtype == DType::kFloat32 || in.hidden() < kLeastHidden || in.hidden() % kHiddenUnit)
    return false;
  if (!block.router || block.router->x != in.x || !IsAligned(in, block.router->weight)) return false;
  if (in.experts > kMostExperts || in.experts % 8 || block.choice.num_groups > kMostGroups) return false;
  return plain(in) && (!block.shared || plain(*block.shared)) && MostSlices(block) <= kMostSlices * gpu.multiprocessors;
}

// A launch that needs every multiprocessor would wait for a pending NCCL receive, which may be waiting for its result.
bool MayTakeTheWholeGpu() {
  const char* const processes = std::getenv("PADDLE_TRAINERS_NUM");
  return !(processes && std::atoi(processes) > 1) && !std::getenv("PADDLE_MOE_OPS_NO_PERSISTENT_LAUNCH");
}

// The fewer the rows, the more threads share each.
Staging StagingFor(const MoeInputs& in, int product, int64_t rows, const Plan& plan, const GpuProperties& gpu) {
  const ExpertWeights& w = in.WeightsOf(product);
  if (!plan.Decodes(w) || !plan.hopper) return {false, 2};
  const double steps = static_cast<double>(w.rows) / kStepRows;
  if (rows <= gpu.multiprocessors) return {true, SmallestFit({8, 16, 32}, steps)};
  const bool activates = product && plan.ActivateStages(in);
  return {true, activates && rows > steps * gpu.multiprocessors ? 2 : 4};
}

// A program prefetches all its rows, and those of all running programs must fit in L2.
int ActivatedRows(const MoeInputs& in, int64_t pairs, const Plan& plan, const GpuProperties& gpu) {
  if (!plan.staging[1].whole_rows || plan.staging[1].warps != 2) return 1;
  const int64_t fitting = kPrefetchedBytes / (in.w1.columns * plan.splits[0] * SizeOf(plan.parts[0]));
  return std::clamp<int64_t>(std::min(fitting, pairs / (12 * gpu.multiprocessors)), 1, 4);
}

// What follows from how many tiles there will be.
void FillTheGpu(const MoeInputs& in, const GpuProperties& gpu, Plan& plan) {
  const double mean_rows = MeanRows(in, plan.chunk_tokens);
  const double tiles = in.experts * std::max(-std::expm1(-mean_rows), mean_rows / plan.tile_rows);
  const auto crowded = [&](const ExpertWeights& w) {
    return tiles * CeilDiv(w.columns, kColumns) > gpu.multiprocessors;
  };
  const auto block_of_halves = [&](const ExpertWeights& w) {
    return plan.aligned && in.dtype != DType::kFloat32 && !w.eight_bit() ? plan.BlockM(in, w) : 0;
  };
  const int first_block = block_of_halves(in.w1);
  plan.wide = first_block == 32 || first_block == 64 || (first_block == 16 && crowded(in.w1));
  plan.narrow = block_of_halves(in.w2) == 16 && !crowded(in.w2);
  const int64_t pairs = plan.chunk_tokens * in.top_k;
  plan.few_rows = plan.tile_rows < 128 && pairs <= 8 * gpu.multiprocessors;
  for (const int product : {0, 1}) {
    const ExpertWeights& w = in.WeightsOf(product);
    const bool may_split = plan.Decodes(w) && plan.BlockM(in, w) <= 32;
    plan.splits[product] = may_split ? Splits(w, tiles, gpu, forced.splits[product]) : 1;
    const bool summed_again = plan.splits[product] > 1 || plan.AddsAdapters(in);
    plan.parts[product] = may_split && (summed_again || !plan.hopper) ? DType::kFloat32 : in.dtype;
    plan.staging[product] = StagingFor(in, product, product ? pairs : plan.chunk_tokens, plan, gpu);
  }
  plan.activated_rows = ActivatedRows(in, pairs, plan, gpu);
}

}  // namespace

int Plan::BlockM(const MoeInputs& in, const ExpertWeights& w) const { return BlockFor(in, *this, w, tile_rows); }

Plan ChoosePlan(const MoeInputs& in, const MoeOutputs& out, const GpuProperties& gpu) {
  for (const FormatRow row : {RowOf(in.w1.format), RowOf(in.w2.format)}) {
    Require(gpu.arch >= row.min_arch, row.name, " needs a GPU of sm_", row.min_arch, " or newer, but this one is sm_",
            gpu.arch, "; use w8a8");
  }
  Require(!out.preactivation || in.pairs() <= kMostPairsAtOnce, "topk_ids has ", in.pairs(),
          " elements but must have at most 2^30 for a gradient on a GPU");
  Plan plan{.hopper = gpu.arch == 90, .aligned = IsAligned(in), .decode = true, .quantize = true};
  plan.blocks = WorthQuantizingForBlocks(in, out, plan, gpu);
  plan.decode = !plan.blocks && (plan.Decodes(in.w1) || plan.Decodes(in.w2)) && WorthDecoding(in, out, plan);
  // The gradient sorts all tokens at once, and must find the pre-activation in that order.
  plan.chunk_tokens = out.preactivation ? in.tokens : ChunkTokens(in, plan);
  plan.tile_rows = TileRows(in, plan);
  plan.sorted = plan.chunk_tokens > 1 || plan.blocks || out.preactivation || plan.Expands(in.w1) ||
                plan.Expands(in.w2) || forced.tile_rows > 16;
  // fp8's product is slow enough to gather for nothing.
  plan.spread = plan.hopper && plan.tile_rows == 128 && !plan.Decodes(in.w1) &&
                RowOf(in.w1.format).operand != Operand8::kFp8e4nv && in.w1.columns >= kLeastColumnsToSpread;
  plan.fold_adapters = CanFoldAdapters(in, plan);
  // A few programs would take longer over a whole factor than a quantised product does. The gradient wants whole sums.
  if (plan.Decodes(in.w1) && plan.tile_rows <= 32 &&
      plan.chunk_tokens * in.top_k * kMaxLowSplits <= 2 * gpu.multiprocessors && !out.preactivation) {
    plan.low_splits = kMaxLowSplits;
  }
  FillTheGpu(in, gpu, plan);
  return plan;
}

Plan ChooseGradientPlan(const MoeInputs& in, const MoeGradients& gradients, const GpuProperties& gpu) {
  Plan plan{
      .chunk_tokens = in.tokens, .hopper = gpu.arch == 90, .aligned = IsAligned(in, gradients.y_grad), .sorted = true};
  plan.decode = WorthDecodingBackward(in, plan);
  plan.tile_rows = plan.decode ? kBackwardDecodingRows : TileRows(in, plan);
  plan.fold_adapters = CanFoldAdapters(in, plan);
  plan.fuse_gradient = plan.hopper && plan.tile_rows == 128 && gradients.through_activation() && !in.b2 &&
                       !in.smooth_scale && !plan.AddsAdapters(in);
  // With few rows that costs next to nothing, and the routing gradient has too few terms for roundings to even out.
  plan.exact_gradient = plan.tile_rows < 128 && in.dtype != DType::kFloat32;
  return plan;
}

bool WorthPersisting(const Block& block, const GpuProperties& gpu) {
  if (!CanPersist(block, gpu) || !MayTakeTheWholeGpu()) return false;
  if (forced.path != Path::kFree) return forced.path == Path::kPersistent;
  const int64_t slices = persistent::MostSlices(block);
  const int64_t bytes = slices * 3 * persistent::kSliceWidth * block.routed.hidden() * SizeOf(block.routed.dtype);
  return 2 * slices >= gpu.multiprocessors && bytes <= kMostPersistentBytes;  // fewer could not fill memory's rate
}

int64_t CombinePieces(const MoeInputs& in, int splits, const GpuProperties& gpu) {
  const int64_t blocks = CeilDiv(in.hidden(), splits > 1 ? 32 : 512);  // the kernel's BLOCK_N
  const int64_t filling = CeilDiv(32 * gpu.multiprocessors, in.tokens);
  return CeilDiv(blocks, CeilDiv(blocks, filling));
}

int ExpandedExperts(const MoeInputs& in, const ExpertWeights& w) {
  const int64_t fitting = kExpandedBytes / (w.rows * w.columns * SizeOf(in.dtype));
  const int64_t most = std::clamp<int64_t>(fitting, 1, CeilDiv(in.experts, 2));
  return CeilDiv(in.experts, CeilDiv(in.experts, most));
}

}  // namespace pmo::gpu

void pmo_override_plan(pmo::gpu::Path path, int tile_rows, int first_splits, int second_splits, int chunk_tokens) {
  pmo::gpu::forced = {path, tile_rows, {first_splits, second_splits}, chunk_tokens};
}
